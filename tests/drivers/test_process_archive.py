"""Packing and unpacking, as volumes and shipped files use them."""

import io
import os
import tarfile

import pytest

from orlop.agent.archive import delete, pack, unpack
from orlop.model.errors import Invalid
from tests.drivers.contract import chunks, tar_of
from tests.drivers.test_process import ProcessFixtures

FILE, LINK, HARD_LINK, DEVICE = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "note").write_text("mine")
    return tmp_path / "outside"


def write_tar(path, entries, outside):
    with tarfile.open(path, "w") as tar:
        for kind, name, target in entries:
            entry = tarfile.TarInfo(name.format(outside))
            entry.type, entry.linkname, entry.size = kind, target.format(outside), 3 * (kind == FILE)
            tar.addfile(entry, io.BytesIO(b"new"))
    return path


def is_untouched(outside):
    note = outside / "note"
    return os.listdir(outside) == ["note"] and note.read_text() == "mine" and note.stat().st_nlink == 1


@pytest.mark.parametrize(
    "entries",
    [
        pytest.param([(FILE, "{}/note", "")], id="absolute path"),
        pytest.param([(FILE, "a/../../outside/note", "")], id="climbing path"),
        pytest.param([(LINK, "door", "{}"), (FILE, "door/note", "")], id="through a link"),
        pytest.param([(LINK, "door", "{}"), (tarfile.DIRTYPE, "door", "")], id="a folder over a link"),
        pytest.param([(HARD_LINK, "twin", "../outside/note")], id="hard link"),
        pytest.param([(LINK, "door", "{}"), (HARD_LINK, "twin", "door/note")], id="hard link through a link"),
        pytest.param([(DEVICE, "null", "")], id="device"),
    ],
)
def test_a_way_out_is_refused(tmp_path, outside, entries):
    with pytest.raises(Invalid):
        unpack(write_tar(tmp_path / "tar", entries, outside), tmp_path / "in")
    assert is_untouched(outside)


@pytest.mark.parametrize(
    "entries",
    [
        pytest.param([(LINK, "door", "{}")], id="absolute"),
        pytest.param([(LINK, "door", "here/../outside"), (LINK, "here", ".")], id="by way of a later link"),
        pytest.param([(LINK, "a/up", "../outside"), (HARD_LINK, "door", "a/up")], id="moved by a hard link"),
    ],
)
def test_a_link_that_leads_outside_is_kept_and_never_followed(tmp_path, outside, entries):
    tar = write_tar(tmp_path / "tar", entries, outside)
    unpack(tar, tmp_path / "in")
    assert (tmp_path / "in" / "door").resolve() == outside
    delete(tmp_path / "in")
    assert is_untouched(outside)


def test_a_file_replaces_a_link_of_its_name(tmp_path, outside):
    unpack(write_tar(tmp_path / "tar", [(LINK, "a", "{}/note"), (FILE, "a", "")], outside), tmp_path / "in")
    assert (tmp_path / "in" / "a").read_text() == "new"
    assert is_untouched(outside)


def test_a_folder_survives_the_round_trip_but_for_setuid(tmp_path):
    source, copy, content = tmp_path / "source", tmp_path / "copy", os.urandom(600_001)
    (source / "closed").mkdir(parents=True)
    program = source / "closed" / ("ü" * 120)
    program.write_bytes(content)
    program.chmod(0o4750)
    os.utime(program, (1e9, 1e9))
    os.link(program, source / "twin")
    (source / "closed").chmod(0o500)
    (tmp_path / "tar").write_bytes(b"".join(pack(source)))
    unpack(tmp_path / "tar", copy)
    status = (copy / "closed" / program.name).stat()
    assert (status.st_mode & 0o7777, status.st_mtime, status.st_nlink) == (0o750, 1e9, 2)
    assert (copy / "closed").stat().st_mode & 0o777 == 0o500
    assert (copy / "twin").read_bytes() == content


class TestImport(ProcessFixtures):
    async def test_a_bad_import_leaves_no_volume(self, driver, site):
        whole = tar_of({"note": bytes(5000)})
        for name, tar in (
            ("a", b"junk"),
            ("a", whole[:2000]),
            ("a", tar_of({"../up": b""})),
            ("../a", whole),
        ):
            with pytest.raises(Invalid):
                await driver.import_volume(name, chunks(tar))
        assert os.listdir(site.directory / "volumes") == []
