"""Inflicts faults on a world, and times the recovery from each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from orlop.control import apps, nodes
from orlop.control.core import Plan
from orlop.control.state import State
from orlop.control.tasks import is_ready, may_be_running
from orlop.model.errors import Conflict, Invalid, NotFound
from orlop.model.records import Availability, Intent, Service, Task
from orlop.model.status import Desired, TaskState
from orlop.model.views import NodeChange
from orlop.simulation.faults import Fault
from orlop.simulation.outcome import Recovery
from orlop.simulation.world import World


@dataclass
class _Incident:
    fault: Fault
    began_at: float
    awaited: dict[str, set[int]] = field(default_factory=dict)  # By service, the slots that are not back.
    hit: int = 0
    recovery_s: float | None = None
    note: str = ""


class Incidents:
    """A fault is over once every slot that it hit has a ready task again, or has finished or gone.

    Global services are left out, since their tasks have no other node to go to.
    """

    def __init__(self, world: World, lost: Iterable[str]) -> None:
        self._world = world
        self._all: list[_Incident] = []
        self._open: list[_Incident] = []
        # Faults may overlap, and a node is back only when the last of them ends.
        self._losses = Counter(lost)
        self._drains = Counter[str]()
        self._before_drain: dict[str, Availability] = {}
        world.on_commit.append(self._follow)

    def begin(self, fault: Fault) -> None:
        incident = _Incident(fault, self._world.now)
        try:
            hit = self._inflict(fault)
        except (Conflict, Invalid, NotFound) as error:
            hit, incident.note = [], error.message
        for task in hit:
            incident.awaited.setdefault(task.service, set()).add(task.slot)
        incident.hit = sum(map(len, incident.awaited.values()))
        self._all.append(incident)
        self._open.append(incident)
        self._review(incident.awaited.keys())

    def end(self, fault: Fault) -> None:
        counts = self._losses if fault.kind == "lose" else self._drains
        counts.subtract(fault.nodes)
        freed = [name for name in fault.nodes if not counts[name]]
        if fault.kind == "drain":
            self._set_availability({name: self._before_drain.pop(name) for name in freed})
            return
        for name in freed:
            self._world.restart_agent(name)

    def recoveries(self) -> list[Recovery]:
        return [
            Recovery(
                i.fault.text, i.fault.time_s, i.hit, sum(map(len, i.awaited.values())), i.recovery_s, i.note
            )
            for i in self._all
        ]

    def _inflict(self, fault: Fault) -> list[Task]:
        world = self._world
        hit = [t for name in fault.nodes for t in world.state.tasks_on[name] if _holds_a_slot(t)]
        if fault.kind == "lose":
            self._losses.update(fault.nodes)
            for name in fault.nodes:
                world.power_off(name)
        elif fault.kind == "drain":
            self._drains.update(fault.nodes)
            for name in fault.nodes:
                self._before_drain.setdefault(name, world.state.nodes[name].availability)
            self._set_availability(dict.fromkeys(fault.nodes, Availability.DRAINING))
        elif fault.kind == "kill":
            hit = [self._kill(fault)]
        elif fault.kind == "scale":
            hit = self._scale(fault)
        else:
            world.restart_server()
        return hit

    def _set_availability(self, wanted: dict[str, Availability]) -> None:
        def command(state: State) -> None:
            for name, availability in wanted.items():
                nodes.change_node(state, name, NodeChange(availability=availability.value))

        self._world.write(command)

    def _kill(self, fault: Fault) -> Task:
        for task in sorted(self._world.state.tasks_of[fault.service], key=lambda task: task.slot):
            if not task.leaving and fault.number in (0, task.slot) and self._really_runs(task):
                self._world.kill_task(task.id)
                return task
        raise NotFound("no such task was running")

    def _scale(self, fault: Fault) -> list[Task]:
        world = self._world
        app, _, name = fault.service.partition("/")
        before = {task.id for task in world.state.tasks_of[fault.service]}
        world.write(lambda state: apps.scale(state, app, {name: fault.number}))
        return [task for task in world.state.tasks_of[fault.service] if task.id not in before]

    def _follow(self, plan: Plan) -> None:
        if self._open:
            self._review(
                {key for kind, key, _, _ in plan.changes if kind is Service}
                | {(after or before).service for kind, _, before, after in plan.changes if kind is Task}
            )

    def _review(self, services: Iterable[str]) -> None:
        changed = set(services)
        for incident in self._open:
            for key in changed & incident.awaited.keys():
                incident.awaited[key] &= self._slots_down(key, incident.fault)
                if not incident.awaited[key]:
                    del incident.awaited[key]
            if not incident.awaited:
                incident.recovery_s = round(self._world.now - incident.began_at, 1)
        self._open = [incident for incident in self._open if incident.awaited]

    def _slots_down(self, service_id: str, fault: Fault) -> set[int]:
        state = self._world.state
        if service_id not in state.services or state.services[service_id].intent is not Intent.RUNNING:
            return set()
        drained = set(fault.nodes if fault.kind == "drain" else ())
        return {
            task.slot
            for task in state.tasks_of[service_id]
            if task.desired is Desired.RUN
            and task.status.state is not TaskState.COMPLETED
            and not (is_ready(state, task) and self._really_runs(task) and task.node not in drained)
        }

    def _really_runs(self, task: Task) -> bool:
        """The server goes on believing in a task for a while after it has died."""
        agent = self._world.agents.get(task.node)
        if agent is None or task.id not in agent.runs or agent.runs[task.id].ends_at <= self._world.now:
            return False
        return agent.supervisor.tasks[task.id].status.attempt == task.status.attempt


def _holds_a_slot(task: Task) -> bool:
    return may_be_running(task) and not task.leaving and not task.bound_to
