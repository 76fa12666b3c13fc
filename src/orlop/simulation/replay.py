"""Submits a trace's work to a world as it arrives, and removes it once it has finished."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from orlop.agent.memory import LocalTask
from orlop.control import apps
from orlop.control.core import Plan
from orlop.control.state import State
from orlop.model.records import Intent, Service
from orlop.model.spec import AppSpec, Mode, PlacementSpec, RestartPolicy, ServiceSpec, TaskSpec
from orlop.simulation.agents import Behaviour
from orlop.simulation.traces import Arrival
from orlop.simulation.world import World

_UNTIL_DONE = RestartPolicy("on-failure")


@dataclass(slots=True)
class _Work:
    lifetime_s: float
    ends_at: dict[int, float] = field(default_factory=dict)  # By slot.


class Replay:
    """Each arrival is an app with one service, and both have its name. Time 0 is when this is made."""

    def __init__(self, world: World, arrivals: Iterable[Arrival]) -> None:
        self._world = world
        self._origin = world.now
        self._arrivals = iter(arrivals)
        self._next = next(self._arrivals, None)
        self._numbers = count(1)
        self._timed: dict[str, _Work] = {}
        self._finished: dict[str, None] = {}
        self._script, world.script = world.script, self._behaviour
        world.on_commit.append(self._note_finished)

    @property
    def next_s(self) -> float:
        """When the next work arrives. It is infinite after the last."""
        return self._next.time_s if self._next else float("inf")

    def run_to(self, time_s: float) -> None:
        """Advances the world, and submits all that arrives up to and at that time."""
        while True:
            stop_s = min(self.next_s, time_s)
            self._world.advance(self._origin + stop_s - self._world.now)
            due = []
            while self._next and self._next.time_s <= stop_s:
                due.append(self._next)
                self._next = next(self._arrivals, None)
            if due or self._finished:
                self._commit(due)
            if stop_s == time_s:
                return

    def _commit(self, due: list[Arrival]) -> None:
        # Finished tasks take no room, so their removal can wait for a commit that is needed anyway.
        finished, self._finished = self._finished, {}

        def command(state: State) -> None:
            for name in finished:
                del self._timed[name]
                apps.remove(state, name)
            for arrival in due:
                self._submit(state, arrival)

        self._world.write(command)

    def _submit(self, state: State, arrival: Arrival) -> None:
        name = arrival.name
        while not name or name in state.apps:
            name = f"{arrival.name or 'work'}-{next(self._numbers)}"
        if arrival.lifetime_s is not None:
            self._timed[name] = _Work(arrival.lifetime_s)
        apps.deploy(state, apps.Sealed(AppSpec(name, (_spec(name, arrival),))))

    def _note_finished(self, plan: Plan) -> None:
        for kind, _, _, after in plan.changes:
            if kind is Service and after and after.intent is Intent.RUNNING and after.app in self._timed:
                if after.progress.completed >= after.replicas > 0:
                    self._finished[after.app] = None
                else:
                    self._finished.pop(after.app, None)  # It may have been scaled up since.

    def _behaviour(self, task: LocalTask, spec: ServiceSpec) -> Behaviour:
        """A service's task carries on from where its slot had got to. A job's begins again."""
        behaviour, work = self._script(task, spec), self._timed.get(task.app)
        if work is None:
            return replace(behaviour, run_s=None) if spec.restart is _UNTIL_DONE else behaviour
        if spec.mode.is_job:
            return replace(behaviour, run_s=work.lifetime_s)
        start = self._world.now + behaviour.start_s
        return replace(
            behaviour, run_s=max(0, work.ends_at.setdefault(task.slot, start + work.lifetime_s) - start)
        )


def _spec(name: str, arrival: Arrival) -> ServiceSpec:
    return ServiceSpec(
        name,
        TaskSpec(image="trace", reservations=dict(arrival.resources)),
        Mode.REPLICATED if arrival.kind == "service" else Mode.REPLICATED_JOB,
        arrival.replicas,
        _UNTIL_DONE,
        placement=PlacementSpec(
            constraints=arrival.constraints,
            priority=arrival.priority,
            preemptible=arrival.kind != "gang",
            gang=name if arrival.kind == "gang" else "",
        ),
    )
