"""Commits, each fenced by the leader's epoch and by its place in the election."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
import structlog
from kazoo.client import TransactionRequest
from kazoo.exceptions import BadVersionError, KazooException, NodeExistsError, NoNodeError

from orlop.model.errors import Invalid, NoQuorum, OrlopError
from orlop.model.servers import Member
from orlop.store import base
from orlop.store.base import Deposed, Term, Write
from orlop.store.zookeeper import election, journal
from orlop.store.zookeeper.election import Election
from orlop.store.zookeeper.journal import Entry, Head
from orlop.store.zookeeper.location import Location
from orlop.store.zookeeper.replica import Replica
from orlop.store.zookeeper.session import Session

_CONNECT_S = 15.0
# Of the session's time-out. ZooKeeper lets nobody else win until all of it has passed with no word from us.
_LEASE = 2 / 3
_CONFIRM_EVERY = 1 / 6

log = structlog.get_logger()


@dataclass
class _Lease:
    """This server's hold on one epoch."""

    epoch: int
    node: str  # In the election.
    breaks: int  # Of the session, as it began.
    confirmed_at: float
    ended: threading.Event = field(default_factory=threading.Event)


class ZooKeeperStore:
    def __init__(self, location: Location, timeout_s: float) -> None:
        self.session = Session(location, timeout_s)
        self.format = base.FORMAT
        self._election = Election(self.session)
        self._replica, self._replica_session = Replica(), 0
        self._lease = _Lease(0, "", -1, 0)
        self._compactor: threading.Thread | None = None
        try:
            self.session.wait_to_connect(_CONNECT_S)
            self._prepare()
        except BaseException:
            self.session.close()
            raise

    @property
    def is_leading(self) -> bool:
        """False as soon as the connection breaks, and after a pause, of which nothing else tells."""
        lease = self._lease
        is_recent = time.monotonic() - lease.confirmed_at < _LEASE * self.session.timeout_s
        return is_recent and self._holds(lease)

    @property
    def is_empty(self) -> bool:
        return not self._replica.sequence

    def claim_keys(self, mark: str | None) -> str | None:
        """What identifies the keys that this store goes with. The first mark to be offered is kept."""
        session = self.session
        if mark is not None:
            with suppress(NodeExistsError):
                session.wait(session.client.create_async(session.path("keys"), mark.encode()))
        with suppress(NoNodeError):
            return str(session.wait(session.client.get_async(session.path("keys")))[0].decode())
        return None

    def running(self) -> list[Member]:
        self.session.revive()
        with self._intact():
            return self._election.look()[0]

    def look(self, member: Member) -> tuple[list[Member], bool]:
        """Stands for election. Gives the running servers with the winner first, and whether that is us."""
        self.session.revive()
        self._election.member = member
        with self._intact():
            self._election.stand()
            return self._election.look()

    def follow(self) -> None:
        """Catches up with the leader. The session is told when there is more."""
        session = self.session
        if self._replica_session != session.id:
            # While we were away, the ensemble may have been rebuilt or the path filled anew.
            self._replica, self._replica_session = Replica(), session.id
        session.wait(session.client.sync_async(session.path()))  # Our member of the ensemble may lag.
        with self._intact():
            head = self._read_head()
            if head.sequence < self._replica.sequence:
                self._replica = Replica()
            self._replica.catch_up(session, head.sequence)

    def lead(self) -> Term:
        session = self.session
        self._lease.ended.set()
        breaks = session.breaks
        self.look(self._election.member)
        self.follow()  # The bulk of it, and the check of the format, come before anything is changed.
        lease = _Lease(0, self._election.node or session.path("nobody"), breaks, 0)
        transaction = session.client.transaction()
        transaction.check(lease.node, -1)
        transaction.set_data(session.path("epoch"), b"")
        with self._holding(lease):
            lease.epoch = session.transact(transaction)[-1].version
            self.follow()  # The last leader could commit until a moment ago.
            self._send(lease, self._fenced(lease))
        self._lease = lease
        threading.Thread(target=self._keep_confirming, args=(lease,), name="lease", daemon=True).start()
        return Term(lease.epoch, self._replica.sequence)

    def load(self, kind: str) -> list[bytes]:
        records = self._replica.records.get(kind, {})
        return [records[key] for key in sorted(records)]

    def dump(self) -> list[Write]:
        return _all_writes(self._replica.records)

    def commit(self, term: Term, writes: Sequence[Write]) -> None:
        self.convert(term, writes, self.format)

    def convert(self, term: Term, writes: Sequence[Write], to_format: int) -> None:
        session, lease = self.session, self._lease
        if term != (lease.epoch, self._replica.sequence + 1):
            raise Deposed(f"another server has taken over {session.location}")
        fenced = partial(self._fenced, lease)
        with self._holding(lease):
            entry, size = journal.write_entry(session, fenced, term.sequence, writes)
            transaction = fenced()
            transaction.create(session.path("log", journal.entry_name(term.sequence)), entry)
            transaction.set_data(session.path("head"), msgspec.json.encode(Head(to_format, term.sequence)))
            self._send(lease, transaction)
        self.format = to_format
        self._replica.apply(term.sequence, writes, size)
        if self._replica.needs_snapshot and not (self._compactor and self._compactor.is_alive()):
            self._start_compacting(fenced)

    def close(self) -> None:
        self._lease.ended.set()
        self.session.close()

    def _prepare(self) -> None:
        session = self.session
        session.wait(session.client.sync_async("/"))
        with suppress(NodeExistsError):
            if not session.wait(session.client.exists_async(session.path())):
                session.wait(session.client.create_async(session.path(), makepath=True))
        names = session.wait(session.client.get_children_async(session.path()))
        if names and "head" not in names:
            raise Invalid(f"{session.location} is not an Orlop store", "Choose a path that is not in use.")
        if not names:
            transaction = session.client.transaction()
            transaction.create(session.path("head"), msgspec.json.encode(Head(base.FORMAT)))
            transaction.create(session.path("snapshot"), msgspec.msgpack.encode(Entry(0, [], b"")))
            for name in ("epoch", "log", "parts", election.FOLDER):
                transaction.create(session.path(name))
            with suppress(NodeExistsError):  # Another server was quicker.
                session.transact(transaction)
        self.follow()

    def _read_head(self) -> Head:
        session = self.session
        data, _ = session.wait(session.client.get_async(session.path("head"), session.watch))
        try:
            head = msgspec.json.decode(data, type=Head)
        except msgspec.DecodeError as error:
            raise journal.damaged(session, f"its head cannot be read: {error}") from error
        base.check_format(head.format, f"the store at {session.location}")
        self.format = head.format
        return head

    def _holds(self, lease: _Lease) -> bool:
        return lease.breaks == self.session.breaks and not lease.ended.is_set()

    def _keep_confirming(self, lease: _Lease) -> None:
        """On a thread of its own, so that a long decision does not cost the lead. Unlike a read, a
        transaction is answered only by a quorum."""
        with suppress(OrlopError), self._holding(lease):
            while not lease.ended.wait(_CONFIRM_EVERY * self.session.timeout_s):
                self._send(lease, self._fenced(lease))
        self.session.on_change()

    def _fenced(self, lease: _Lease) -> TransactionRequest:
        if not self._holds(lease):
            raise Deposed("the connection to ZooKeeper was lost, or another server has taken over")
        transaction = self.session.client.transaction()
        transaction.check(self.session.path("epoch"), lease.epoch)
        transaction.check(lease.node, -1)
        return transaction

    def _send(self, lease: _Lease, transaction: TransactionRequest) -> None:
        sent_at = time.monotonic()
        self.session.transact(transaction)
        lease.confirmed_at = max(sent_at, lease.confirmed_at)

    @contextmanager
    def _holding(self, lease: _Lease) -> Iterator[None]:
        """Any failure ends the term. Whoever leads next reads whether the write took effect."""
        try:
            yield
        except NoQuorum as error:
            lease.ended.set()
            raise Deposed(error.message, error.hint) from error
        except (BadVersionError, NoNodeError, NodeExistsError) as error:
            lease.ended.set()
            raise Deposed(f"another server has taken over {self.session.location}") from error

    @contextmanager
    def _intact(self) -> Iterator[None]:
        try:
            yield
        except NoNodeError as error:
            raise journal.damaged(self.session, "a part of it has been deleted") from error

    def _start_compacting(self, fenced: journal.Fenced) -> None:
        """On a thread of its own, so that commits carry on."""
        session, replica, sequence = self.session, self._replica, self._replica.sequence
        records = {kind: dict(table) for kind, table in replica.records.items()}
        replica.note_snapshot()

        def compact() -> None:
            try:
                entry, replica.snapshot_bytes = journal.write_entry(
                    session, fenced, sequence, _all_writes(records)
                )
                transaction = fenced()
                transaction.set_data(session.path("snapshot"), entry)
                session.transact(transaction)
                journal.drop_before(session, fenced, sequence)
            except (OrlopError, KazooException) as error:
                log.warning(
                    "a snapshot was not finished; the next will serve", cause=str(error) or repr(error)
                )

        self._compactor = threading.Thread(target=compact, name="snapshot", daemon=True)
        self._compactor.start()


def _all_writes(records: dict[str, dict[str, bytes]]) -> list[Write]:
    return [(kind, key, value) for kind, table in records.items() for key, value in table.items()]
