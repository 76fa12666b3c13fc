"""One leader's subscriptions, and what each must be sent when.

The server shows it each commit with `note`, calls `tick` on committed state when `next_wake` comes, and
commits `keep_books` while that has work.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from orlop.control.agenda import Agenda
from orlop.control.frameworks import events, registry
from orlop.control.frameworks.offers import Allocator, Offer
from orlop.control.state import Change, State
from orlop.model import mesos
from orlop.model.errors import Conflict, Forbidden, OrlopError
from orlop.model.records import Framework, FrameworkTask, Node, NodeState, Pool, Service, Task, Token, User

HEARTBEAT_S = 15.0

_FIRST_RETRY_S = 10.0
_LAST_RETRY_S = 600.0
_ARRIVAL_S = 10.0  # From a subscription's commit to its stream.
_ROUND_S = 0.1  # Between rounds of offers, so that room which comes free together is offered together.


class Delivery(NamedTuple):
    uuid: bytes
    again_at: float
    pause_s: float


@dataclass(eq=False)
class Session:
    id: str
    framework: str
    token: str
    send: Callable[[events.Event | None], None]  # None ends the stream.
    deliveries: dict[str, Delivery] = field(default_factory=dict)  # By task, the update that is on its way.
    is_leaving: bool = False  # It has asked to be torn down, so its removal is no error.


class Master:
    def __init__(self, state: State, pool: str, offer_timeout_s: float, info: events.Event) -> None:
        self.info = info
        self.allocator = Allocator(pool, offer_timeout_s, info["id"])
        self.allocator.stale.update(dict.fromkeys(state.nodes))
        self.sessions: dict[str, Session] = {}
        # Frameworks without a session, each with the time until which it is spared. A new leader was not
        # there to be subscribed to, so it gives even those with no failover time-out a while to come back.
        spared_until = state.now + state.settings.doubt_s
        self._away = {key: spared_until for key, each in state.frameworks.items() if not each.removed_at}
        self._tasks = Agenda()  # Those with an update to send.
        self._lost_nodes: list[str] = []
        self._check_rights_at = self._next_round_at = self._books_due_at = 0.0
        self._ports_changed = True

    @property
    def next_wake(self) -> float:
        if self._tasks.dirty or self._lost_nodes or self._ports_changed or self.allocator.stale:
            return 0
        offers_at = max(self.allocator.next_wake, self._next_round_at)
        return min(offers_at, self._tasks.next_alarm, self._check_rights_at, self._books_due_at)

    def register(self, state: State, call: mesos.Subscribe, token_id: str) -> str:
        """The command that comes before `connect`. Returns the framework's id."""
        framework = registry.register(
            state, call, registry.principal_of(state, token_id), self.allocator.pool
        )
        if framework.id not in self.sessions:
            self._away[framework.id] = state.now + _ARRIVAL_S
            self._books_due_at = min(self._books_due_at, state.now + _ARRIVAL_S)
        return framework.id

    def connect(self, state: State, session: Session, suppressed: Iterable[str]) -> None:
        framework = state.frameworks.get(session.framework)
        if framework is None or framework.removed_at:
            raise Conflict(registry.REMOVED)
        if earlier := self.sessions.get(framework.id):
            self._end(earlier, "Framework failed over")
        self.sessions[framework.id] = session
        self._away[framework.id] = self._books_due_at = self._check_rights_at = 0
        self.allocator.add_taker(framework, set(suppressed))
        self._tasks.dirty.update((each.id, None) for each in state.launched_by[framework.id] if each.updates)
        greeting = {"heartbeat_interval_seconds": HEARTBEAT_S, "master_info": self.info}
        session.send(events.event("SUBSCRIBED", framework_id={"value": framework.id}, **greeting))
        session.send(events.HEARTBEAT)

    def disconnect(self, session: Session) -> None:
        """Its offers are void, and its failover time-out begins."""
        if self.sessions.get(session.framework) is session:
            del self.sessions[session.framework]
            self.allocator.remove_taker(session.framework)
            self._away[session.framework] = self._books_due_at = 0

    def note(self, changes: Iterable[Change]) -> None:
        allocator = self.allocator
        for kind, key, before, after in changes:
            if kind is Task:
                nodes = (
                    name for task in (before, after) if task for name in (task.node, task.held_on) if name
                )
                allocator.stale.update(dict.fromkeys(nodes))
            elif kind is FrameworkTask:
                self._tasks.dirty[key] = None
            elif kind is Node:
                allocator.stale[key] = None
                if before and before.pool == allocator.pool and not _is_lost(before) and _is_lost(after):
                    self._lost_nodes.append(key)
            elif kind is Service:
                allocator.note_freed_quota()
                is_new_spec = not (before and after and before.revision == after.revision)
                self._ports_changed |= is_new_spec and not (before or after).framework_task
            elif kind is Pool and key == allocator.pool:
                allocator.measure_all()
            elif kind in (Framework, Token, User) and before:
                self._check_rights_at = 0

    def tick(self, state: State) -> None:
        if self._check_rights_at <= state.now:
            self._check_rights(state)
        if self._ports_changed:
            self._ports_changed = False
            self.allocator.note_balanced_ports(state)
        self._deliver(state)
        self.rescind(self.allocator.rescind(state))
        for name in self._lost_nodes:
            for session in self.sessions.values():
                session.send(events.event("FAILURE", agent_id={"value": name}))
        self._lost_nodes.clear()
        is_resting = state.now < self._next_round_at <= state.now + _ROUND_S
        if self.allocator.next_wake <= state.now and not (is_resting or self.allocator.stale):
            self._next_round_at = state.now + _ROUND_S
            self._offer(state)

    def rescind(self, offers: Iterable[Offer]) -> None:
        for offer in offers:
            self.sessions[offer.framework].send(events.rescind(offer))

    def has_books_to_keep(self, state: State) -> bool:
        """Whether the store lags behind the sessions, or a failover time-out has run out."""
        if self._books_due_at > state.now:
            return False
        for key in [key for key in self._away if self._is_in_order(state, key)]:
            del self._away[key]
        self._books_due_at = min((self._due_at(state, key) for key in self._away), default=float("inf"))
        return self._books_due_at <= state.now

    def keep_books(self, state: State) -> None:
        for key in list(self._away):
            if self._is_in_order(state, key) or self._due_at(state, key) > state.now:
                continue
            framework = state.frameworks[key]
            if key in self.sessions:
                state.put(replace(framework, away_since=0))
            elif not framework.away_since:
                state.put(replace(framework, away_since=state.now))
            else:
                registry.remove(state, key, "it stayed away for longer than its failover time-out")

    def _is_in_order(self, state: State, key: str) -> bool:
        framework = state.frameworks.get(key)
        return (
            framework is None
            or bool(framework.removed_at)
            or (key in self.sessions and not framework.away_since)
        )

    def _due_at(self, state: State, key: str) -> float:
        framework = state.frameworks[key]
        if key in self.sessions or not framework.away_since:
            return 0
        return max(framework.away_since + framework.failover_timeout_s, self._away[key])

    def _end(self, session: Session, message: str) -> None:
        self.disconnect(session)
        if not session.is_leaving:
            session.send(events.error(message))
        session.send(None)

    def _check_rights(self, state: State) -> None:
        """A token may be revoked or expire, and a framework be removed or changed, while it is subscribed."""
        self._check_rights_at = float("inf")
        for session in list(self.sessions.values()):
            try:
                framework = state.frameworks.get(session.framework)
                if framework is None or framework.removed_at:
                    raise Conflict(registry.REMOVED)
                owner = registry.principal_of(state, session.token)
                if owner.pools and self.allocator.pool not in owner.pools:
                    raise Forbidden(f"{owner.id} may no longer use the pool {self.allocator.pool}")
            except OrlopError as error:
                self._end(session, error.message)
                continue
            self.rescind(self.allocator.change_taker(framework))
            if expires_at := state.tokens[session.token].expires_at:
                self._check_rights_at = min(self._check_rights_at, expires_at + 1)
        self.allocator.note_freed_quota()

    def _deliver(self, state: State) -> None:
        self._tasks.ring(state.now)
        keys = list(self._tasks.dirty)
        self._tasks.dirty.clear()
        for key in keys:
            session, record = self.sessions.get(key.partition("/")[0]), state.framework_tasks.get(key)
            if session is None:
                continue
            if record is None or not record.updates:
                session.deliveries.pop(key, None)
                continue
            news, last = record.updates[0], session.deliveries.get(key)
            if last is None or last.uuid != news.uuid or last.again_at <= state.now:
                is_repeat = last is not None and last.uuid == news.uuid
                pause_s = min(2 * last.pause_s, _LAST_RETRY_S) if last and is_repeat else _FIRST_RETRY_S
                last = session.deliveries[key] = Delivery(news.uuid, state.now + pause_s, pause_s)
                session.send(events.task_update(state, record, news))
            self._tasks.wake_at(last.again_at, key)

    def _offer(self, state: State) -> None:
        by_framework: dict[str, list[Offer]] = {}
        for offer in self.allocator.allocate(state):
            by_framework.setdefault(offer.framework, []).append(offer)
        for key, offers in by_framework.items():
            self.sessions[key].send(events.offers(state, state.frameworks[key], offers))


def _is_lost(node: Node | None) -> bool:
    return node is None or node.state is NodeState.LOST
