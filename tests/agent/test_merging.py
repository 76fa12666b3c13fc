"""A later shipment of a folder that tasks write."""

import os

import pytest

from orlop.agent.merging import merge


class Folder:
    def __init__(self, path):
        self._path = path
        self._count = 0
        self.root = path / "kept/root"

    def ship(self, files):
        self._count += 1
        shipment = self._path / f"shipment{self._count}"
        (shipment / "root").mkdir(parents=True)
        for name, text in files.items():
            (shipment / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            (shipment / "root" / name).write_text(text)
        merge(shipment, self.root.parent)

    def files(self):
        found = (os.path.join(top, name) for top, _, names in os.walk(self.root) for name in names)
        return {os.path.relpath(path, self.root): (self.root / path).read_text() for path in found}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_what_no_task_touched_follows_the_project(folder):
    folder.ship({"same": "1", "changed": "1", "gone": "1", "old/deep": "1", "becomes": "1"})
    folder.ship({"same": "1", "changed": "2", "new/deep": "2", "becomes/folder": "2"})
    assert folder.files() == {"same": "1", "changed": "2", "new/deep": "2", "becomes/folder": "2"}
    assert not (folder.root / "old").exists()


def test_what_a_task_wrote_made_or_removed_stays_so(folder):
    folder.ship({"written": "1", "removed": "1", "dropped": "1", "old/deep": "1"})
    for name in ("written", "dropped", "made", "old/made"):
        (folder.root / name).write_text("task")
    (folder.root / "removed").unlink()
    for text in "23":
        folder.ship({"written": text, "removed": text, "made": text})
        assert folder.files() == dict.fromkeys(("written", "dropped", "made", "old/made"), "task")


def test_a_link_that_a_task_put_there_is_not_followed(folder, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("1")
    folder.ship({"sub/file": "1", "file": "1"})
    (folder.root / "sub").rename(folder.root / "moved")
    (folder.root / "sub").symlink_to(outside)
    (folder.root / "file").unlink()
    (folder.root / "file").symlink_to(outside / "file")
    folder.ship({"sub/file": "2", "sub/new": "2", "file": "2"})
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "1"}


def test_a_file_and_then_its_folder_reach_the_disk_before_the_manifest(folder, monkeypatch):
    folder.ship({"file": "1"})
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    folder.ship({"file": "22"})
    paths = folder.root / "file", folder.root, folder.root.with_name("manifest.json")
    assert [status.st_ino for status in synced[:3]] == [path.stat().st_ino for path in paths]
    assert synced[0].st_size == 2
