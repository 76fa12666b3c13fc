"""The store of a cluster with one server."""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from orlop.model.errors import Invalid, Unavailable
from orlop.model.files import sync_folder
from orlop.store import base
from orlop.store.base import Damaged, Deposed, NotCommitted, OutcomeUnknown, Term, Write

_APPLICATION_ID = int.from_bytes(b"Orlp")
# SQLite checks the structure of its pages, but not what they hold: hence the checksum.
_SCHEMA = """
    BEGIN;
    CREATE TABLE records (
        kind TEXT, id TEXT, value BLOB NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (kind, id)
    ) WITHOUT ROWID;
    CREATE TABLE term (epoch INTEGER NOT NULL, sequence INTEGER NOT NULL);
    INSERT INTO term VALUES (0, 0);
    PRAGMA application_id = {application};
    PRAGMA user_version = {format};
    COMMIT;
"""
_ROWS_AT_ONCE = 240  # Older SQLite takes at most 999 values in a statement.
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SqliteStore:
    """Keeps a single connection: some versions of SQLite can corrupt a WAL that two write at once."""

    is_leading = True  # The lock on the server's folder keeps others out.

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if not path.exists():
                _create(path)
            os.close(os.open(path, os.O_RDWR))
        except OSError as error:
            raise Unavailable(f"cannot open {path}: {error.strerror}") from error
        except sqlite3.Error as error:
            raise self._explained(error) from error
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, cached_statements=512)
        try:
            with self._reading():
                self._prepare()
        except BaseException:
            self._db.close()
            raise

    def _prepare(self) -> None:
        # Look before setting any pragma that writes, so that a file we refuse is left as it was.
        if not self._value("PRAGMA page_count"):
            raise Damaged(f"{self._path} is damaged: it is empty")
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise Invalid(f"{self._path} is not an Orlop store")
        self.format = self._value("PRAGMA user_version")
        base.check_format(self.format, str(self._path))
        if (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise Damaged(f"{self._path} is damaged ({verdict.splitlines()[-1]})")
        self.dump()  # A record whose kind was damaged would otherwise never be looked at.
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA journal_size_limit = 16777216")

    def lead(self) -> Term:
        with self._transaction():
            self._db.execute("UPDATE term SET epoch = epoch + 1")
            return Term(*self._db.execute("SELECT epoch, sequence FROM term").fetchone())

    def load(self, kind: str) -> list[bytes]:
        return [value for _, _, value in self._records("WHERE kind = ? ORDER BY id", kind)]

    def dump(self) -> list[Write]:
        return list(self._records(""))

    def commit(self, term: Term, writes: Sequence[Write]) -> None:
        self.convert(term, writes, self.format)

    def convert(self, term: Term, writes: Sequence[Write], to_format: int) -> None:
        with self._transaction():
            fenced = self._db.execute(
                "UPDATE term SET sequence = ? WHERE epoch = ? AND sequence = ?",
                (term.sequence, term.epoch, term.sequence - 1),
            )
            if fenced.rowcount != 1:
                raise Deposed(f"another server has taken over {self._path}")
            for start in range(0, len(writes), _ROWS_AT_ONCE):
                self._write(writes[start : start + _ROWS_AT_ONCE])
            if to_format != self.format:
                self._db.execute(f"PRAGMA user_version = {to_format:d}")
        self.format = to_format

    def close(self) -> None:
        self._db.close()

    def _write(self, writes: Sequence[Write]) -> None:
        """With one statement for many rows: `executemany` would queue for Python's lock after each."""
        fields: list[object] = []
        deleted: dict[str, list[str]] = {}
        for kind, key, value in writes:
            if value is None:
                deleted.setdefault(kind, []).append(key)
            else:
                fields += kind, key, value, _checksum(kind, key, value)
        if fields:
            rows = ",".join(["(?,?,?,?)"] * (len(fields) // 4))
            self._db.execute(f"INSERT OR REPLACE INTO records VALUES {rows}", fields)
        for kind, keys in deleted.items():
            marks = ",".join("?" * len(keys))
            self._db.execute(f"DELETE FROM records WHERE kind = ? AND id IN ({marks})", [kind, *keys])

    def _records(self, condition: str, *arguments: str) -> Iterator[tuple[str, str, bytes]]:
        with self._reading():
            query = f"SELECT kind, id, value, checksum FROM records {condition}"
            for kind, key, value, checksum in self._db.execute(query, arguments):
                if not isinstance(value, bytes) or checksum != _checksum(kind, key, value):
                    raise Damaged(f"{self._path} is damaged: the record {kind!r} {key!r} has changed on disk")
                yield kind, key, value

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._explained(error) from error
        except UnicodeDecodeError as error:  # SQLite's message quotes the damage.
            raise Damaged(f"{self._path} is damaged") from error

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        committing = False
        try:
            self._db.execute("BEGIN IMMEDIATE")
            yield
            committing = True
            self._db.execute("COMMIT")
        except sqlite3.Error as error:
            # A write that found no room left no commit record. A failed sync may have left one.
            certain = not committing or _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
            cause = self._explained(error)
            raise (NotCommitted if certain else OutcomeUnknown)(cause.message, cause.hint) from error
        finally:
            if self._db.in_transaction:
                with suppress(sqlite3.Error):
                    self._db.execute("ROLLBACK")

    def _value(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    def _explained(self, error: sqlite3.Error) -> Unavailable:
        code = _code(error) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            return Unavailable(
                f"the disk that holds {self._path} is full", "Free some space there and try again."
            )
        # Our statements are sound, so a plain error means that the schema is not what it was.
        if code in (*_DAMAGED, sqlite3.SQLITE_ERROR):
            return Damaged(f"{self._path} is damaged ({error})")
        return Unavailable(
            f"cannot use {self._path}: {error}", "Check that its disk has room and can be written."
        )


def _create(path: Path) -> None:
    """Under another name until it is whole, so that an empty file can only be a damaged one."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    os.close(os.open(draft, os.O_CREAT | os.O_RDWR, 0o600))
    try:
        with closing(sqlite3.connect(draft, isolation_level=None)) as db:
            db.executescript(_SCHEMA.format(application=_APPLICATION_ID, format=base.FORMAT))
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    """Gives a closed store its name."""
    if draft.with_name(f"{draft.name}-wal").exists():  # Closing fails in silence to fold the log in.
        raise Unavailable(f"cannot finish {draft}", "Check that its disk has room.")
    # The log of a store that was moved away must not be replayed into this one.
    if (log := path.with_name(f"{path.name}-wal")).exists():
        log.rename(f"{log}.{int(time.time())}")
    path.with_name(f"{path.name}-shm").unlink(missing_ok=True)
    draft.rename(path)
    sync_folder(path.parent)


def _checksum(kind: str, key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{kind} {key}".encode()))


def _code(error: sqlite3.Error) -> int:
    """Python's own errors, as for text that is not UTF-8, have none."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
