"""A cluster on a fake clock: the real control core, a store that is a dict, and fake agents.

It goes through the same cycle as the server's writer. With one seed, it does the same on every run.

The clock jumps from one thing that is due to the next. Heartbeats would spoil that, so they are played only
while they can change something: from when a node comes or goes until the server has the right verdict on it.
"""

import heapq
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from hashlib import sha256
from random import Random
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from orlop.agent.memory import LocalTask
from orlop.control import nodes, orders
from orlop.control.core import Control, Plan
from orlop.control.liveness import Liveness
from orlop.control.reports import apply_report
from orlop.control.settings import Settings
from orlop.control.state import State
from orlop.model.errors import Unavailable
from orlop.model.node import NodeFacts
from orlop.model.records import DEFAULT_POOL, KINDS, Availability, Node, NodeState, Record, Service, Token
from orlop.model.spec import ServiceSpec
from orlop.model.validation import DRIVERS
from orlop.model.views import JoinRequest
from orlop.model.wire import Assignment, Bundle, Orders, Report
from orlop.simulation.agents import Behaviour, FakeAgent, Script
from orlop.simulation.driver import Store
from orlop.simulation.hooks import FakeHooks, HookScript
from orlop.simulation.scaling import Scaler

T = TypeVar("T")

AUTHOR = "admin"
EPOCH = 1_800_000_000.0  # Any date would do, but schedules need one.

_NEVER = float("inf")
_REVIEW_SLACK_S = 15.0  # More than the time between two of control's reviews of starving tasks.


class NewNode(NamedTuple):
    name: str
    facts: NodeFacts
    pool: str = DEFAULT_POOL
    role: str = "worker"
    availability: Availability = Availability.ACTIVE
    reserved_for: tuple[str, ...] = ()
    lost: bool = False


def new_node(
    name: str, resources: Mapping[str, float], labels: Mapping[str, str], pool: str = DEFAULT_POOL
) -> NewNode:
    return NewNode(name, NodeFacts(name, name, "linux/amd64", dict(resources), dict(labels), DRIVERS), pool)


class _RestingLiveness(Liveness):
    """While it rests it counts no time, so nodes that send no heartbeats do not fall silent."""

    resting = False

    def sweep(self) -> None:
        if not self.resting:
            super().sweep()


