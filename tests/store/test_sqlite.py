import hashlib
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from orlop.model.errors import Invalid, Unavailable
from orlop.store.base import FORMAT, Deposed, NotCommitted, Term
from orlop.store.blobs import Blobs
from orlop.store.sqlite import SqliteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def test_commits_come_back_in_the_order_of_their_ids(path):
    with closing(SqliteStore(path)) as store:
        assert store.lead() == Term(1, 0)
        store.commit(
            Term(1, 1), [("task", "b", b"2"), ("task", "a", b"1"), ("task", "c", b"3"), ("node", "a", b"n")]
        )
        store.commit(Term(1, 2), [("task", "c", None), ("task", "a", b"new")])
    with closing(SqliteStore(path)) as store:
        assert store.lead() == Term(2, 2)
        assert (store.load("task"), store.load("node")) == ([b"new", b"2"], [b"n"])
    assert path.stat().st_mode & 0o077 == 0


def test_every_commit_is_synced_to_a_write_ahead_log(path):
    with closing(SqliteStore(path)) as store:
        settings = [
            store._db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")
        ]
    assert settings == ["wal", 2]


def test_an_earlier_leader_and_a_repeated_commit_are_fenced_out(path):
    with closing(SqliteStore(path)) as old, closing(SqliteStore(path)) as new:
        old.lead()
        new.lead()
        new.commit(Term(2, 1), [("task", "a", b"1")])
        for store, term in ((old, Term(1, 2)), (new, Term(2, 1))):
            with pytest.raises(Deposed):
                store.commit(term, [("task", "a", None)])
        assert new.load("task") == [b"1"]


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


WRITER = """
import itertools, pathlib, sys
from orlop.store.sqlite import SqliteStore, Term
store = SqliteStore(pathlib.Path(sys.argv[1]))
store.lead()
for n in itertools.count(1):
    store.commit(Term(1, n), [("task", str(key), b"%d" % n) for key in range(500)])
    print(n, flush=True)
"""


def test_a_killed_writer_loses_no_acknowledged_commit_and_leaves_no_half_of_one(path):
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(20)]
        writer.send_signal(signal.SIGKILL)
        acknowledged += map(int, writer.stdout)
    with closing(SqliteStore(path)) as store:
        sequence = store.lead().sequence
        assert sequence >= acknowledged[-1]
        assert store.load("task") == [b"%d" % sequence] * 500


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


def test_a_damaged_file_is_named(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(Unavailable, match=r"store\.db is damaged"):
        SqliteStore(path)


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
