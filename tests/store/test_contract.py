"""What every store must do."""

import contextlib
import os
import subprocess
import sys

import pytest

from orlop.model.errors import Invalid
from orlop.store import base
from orlop.store.base import Deposed, Term
from orlop.store.sqlite import SqliteStore


@pytest.fixture(params=["sqlite", pytest.param("zookeeper", marks=pytest.mark.zookeeper)])
def address(request, tmp_path, zk_path):
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("ensemble").url(zk_path)


@pytest.fixture
def open_store(request, address, tmp_path):
    with contextlib.ExitStack() as undo:
        if address.startswith("zk://"):
            yield request.getfixturevalue("open_zookeeper")
        else:
            yield lambda: undo.enter_context(contextlib.closing(SqliteStore(tmp_path / "store.db")))


def test_commits_come_back_in_the_order_of_their_ids(open_store):
    store = open_store()
    assert (store.lead(), store.load("task"), store.is_leading) == (Term(1, 0), [], True)
    store.commit(
        Term(1, 1), [("task", "b", b"2"), ("task", "a", b"1"), ("task", "c", b"3"), ("node", "a", b"n")]
    )
    store.commit(Term(1, 2), [("task", "c", None), ("task", "a", b"new"), ("never", "was", None)])
    assert store.load("task") == [b"new", b"2"]
    store.close()
    store = open_store()
    assert store.lead() == Term(2, 2)
    assert (store.load("task"), store.load("node")) == ([b"new", b"2"], [b"n"])
    assert sorted(store.dump()) == [("node", "a", b"n"), ("task", "a", b"new"), ("task", "b", b"2")]


def test_ids_and_values_are_only_data(open_store):
    keys = ["", ".", "..", "a/b", "a b\n'; --", "\u00e9", "\U0001f6a2", "\uffff", "x" * 5000]
    store = open_store()
    store.lead()
    store.commit(Term(1, 1), [("receipt", key, key.encode()) for key in keys])
    other = open_store()
    other.lead()
    assert other.load("receipt") == [key.encode() for key in sorted(keys)]


def test_an_earlier_leader_and_a_repeated_commit_are_fenced_out(open_store):
    old, new = open_store(), open_store()
    old.lead()
    assert new.lead() == Term(2, 0)
    with pytest.raises(Deposed):
        old.commit(Term(1, 1), [("task", "a", b"stale")])
    new.commit(Term(2, 1), [("task", "a", b"1")])
    for store, term in ((old, Term(1, 2)), (new, Term(2, 1)), (new, Term(2, 3))):
        with pytest.raises(Deposed):
            store.commit(term, [("task", "a", None)])
    assert (old.lead(), old.load("task")) == (Term(3, 1), [b"1"])


def test_a_commit_of_several_megabytes_is_stored_whole_or_not_at_all(open_store):
    writes = [
        ("content", "large", os.urandom(3 * 2**20)),
        *(("task", f"{n:05}", os.urandom(200)) for n in range(10_000)),
    ]
    old, new = open_store(), open_store()
    old.lead()
    new.lead()
    with pytest.raises(Deposed):
        old.commit(Term(1, 1), writes)
    assert (new.lead(), new.dump()) == (Term(3, 0), [])
    new.commit(Term(3, 1), writes)
    assert (old.lead(), sorted(old.dump())) == (Term(4, 1), writes)


WRITER = """
import itertools, os, sys
from pathlib import Path
from orlop.store.base import Term
from orlop.store.sqlite import SqliteStore
from orlop.store.zookeeper import ZooKeeperStore, parse_location
address = sys.argv[1]
store = ZooKeeperStore(parse_location(address), 30) if "://" in address else SqliteStore(Path(address))
store.lead()
for n in itertools.count(1):
    store.commit(Term(1, n), [("task", str(key), b"%d " % n + os.urandom(3000)) for key in range(500)])
    print(n, flush=True)
"""


def test_a_killed_writer_loses_no_acknowledged_commit_and_leaves_no_half_of_one(open_store, address):
    with subprocess.Popen([sys.executable, "-c", WRITER, address], stdout=subprocess.PIPE) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(5)]
        writer.kill()
        acknowledged += map(int, writer.stdout)
    store = open_store()
    sequence = store.lead().sequence
    assert sequence >= acknowledged[-1]
    assert [int(value.split(b" ")[0]) for value in store.load("task")] == [sequence] * 500


def test_a_newer_format_is_refused_untouched(open_store, monkeypatch):
    today = base.FORMAT
    store = open_store()
    store.lead()
    store.convert(Term(1, 1), [("task", "a", b"from the future")], today + 1)
    store.close()
    with pytest.raises(Invalid, match=f"has format {today + 1}.*reads up to {today}.*Upgrade"):
        open_store()
    monkeypatch.setattr(base, "FORMAT", today + 1)
    store = open_store()
    assert (store.format, store.lead(), store.load("task")) == (today + 1, Term(2, 1), [b"from the future"])