class World:
    def __init__(self, script: Script | None = None, settings: Settings | None = None, seed: int = 0) -> None:
        self.now = EPOCH
        self.script: Script = script or (lambda task, spec: Behaviour())
        self.hook_script: HookScript = lambda call: (0.1, "")
        self.agents: dict[str, FakeAgent] = {}
        self._guest_stores: dict[str, Store] = {}
        self.store: dict[type[Record], dict[str, Record]] = {kind: {} for kind in KINDS.values()}
        self.commits_fail = False
        self.on_commit: list[Callable[[Plan], None]] = []
        self._settings = settings or Settings()
        self._random = Random(seed)
        self._connected: dict[str, None] = {}
        self._off: set[str] = set()
        self._due: list[tuple[float, str]] = []
        self._due_at: dict[str, float] = {}
        self._reports: list[tuple[str, Report]] = []
        self._epoch = self._sequence = 0
        self._next_beat = self._reviews_until = self.now
        self.scaler = Scaler(self)
        self.provider = self.scaler.provider
        self.restart_server()

    @property
    def state(self) -> State:
        return self.control.state

    def restart_server(self) -> None:
        records = [table[key] for table in self.store.values() for key in sorted(table)]
        self._epoch += 1
        self.control = Control(records, self._epoch, self._sequence, self._settings, self._random, self.now)
        self.control.liveness = self._liveness = _RestingLiveness(self.state)
        self._hooks = FakeHooks(self.state, self.now, lambda call: self.hook_script(call))
        self.scaler.restart()
        self._reports.clear()
        self.write(lambda state: None)
        for name in list(self._connected):
            self.connect(name)

    def add_node(
        self,
        name: str,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        pool: str = DEFAULT_POOL,
        facts: NodeFacts | None = None,
    ) -> None:
        node = NewNode(name, facts, pool) if facts else new_node(name, resources or {}, labels or {}, pool)
        self.add_nodes([node])

    def add_nodes(self, new_nodes: Iterable[NewNode]) -> None:
        """They all join in one commit."""
        joining = list(new_nodes)
        self.write(lambda state: _join(state, joining))
        for node in joining:
            self.agents[node.name] = agent = FakeAgent(node.name, node.facts, self._behaviour)
            if store := node.facts.guest_store:
                agent.driver.store = self._guest_stores.setdefault(store, Store(store))
            if node.lost:
                self.power_off(node.name)
            else:
                self.restart_agent(node.name)

    def start_agent(self, name: str, facts: NodeFacts) -> None:
        """For a node that has joined."""
        self.agents[name] = FakeAgent(name, facts, self._behaviour)
        self.restart_agent(name)

    def destroy(self, name: str) -> None:
        """Destroys the machine of a node that has been removed, and forgets it."""
        self.cut_off(name)
        self._off.discard(name)
        self._due_at.pop(name, None)
        del self.agents[name]

    def cut_off(self, name: str) -> None:
        """Its tasks run on, and it neither hears nor is heard."""
        self._resume_heartbeats()
        self._connected.pop(name, None)

    def power_off(self, name: str) -> None:
        self.cut_off(name)
        self._off.add(name)
        self.agents[name].power_off(self.now)

    def restart_agent(self, name: str, *, connected: bool = True) -> None:
        """Also turns the machine on again."""
        self._off.discard(name)
        self.agents[name].restart(self.now)
        self.cut_off(name)
        self._step_agent(name)
        if connected:
            self.connect(name)

    def connect(self, name: str) -> None:
        if name not in self.state.nodes:
            self.cut_off(name)
            return
        seen = self.agents[name].supervisor.memory.fence
        if self.control.lacks_history(seen):
            self.write(lambda state: self.control.doubt_history(seen))
        self._resume_heartbeats()
        self._connected[name] = None
        self.control.liveness.heard(name, self.now)
        self._order(name, orders.whole_assignment(self.state, name), whole=True)

    def kill_task(self, task_id: str, exit_code: int = 137) -> None:
        name = self.state.tasks[task_id].node
        self.agents[name].kill(task_id, self.now, exit_code)
        self._step_agent(name)

    def write(self, command: Callable[[State], T], author: str = AUTHOR) -> T:
        """One cycle, with whatever agents have reported and this command."""
        control, reports = self.control, self._reports
        control.begin(self.now)
        for name, report in reports:
            control.run(partial(apply_report, node_name=name, report=report))
        for outcome in self._hooks.outcomes(self.now):
            control.run(outcome)
        try:
            return control.run(command, author)
        finally:
            self._commit(control.plan())

    def advance(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Runs for so long, or until the condition holds after a cycle. Returns whether it came to hold."""
        end = self.now + seconds
        while not until():
            if self.now >= end and not self._reports:
                return False
            if not self._reports or self.commits_fail:
                self.now = max(min(end, self._next_due()), self.now + 0.001)
            self._beat()
            while self._due and self._due[0][0] <= self.now:
                due, name = heapq.heappop(self._due)
                if self._due_at.get(name) == due:
                    del self._due_at[name]
                    self._step_agent(name)
            try:
                self.write(lambda state: None)
                self.scaler.step()
            except Unavailable:
                if self.now >= end:
                    return False
        return True

    def _behaviour(self, task: LocalTask, spec: ServiceSpec) -> Behaviour:
        return self.script(task, spec)

    def _next_due(self) -> float:
        agenda = self.state.agenda
        # Control reviews starving tasks in passing, with no alarm. Once a review has found nothing to
        # change, the next would find the same.
        is_ticking = agenda.dirty or (agenda.queue and self.now < self._reviews_until)
        beat = self._next_beat if is_ticking or not self._liveness.resting else _NEVER
        outside = min(self._hooks.next_due, self.scaler.next_due)
        return min(beat, agenda.next_alarm, outside, self._due[0][0] if self._due else _NEVER)

    def _resume_heartbeats(self) -> None:
        if self._liveness.resting:
            self._liveness.resting = False
            self._hear_all()

    def _hear_all(self) -> None:
        self._next_beat = self.now + self._settings.heartbeat_s
        for name in self._connected:
            self._liveness.heard(name, self.now)

    def _beat(self) -> None:
        if self.now < self._next_beat:
            return
        if self._liveness.resting:
            self._next_beat = self.now + self._settings.heartbeat_s
        else:
            self._hear_all()
            self._liveness.resting = self._is_judged_rightly()

    def _is_judged_rightly(self) -> bool:
        state = self.state
        return not any(service.leased for service in state.services.values()) and all(
            node.state is (NodeState.READY if name in self._connected else NodeState.LOST)
            for name, node in state.nodes.items()
        )

    def _commit(self, plan: Plan) -> None:
        for _, fault in self.state.agenda.faults:
            raise fault
        if plan.changes and self.commits_fail:
            self.control.undo()
            raise Unavailable("the store cannot be written")
        self.control.committed(plan)
        self._sequence, self._reports = self.control.sequence, []
        self._hooks.committed(self.state, plan, self.now)
        self.scaler.committed(plan)
        for kind, key, _, after in plan.changes:
            if after is not None:
                self.store[kind][key] = after
                if kind is Service and after.leased:
                    self._resume_heartbeats()  # A lease runs out by the same clock.
            elif isinstance(self.store[kind].pop(key), Node):
                self.cut_off(key)
        for name, tasks in orders.task_orders(self.state, plan.changes).items():
            if name in self._connected:
                self._order(name, tasks)
        if plan.changes:
            self._reviews_until = self.now + self._settings.starving_after_s + _REVIEW_SLACK_S
            for listener in self.on_commit:
                listener(plan)

    def _order(self, name: str, tasks: Mapping[str, Assignment | None], *, whole: bool = False) -> None:
        assigned = tuple(filter(None, tasks.values()))
        revisions = {task.revision: self.state.revisions[task.revision] for task in assigned}
        bundles = {
            key: Bundle(found.service.partition("/")[0], found.spec) for key, found in revisions.items()
        }
        dropped = tuple(key for key, task in tasks.items() if task is None)
        self.agents[name].supervisor.obey(
            Orders(self.control.fence, whole, assigned, dropped, bundles), self.now
        )
        self._step_agent(name)

    def _step_agent(self, name: str) -> None:
        if name in self._off:
            return
        agent = self.agents[name]
        if (report := agent.step(self.now)) and name in self._connected:
            self._reports.append((name, report))
        if (due := agent.next_due) < self._due_at.get(name, _NEVER):
            self._due_at[name] = due
            heapq.heappush(self._due, (due, name))


def _join(state: State, joining: list[NewNode]) -> None:
    for new in joining:
        request = JoinRequest(new.name, sha256(new.name.encode()).hexdigest(), new.facts)
        nodes.join(state, request, Token("", "join", pool=new.pool, node_role=new.role), beside_server=False)
        node = state.nodes[new.name]
        standing = NodeState.LOST if new.lost else node.state
        wanted = replace(node, availability=new.availability, reserved_for=new.reserved_for, state=standing)
        if wanted != node:
            state.put(wanted)
