"""Fills an empty store, and a server's folder, from a backup."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import msgspec
from msgspec.structs import replace

from orlop.control.core import Control
from orlop.control.settings import Settings
from orlop.model.errors import Conflict, Invalid
from orlop.model.files import claim_folder, disk_error, write_private
from orlop.model.records import KIND_NAMES, KINDS, Record
from orlop.model.servers import DEFAULT_SESSION_TIMEOUT_S
from orlop.model.units import format_duration
from orlop.pki import keys
from orlop.server.joining import SQLITE_FILE, STORE_NOTE
from orlop.store import migrations
from orlop.store.backup import Backup
from orlop.store.base import Store, Term, Write
from orlop.store.blobs import Blobs
from orlop.store.sqlite import SqliteStore, put_in_place
from orlop.store.zookeeper import Location, ZooKeeperStore


def restore(backup: Backup, directory: Path, location: Location | None) -> None:
    """The records go in last and at once, so a restore that fails can simply be run again."""
    writes = _reborn(backup)
    with ExitStack() as stack:
        stack.enter_context(claim_folder(directory, "server"))
        store = None
        if location:
            store = stack.enter_context(closing(ZooKeeperStore(location, DEFAULT_SESSION_TIMEOUT_S)))
            if not store.is_empty:
                raise Conflict(f"{location} already holds a cluster", "Restore into another path.")
        elif (directory / SQLITE_FILE).exists():
            raise Conflict(f"{directory / SQLITE_FILE} exists", "Move it aside, or choose another --dir.")
        _put_keys(backup, directory)
        _put_blobs(backup, Blobs(directory / "blobs"))
        if store:
            mark = keys.shared_mark(directory)
            if store.claim_keys(mark) != mark:
                raise Conflict(f"{location} belongs to another cluster", "Restore into another path.")
            _fill(store, writes)
            write_private(directory / STORE_NOTE, f"{location}\n".encode())
        else:
            _fill_file(directory / SQLITE_FILE, writes)
            (directory / STORE_NOTE).unlink(missing_ok=True)


def _reborn(backup: Backup) -> list[Write]:
    """A new incarnation, so that agents stop no task merely because the backup is too old to know of it."""
    writes = migrations.migrated(backup.records, backup.manifest.format)
    now = time.time()
    state = Control(_records(writes), 0, 0, Settings(), Random(), now).state
    state.put(replace(state.cluster, incarnation=os.urandom(8).hex(), epoch_starts={}, servers=()))
    age = format_duration(max(0, round(now - backup.manifest.time)))
    state.record("store", f"a backup that was {age} old was restored; tasks that it lacks stay")
    changes = [(KIND_NAMES[c.kind], c.id, msgspec.msgpack.encode(c.after)) for c in state.changes()]
    return [*writes, *changes]


def _records(writes: list[Write]) -> Iterator[Record]:
    tables: dict[str, list[bytes]] = {}
    for name, _, value in sorted(writes):
        tables.setdefault(name, []).append(value or b"")
    for name, kind in KINDS.items():
        try:
            yield from map(msgspec.msgpack.Decoder(kind).decode, tables.get(name, ()))
        except msgspec.DecodeError as error:
            raise Invalid(f"a {name} record in the backup cannot be read: {error}") from error


def _put_keys(backup: Backup, directory: Path) -> None:
    keys.install_keys(directory, backup.keys)
    path = directory / keys.SECRETS
    if not path.exists():
        raise Invalid("this backup was made without the keys", f"Put ca.key and secrets.key in {directory}.")
    if keys.secrets_mark(directory) != backup.manifest.keys_mark:
        raise Invalid(f"{path} is not the key of the cluster that was backed up")
    if backup.manifest.has_ca and not (directory / keys.CA).exists():
        raise Invalid("this backup was made without the keys", f"Put ca.key in {directory} as well.")


def _put_blobs(backup: Backup, blobs: Blobs) -> None:
    for digest in backup.manifest.blobs:
        try:
            with closing(blobs.upload(digest)) as upload:
                for chunk in backup.blob(digest):
                    upload.write(chunk)
                upload.finish()
        except OSError as error:
            raise disk_error(blobs.path(digest), error) from error


def _fill_file(path: Path, writes: list[Write]) -> None:
    """Never an empty store under the real name, which a server would take for a new cluster."""
    draft = path.with_name(f"{path.name}.restoring")
    draft.unlink(missing_ok=True)
    try:
        with closing(SqliteStore(draft)) as store:
            _fill(store, writes)
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _fill(store: Store, writes: list[Write]) -> None:
    term = store.lead()
    if term.sequence:
        raise Conflict("a server has begun a cluster in the store meanwhile", "Restore into another path.")
    store.commit(Term(term.epoch, 1), writes)
