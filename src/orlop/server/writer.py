"""The one writer. Whatever arrives during one commit forms the next."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from random import Random
from typing import Any, NamedTuple, TypeVar

import msgspec
import structlog

from orlop.control.core import Control, Plan
from orlop.control.settings import Settings
from orlop.control.state import State
from orlop.model.errors import NoLeader, Unavailable
from orlop.model.records import KIND_NAMES, KINDS, Record
from orlop.server import meters
from orlop.store.base import Damaged, Deposed, NotCommitted, OutcomeUnknown, Store, Term, Write

T = TypeVar("T")

_MOST_WAITING = 20_000
_MOST_IN_BATCH = 500
_FEW_AGENTS = 64
# An exchange with an agent costs about a fifth of this, so agents get that share of a busy server's time.
_DEFERRAL_EACH_S = 0.0006
_LONGEST_DEFERRAL_S = 3.0
_BREATH_S = 0.05  # Deciding holds the event loop for about this long at a time, and then heartbeats get in.
_CALLER_RETURNS_S = 0.05  # One who has more to send sends it within this long of an answer.
_RETRY_S = 1.0
_TROUBLED_S = 15.0

log = structlog.get_logger()


class _Command(NamedTuple):
    run: Callable[[State], Any]
    author: str
    answer: "asyncio.Future[Any]"


class Writer:
    def __init__(self, store: Store, settings: Settings, thread: Executor) -> None:
        self._store = store
        self.settings = settings
        self._thread = thread
        self._commands = deque[_Command]()
        self._reports: list[_Command] = []  # At most one from each agent.
        self._reporting: dict[str, asyncio.Future[None]] = {}  # By node.
        self._first_report_at = self._answered_at = self._breathed_at = 0.0
        self._batch: list[_Command] = []
        self._has_stopped = False
        self._readers: list[_Command] = []
        self._is_ahead = True  # Of the store, so that readers must wait.
        self._awake = asyncio.Event()
        self._encoder = msgspec.msgpack.Encoder()
        self._last_failure = ""
        self._failed_at = self._cycle_began_at = -math.inf
        self.control: Control
        # Each runs between commits. After a reload, what was sent or cached before may be wrong.
        self.on_commit: list[Callable[[Plan], None]] = []
        self.on_reload: list[Callable[[], None]] = []

    async def open(self) -> None:
        self.control = await asyncio.get_running_loop().run_in_executor(self._thread, self._load)
        self.control.begin(time.time())
        plan = self.control.plan()
        await self._commit(plan)
        self.control.committed(plan)
        self._is_ahead = False

    def write(self, command: Callable[[State], T], author: str = "") -> "asyncio.Future[T]":
        """Its result arrives once its changes are durable."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._has_stopped:
            answer.set_exception(_stopped())
        elif len(self._commands) >= _MOST_WAITING:
            answer.set_exception(Unavailable("the server has too many writes waiting", "Try again shortly."))
        else:
            self._commands.append(_Command(command, author, answer))
            self._awake.set()
        return answer

    def report(self, node: str, command: Callable[[State], None]) -> "asyncio.Future[None]":
        """A write that no person waits for."""
        answer: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self._has_stopped:
            answer.set_exception(_stopped())
            return answer
        if not self._reports:
            self._first_report_at = time.monotonic()
        self._reports.append(_Command(command, "", answer))
        self._reporting[node] = answer
        answer.add_done_callback(lambda _: self._reporting.pop(node, None))
        self._awake.set()
        return answer

    async def reported(self, node: str) -> None:
        """Returns once the node has no report on its way to the store."""
        while answer := self._reporting.get(node):
            await asyncio.wait([answer])

    def deferral_s(self, agents: int, since: float) -> float:
        """How long traffic with so many agents, which has waited since then, should still stand back.

        While callers' writes keep coming, one message can carry what several would have. The wait grows with
        the number of agents, and a few never wait.
        """
        if agents <= _FEW_AGENTS:
            return 0
        now = time.monotonic()
        quiet_at = (now if self._commands else min(now, self._answered_at)) + _CALLER_RETURNS_S
        due_at = since + min(agents * _DEFERRAL_EACH_S, _LONGEST_DEFERRAL_S)
        return max(0, min(quiet_at, due_at) - now)

    async def read(self, query: Callable[[State], T], author: str = "") -> T:
        """Runs it on committed state. It may try changes out, as long as it undoes them."""
        if self._has_stopped or not self._store.is_leading:
            raise _stopped()  # Another server may have committed since.
        if not self._is_ahead:
            return self._query(query, author)
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._readers.append(_Command(query, author, answer))
        return await answer

    async def dump(self, query: Callable[[State], T]) -> tuple[list[Write], T]:
        """Every record, and the query's answer, as of the same commit."""
        loop = asyncio.get_running_loop()
        # A read runs between commits, and the store's thread takes its work in order.
        records, answer = await self.read(
            lambda state: (loop.run_in_executor(self._thread, self._store.dump), query(state))
        )
        return await records, answer

    @property
    def waiting(self) -> int:
        return len(self._commands)

    @property
    def trouble(self) -> str:
        """A failure is forgotten in time, since a server that is not ready gets no write to succeed at."""
        now = time.monotonic()
        if self._last_failure and now - self._failed_at < _TROUBLED_S:
            return "the last commit failed"
        return "a commit is stuck" if self._is_ahead and now - self._cycle_began_at > _TROUBLED_S else ""

    def wake(self) -> None:
        self._awake.set()

    async def run(self) -> None:
        try:
            await self._run()
        finally:
            self._has_stopped = True
            for command in (*self._batch, *self._commands, *self._reports, *self._readers):
                _settle(command.answer, _stopped())

    async def _run(self) -> None:
        while True:
            self._awake.clear()
            went_well = await self._cycle()
            self._is_ahead = False
            self._answer_readers()
            wait_s = self.control.next_wake - self.control.state.now if went_well else _RETRY_S
            if self._reports:
                wait_s = min(wait_s, self._reports_deferral_s())
            if self._commands or wait_s <= 0:
                await asyncio.sleep(0)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._awake.wait()

    async def _cycle(self) -> bool:
        reports = self._take_reports()
        callers = [self._commands.popleft() for _ in range(min(len(self._commands), _MOST_IN_BATCH))]
        batch = self._batch = reports + callers
        self._cycle_began_at = time.monotonic()
        if callers:
            self._answered_at = math.inf
        try:
            return await self._decide_and_commit(batch)
        finally:
            self._answered_at = min(self._answered_at, time.monotonic())

    def _reports_deferral_s(self) -> float:
        return self.deferral_s(len(self._reports), self._first_report_at)

    def _take_reports(self) -> list[_Command]:
        """Each service that is reported on is gone through whole, so many reports cost least together."""
        if self._reports_deferral_s():
            return []
        reports, self._reports = self._reports, []
        return reports

    async def _breathe(self) -> None:
        # A message takes this many turns of the loop to get from its socket to its handler.
        for _ in range(3):
            await asyncio.sleep(0)
        self._breathed_at = time.monotonic()

    async def _decide(self, batch: list[_Command]) -> tuple[list[Any], Plan]:
        self._breathed_at = time.monotonic()
        self.control.begin(time.time())
        outcomes = []
        for command in batch:
            outcomes.append(self._outcome(command))
            if time.monotonic() > self._breathed_at + _BREATH_S:
                await self._breathe()
        for _ in self.control.planning():
            if time.monotonic() > self._breathed_at + _BREATH_S:
                await self._breathe()
        return outcomes, self.control.planned()

    async def _decide_and_commit(self, batch: list[_Command]) -> bool:
        control = self.control
        self._is_ahead = True
        outcomes, plan = await self._decide(batch)
        self._log_faults()
        try:
            if plan.changes:
                meters.PLANS.observe(time.monotonic() - self._cycle_began_at)
                with meters.COMMITS.time():
                    await self._commit(plan)
        except (NotCommitted, OutcomeUnknown) as error:
            await self._recover(error)
            for command in batch:
                _settle(command.answer, _refusal(error))
            return False
        if not self._store.is_leading:
            # Paused since the commit, perhaps. Agents must hear of it from whoever leads now.
            raise Deposed("the store has not confirmed in time that this server leads")
        control.committed(plan)
        if plan.changes:
            self._last_failure = ""
            for listener in self.on_commit:
                listener(plan)
        for command, outcome in zip(batch, outcomes, strict=True):
            _settle(command.answer, outcome)
        return True

    def _outcome(self, command: _Command) -> Any:
        try:
            return self.control.run(command.run, command.author)
        except Exception as error:
            return error

    def _query(self, query: Callable[[State], T], author: str) -> T:
        self.control.state.now = time.time()
        return self.control.run(query, author)

    def _answer_readers(self) -> None:
        readers, self._readers = self._readers, []
        for reader in readers:
            if not reader.answer.done():
                _settle(reader.answer, self._outcome(reader))

    async def _commit(self, plan: Plan) -> None:
        encode = self._encoder.encode
        writes = [
            (KIND_NAMES[kind], key, None if after is None else encode(after))
            for kind, key, _, after in plan.changes
        ]
        term = Term(self.control.epoch, plan.sequence)
        await asyncio.get_running_loop().run_in_executor(self._thread, self._store.commit, term, writes)

    async def _recover(self, error: Unavailable) -> None:
        meters.FAILED_COMMITS.inc()
        self._failed_at = time.monotonic()
        if error.message != self._last_failure:
            self._last_failure = error.message
            log.error("a commit failed", cause=str(error))
        if isinstance(error, NotCommitted):
            self.control.undo()
            return
        # If the store cannot even be read, the error ends the server: it no longer knows what is true.
        await self.open()
        for listener in self.on_reload:
            listener()

    def _log_faults(self) -> None:
        faults = self.control.state.agenda.faults
        for service, error in faults:
            log.error("a bug was met; please report it", service=service, exc_info=error)
        faults.clear()

    def _load(self) -> Control:
        term = self._store.lead()
        return Control(self._records(), term.epoch, term.sequence, self.settings, Random(), time.time())

    def _records(self) -> Iterator[Record]:
        for name, kind in KINDS.items():
            try:
                yield from map(msgspec.msgpack.Decoder(kind).decode, self._store.load(name))
            except msgspec.DecodeError as error:
                raise Damaged(f"a {name} record in the store is damaged: {error}") from error


def _stopped() -> NoLeader:
    return NoLeader("the server has stopped leading", "Try again shortly.")


def _refusal(error: Unavailable) -> Unavailable:
    fate = "nothing was changed" if isinstance(error, NotCommitted) else "the change may or may not be stored"
    return Unavailable(f"{error.message}, so {fate}", error.hint)


def _settle(answer: "asyncio.Future[Any]", outcome: Any) -> None:
    if answer.done():
        return  # Its caller has gone.
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
