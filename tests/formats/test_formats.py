import asyncio
import gzip
import hashlib
import json
import shutil
import tarfile
from contextlib import closing
from random import Random

import msgspec
import pytest

from orlop.agent.uplink import Uplink
from orlop.client import Client, Conflict, Invalid, Unavailable
from orlop.model.records import KINDS
from orlop.pki.keys import install_keys
from orlop.pki.tokens import parse_token
from orlop.server.main import Config, running
from orlop.server.restoring import restore
from orlop.store import backup, base, migrations
from orlop.store.backup import Backup
from orlop.store.sqlite import SqliteStore
from tests.formats.__main__ import BLOB, FOLDER, NODE_SECRET, SECRET
from tests.formats.samples import plain
from tests.server.conftest import receive, stream

TODAY = FOLDER / str(base.FORMAT)
every_format = pytest.mark.parametrize("number", range(1, base.FORMAT + 1))


def restore_into(directory, path):
    with closing(Backup(path)) as source:
        restore(source, directory, None)


def copy_folder(directory, fixture):
    shutil.copy(fixture / "store.db", directory)
    with closing(Backup(fixture / "backup.tar")) as source:
        install_keys(directory, source.keys)


async def check_cluster(directory):
    """It has its tasks, which stay as they are, and its node can still connect and get its secret."""
    async with running(Config(directory, "127.0.0.1:0")):
        token = (directory / "admin.token").read_text()
        tasks = await asyncio.to_thread(Client(token=token).tasks, "shop")
        assert sorted((task.service, task.state) for task in tasks) == [
            ("large", "pending"),
            *[("web", "running")] * 2,
        ]
        uplink = Uplink(parse_token(token)._replace(secret=NODE_SECRET))
        async with stream(uplink) as socket:
            orders = await receive(socket)
        await uplink.close()
    assert {(task.id, task.desired) for task in orders.tasks} == {(t.id, "run") for t in tasks if t.node}
    assert [list(bundle.contents.values()) for bundle in orders.bundles.values()] == [[SECRET]]
    return orders.fence


@every_format
async def test_a_store_and_a_backup_of_each_format_still_serve(tmp_path, number):
    fixture = FOLDER / str(number)
    copy_folder(tmp_path, fixture)
    restore_into(tmp_path / "restored", fixture / "backup.tar")
    kept, restored = await check_cluster(tmp_path), await check_cluster(tmp_path / "restored")
    assert kept.cluster == restored.cluster and kept.incarnation != restored.incarnation
    assert (tmp_path / "restored/blobs" / hashlib.sha256(BLOB).hexdigest()).read_bytes() == BLOB


def test_no_stored_field_has_been_renamed_retyped_or_dropped():
    """If this fails, the change needs a new format and a step in `migrations`."""
    for kind, stored in json.loads((TODAY / "records.json").read_text()).items():
        assert plain(msgspec.json.decode(json.dumps(stored), type=KINDS[kind])) == stored


@pytest.fixture
def next_format(monkeypatch):
    def step(records):
        records["pool"]["migrated"] = records["pool"].pop("spare") | {"id": "migrated"}

    monkeypatch.setitem(migrations.STEPS, base.FORMAT, step)
    monkeypatch.setattr(base, "FORMAT", base.FORMAT + 1)


def contents(directory):
    with closing(SqliteStore(directory / "store.db")) as store:
        return store.format, sorted(key for kind, key, _ in store.dump() if kind == "pool")


async def test_a_migration_comes_after_a_backup_that_the_older_version_can_restore(
    tmp_path, next_format, monkeypatch
):
    copy_folder(tmp_path, TODAY)
    restore_into(tmp_path / "restored", TODAY / "backup.tar")
    for directory in (tmp_path, tmp_path, tmp_path / "restored"):
        await check_cluster(directory)
        assert contents(directory) == (base.FORMAT, ["default", "migrated"])
    (before,) = tmp_path.glob("before-format-*.tar")

    monkeypatch.undo()
    with pytest.raises(Invalid, match="Upgrade Orlop"):
        await check_cluster(tmp_path)
    with pytest.raises(Conflict, match="Move it aside"):
        restore_into(tmp_path, before)
    (tmp_path / "store.db").rename(tmp_path / "aside")
    restore_into(tmp_path, before)
    await check_cluster(tmp_path)
    assert contents(tmp_path) == (base.FORMAT, ["default", "spare"])


async def test_nothing_is_migrated_if_the_backup_cannot_be_written(tmp_path, next_format, monkeypatch):
    copy_folder(tmp_path, TODAY)

    def no_room(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(backup.os, "fsync", no_room)
    with pytest.raises(Unavailable, match=r"before-format.*No space left"):
        await check_cluster(tmp_path)
    assert contents(tmp_path) == (base.FORMAT - 1, ["default", "spare"])
    assert not list(tmp_path.glob("*before-format*"))


def test_a_backup_of_a_newer_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "FORMAT", base.FORMAT - 1)
    with pytest.raises(Invalid, match=r"backup\.tar has format.*Upgrade Orlop"):
        restore_into(tmp_path / "server", TODAY / "backup.tar")
    assert not (tmp_path / "server").exists()


def test_a_backup_that_is_damaged_or_cut_short_restores_nothing(tmp_path):
    whole, path, random = (TODAY / "backup.tar").read_bytes(), tmp_path / "backup.tar", Random(1)
    with tarfile.open(TODAY / "backup.tar") as tar:
        places = [member.offset_data + random.randrange(member.size) for member in tar.getmembers()[1:] * 5]
    cuts = [whole[:at] for at in (0, 100, 600, *places)]
    flips = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in (0, 512, *places)]
    for number, content in enumerate([*cuts, *flips, b"services: {}\n" * 100]):
        path.write_bytes(content)
        with pytest.raises(Invalid, match=r"backup\.tar is (damaged|not a backup)"):
            restore_into(tmp_path / str(number), path)
        assert not (tmp_path / str(number) / "store.db").exists()


def test_a_backup_that_was_compressed_since_restores_and_a_failed_one_keeps_the_last(tmp_path):
    whole, path = (TODAY / "backup.tar").read_bytes(), tmp_path / "backup.tar.gz"
    path.write_bytes(gzip.compress(whole))
    with pytest.raises(Invalid, match="the new backup is damaged or cut short"):
        backup.save(path, [whole[:2000]])
    restore_into(tmp_path / "server", path)
    assert contents(tmp_path / "server") == (base.FORMAT, ["default", "spare"])
    assert sorted(found.name for found in tmp_path.iterdir()) == ["backup.tar.gz", "server"]


def test_a_restore_overwrites_no_key(tmp_path):
    (tmp_path / "secrets.key").write_bytes(bytes(64))
    with pytest.raises(Conflict, match="the key of another cluster"):
        restore_into(tmp_path, TODAY / "backup.tar")
    assert (tmp_path / "secrets.key").read_bytes() == bytes(64)
