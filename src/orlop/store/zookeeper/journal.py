"""How records lie in ZooKeeper: as a snapshot, and the commits that followed it.

    PATH/head          the format, and the sequence number of the last commit
    PATH/epoch         its version is the epoch
    PATH/log/N         commit N
    PATH/snapshot      all records, as of some commit
    PATH/parts/N-...   the pieces of a commit or snapshot that is too large for one request

So a commit is one small transaction however many records it changes, and a standby can replay it. Parts are
written first, and mean nothing until that transaction names them: that makes a commit atomic at any size.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from kazoo.client import TransactionRequest
from kazoo.exceptions import NoNodeError

from orlop.store.base import Damaged, Write
from orlop.store.zookeeper.session import Session

# ZooKeeper drops the connection on a request over 1 MB, which would look like any other lost connection.
_PART_BYTES = 2**19
_AT_ONCE = 200
_WRITES = msgspec.msgpack.Decoder(list[Write])

Fenced = Callable[[], TransactionRequest]


class Head(msgspec.Struct, frozen=True):
    format: int
    sequence: int = 0


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """A commit or a snapshot. Its writes are compressed, which also gives them a checksum."""

    sequence: int
    parts: list[str]
    rest: bytes


def entry_name(sequence: int) -> str:
    return f"{sequence:016d}"


def write_entry(
    session: Session, fenced: Fenced, sequence: int, writes: Sequence[Write]
) -> tuple[bytes, int]:
    """Stores all parts but the last. Gives the entry that names them, and the size of the whole."""
    data = zlib.compress(msgspec.msgpack.encode(writes), 1)
    *starts, last = range(0, len(data), _PART_BYTES)
    parts = [f"{entry_name(sequence)}-{os.urandom(8).hex()}" for _ in starts]
    for name, start in zip(parts, starts, strict=True):
        transaction = fenced()
        transaction.create(session.path("parts", name), data[start : start + _PART_BYTES])
        session.transact(transaction)
    return msgspec.msgpack.encode(Entry(sequence, parts, data[last:])), len(data)


def read_entry(session: Session, *names: str) -> Entry:
    return _decode(session, next(_read(session, [session.path(*names)])))


def read_log(session: Session, first: int, last: int) -> Iterator[Entry]:
    """Raises `NoNodeError` at a commit that is no longer kept."""
    for start in range(first, last + 1, _AT_ONCE):
        sequences = range(start, min(start + _AT_ONCE, last + 1))
        found = _read(session, (session.path("log", entry_name(number)) for number in sequences))
        for sequence, data in zip(sequences, found, strict=True):
            if (entry := _decode(session, data)).sequence != sequence:
                raise damaged(session, f"commit {entry.sequence} is in the place of commit {sequence}")
            yield entry


def writes_of(session: Session, entry: Entry) -> tuple[list[Write], int]:
    """With their size as stored."""
    data = b"".join([*_read(session, (session.path("parts", name) for name in entry.parts)), entry.rest])
    try:
        return _WRITES.decode(zlib.decompress(data)), len(data)
    except (zlib.error, msgspec.DecodeError) as error:
        raise damaged(session, f"commit {entry.sequence} cannot be read: {error}") from error


def drop_before(session: Session, fenced: Fenced, sequence: int) -> None:
    """Deletes what the snapshot at `sequence` has made needless, with the parts of any commit that failed."""
    for folder, first_kept in (("log", sequence + 1), ("parts", sequence)):
        names = session.wait(session.client.get_children_async(session.path(folder)))
        old = sorted(name for name in names if name < entry_name(first_kept))
        for start in range(0, len(old), _AT_ONCE):
            transaction = fenced()
            for name in old[start : start + _AT_ONCE]:
                transaction.delete(session.path(folder, name))
            with suppress(NoNodeError):
                session.transact(transaction)


def damaged(session: Session, cause: str) -> Damaged:
    return Damaged(f"the store at {session.location} is damaged: {cause}")


def _read(session: Session, paths: Iterable[str]) -> Iterator[bytes]:
    asked: list[Any] = [session.client.get_async(path) for path in paths]
    return (session.wait(result)[0] for result in asked)


def _decode(session: Session, data: bytes) -> Entry:
    try:
        return msgspec.msgpack.decode(data, type=Entry)
    except msgspec.DecodeError as error:
        raise damaged(session, f"an entry cannot be read: {error}") from error
