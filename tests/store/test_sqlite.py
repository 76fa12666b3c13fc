import hashlib
import resource
import sqlite3
from contextlib import closing
from random import Random

import pytest

from orlop.model.errors import Invalid, Unavailable
from orlop.store.base import FORMAT, NotCommitted, Term
from orlop.store.blobs import Blobs
from orlop.store.sqlite import SqliteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def test_the_file_is_private(path):
    SqliteStore(path).close()
    assert path.stat().st_mode & 0o077 == 0


def test_every_commit_is_synced_to_a_write_ahead_log(path):
    with closing(SqliteStore(path)) as store:
        settings = [
            store._db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")
        ]
    assert settings == ["wal", 2]


def test_a_commit_that_finds_no_room_stores_nothing_and_the_next_one_works(path):
    with closing(SqliteStore(path)) as store:
        store.lead()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            with pytest.raises(NotCommitted):
                store.commit(Term(1, 1), [("task", str(number), bytes(10_000)) for number in range(150)])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        store.commit(Term(1, 1), [("task", "a", b"1")])
        assert store.load("task") == [b"1"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"PRAGMA user_version = {FORMAT + 1}", "Upgrade Orlop"),
        ("PRAGMA application_id = 7", "not an Orlop store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_untouched(path, statement, message):
    SqliteStore(path).close()
    with closing(sqlite3.connect(path)) as db:
        db.execute(statement)
    before = path.read_bytes()
    with pytest.raises(Invalid, match=message):
        SqliteStore(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [b"not a database" * 100, b""], ids=["text", "empty"])
def test_a_damaged_file_is_named_and_left_as_it_is(path, content):
    path.write_bytes(content)
    with pytest.raises(Unavailable, match=r"store\.db is damaged"):
        SqliteStore(path)
    assert path.read_bytes() == content


@pytest.mark.slow
def test_no_damage_passes_for_a_store_with_other_records(path):
    writes = sorted(
        (kind, f"{n:04}", Random(n).randbytes(90)) for n in range(100) for kind in ("app", "task")
    )
    with closing(SqliteStore(path)) as store:
        store.lead()
        store.commit(Term(1, 1), writes)
    whole, random, refused = path.read_bytes(), Random(1), 0
    for attempt in range(300):
        at = random.randrange(len(whole) if attempt % 2 else 4200)
        rest = bytes([whole[at] ^ 1 << random.randrange(8)]) + whole[at + 1 :] if attempt % 10 else b""
        path.write_bytes(whole[:at] + rest)
        try:
            with closing(SqliteStore(path)) as store:
                assert sorted(store.dump()) == writes  # The bit was in unused space.
        except (Invalid, Unavailable) as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 100


def test_the_log_of_a_store_that_was_moved_aside_is_neither_replayed_nor_lost(path):
    with closing(SqliteStore(path)) as store:
        store.lead()
        store.commit(Term(1, 1), [("task", "a", b"1")])
        log = path.with_name("store.db-wal").read_bytes()
    path.unlink()
    path.with_name("store.db-wal").write_bytes(log)
    with closing(SqliteStore(path)) as store:
        assert (store.lead(), store.dump()) == (Term(1, 0), [])
    assert [kept.read_bytes() for kept in path.parent.glob("store.db-wal.*")] == [log]


def test_a_blob_has_its_name_only_once_it_is_whole_and_right(tmp_path):
    blobs, digest = Blobs(tmp_path / "blobs"), hashlib.sha256(b"whole").hexdigest()
    with closing(blobs.upload(digest)) as upload, pytest.raises(Invalid, match="another hash"):
        upload.write(b"who")
        upload.finish()
    assert not blobs.touch(digest) and not list((tmp_path / "blobs").iterdir())
    with closing(blobs.upload(digest)) as upload:
        upload.write(b"whole")
        upload.finish()
    now = blobs.path(digest).stat().st_mtime
    for needed, older_than, is_kept in (({digest}, now + 9, True), ((), now - 9, True), ((), now + 9, False)):
        blobs.collect(needed, older_than)
        assert blobs.touch(digest) == is_kept
    with pytest.raises(Invalid):
        blobs.path("../store.db")
