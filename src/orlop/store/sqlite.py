"""The store of a cluster with one server."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orlop.model.errors import Invalid, Unavailable
from orlop.store.base import FORMAT, Deposed, NotCommitted, OutcomeUnknown, Term, Write

_APPLICATION_ID = int.from_bytes(b"Orlp")
_SCHEMA = (
    "CREATE TABLE records (kind TEXT, id TEXT, value BLOB NOT NULL, PRIMARY KEY (kind, id)) WITHOUT ROWID",
    "CREATE TABLE term (epoch INTEGER NOT NULL, sequence INTEGER NOT NULL)",
    "INSERT INTO term VALUES (0, 0)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SqliteStore:
    """Keeps a single connection: some versions of SQLite can corrupt a WAL that two write at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        except OSError as error:
            raise Unavailable(f"cannot open {path}: {error.strerror}") from error
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            self._prepare()
        except BaseException as error:
            self._db.close()
            if isinstance(error, sqlite3.Error):
                raise Unavailable(*self._describe(error)) from error
            raise

    def _prepare(self) -> None:
        # Look before setting any pragma that writes, so that a file we refuse is left as it was.
        is_new = not self._value("SELECT count(*) FROM sqlite_master")
        if not is_new and self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise Invalid(f"{self._path} is not an Orlop store")
        if (found := self._value("PRAGMA user_version")) > FORMAT:
            raise Invalid(
                f"{self._path} has format {found}, and this version of Orlop reads up to {FORMAT}",
                "Upgrade Orlop. The file was not changed.",
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA journal_size_limit = 16777216")
        if is_new:
            with self._transaction():
                for statement in _SCHEMA:
                    self._db.execute(statement)

    def lead(self) -> Term:
        with self._transaction():
            self._db.execute("UPDATE term SET epoch = epoch + 1")
            return Term(*self._db.execute("SELECT epoch, sequence FROM term").fetchone())

    def load(self, kind: str) -> list[bytes]:
        try:
            rows = self._db.execute("SELECT value FROM records WHERE kind = ? ORDER BY id", (kind,))
            return [value for (value,) in rows]
        except sqlite3.Error as error:
            raise Unavailable(*self._describe(error)) from error

    def commit(self, term: Term, writes: Sequence[Write]) -> None:
        with self._transaction():
            fenced = self._db.execute(
                "UPDATE term SET sequence = ? WHERE epoch = ? AND sequence = ?",
                (term.sequence, term.epoch, term.sequence - 1),
            )
            if fenced.rowcount != 1:
                raise Deposed(f"another server has taken over {self._path}")
            self._db.executemany(
                "INSERT OR REPLACE INTO records VALUES (?, ?, ?)", [w for w in writes if w[2] is not None]
            )
            self._db.executemany(
                "DELETE FROM records WHERE kind = ? AND id = ?", [w[:2] for w in writes if w[2] is None]
            )

    def close(self) -> None:
        self._db.close()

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
            certain = not committing or error.sqlite_errorcode in (
                sqlite3.SQLITE_FULL,
                sqlite3.SQLITE_IOERR_WRITE,
            )
            raise (NotCommitted if certain else OutcomeUnknown)(*self._describe(error)) from error
        finally:
            if self._db.in_transaction:
                with suppress(sqlite3.Error):
                    self._db.execute("ROLLBACK")

    def _value(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    def _describe(self, error: sqlite3.Error) -> tuple[str, str]:
        code = error.sqlite_errorcode & 0xFF
        if code == sqlite3.SQLITE_FULL:
            return f"the disk that holds {self._path} is full", "Free some space there and try again."
        if code in _DAMAGED:
            return f"{self._path} is damaged ({error})", "Put a backup in its place. Tasks keep running."
        return f"cannot use {self._path}: {error}", "Check that its disk has room and can be written."
