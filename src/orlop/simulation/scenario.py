"""Nodes, work and faults, and one run of them under one strategy."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from orlop.agent.memory import LocalTask
from orlop.control import apps, nodes
from orlop.control.state import State
from orlop.model.records import DEFAULT_POOL
from orlop.model.scaling import Scaling
from orlop.model.snapshot import Snapshot, outline
from orlop.model.spec import AppSpec, ServiceSpec
from orlop.model.views import PoolChange
from orlop.simulation.agents import Behaviour, Script
from orlop.simulation.faults import Fault, Targets
from orlop.simulation.fleets import Fleet
from orlop.simulation.incidents import Incidents
from orlop.simulation.meter import STEPS, Meter, Timeline
from orlop.simulation.outcome import Outcome
from orlop.simulation.replay import Replay
from orlop.simulation.restore import restore_work
from orlop.simulation.traces import Arrival
from orlop.simulation.world import AUTHOR, World

CURRENT = "current"  # In place of a strategy: each pool keeps its own.

_AFTERMATH_S = 300.0


@dataclass(frozen=True)
class Scenario:
    fleet: Fleet
    snapshot: Snapshot | None = None
    app: AppSpec | None = None  # Deployed at time 0.
    arrivals: Sequence[Arrival] = ()
    faults: Sequence[Fault] = ()
    until_s: float | None = None
    start_s: float = 0  # What a task takes to start.
    job_s: float = 60  # How long a job runs, unless it is from a trace.
    seed: int = 0
    scaling: Scaling | None = None  # The default pool's. Whatever provider it names, the fake one serves.
    boot_s: float = 120

    @property
    def duration_s(self) -> float:
        """The same for every strategy, or their means could not be compared."""
        if self.until_s is not None:
            return self.until_s
        ends = [arrival.time_s + (arrival.lifetime_s or 0) for arrival in self.arrivals]
        ends += [fault.time_s + (fault.for_s or 0) for fault in self.faults]
        ends += [self.job_s for _, spec in self.specs() if spec.mode.is_job]
        return max(ends, default=0) + self.start_s + self.boot_s * bool(self.scaling) + _AFTERMATH_S

    @property
    def resources(self) -> dict[str, float]:
        totals = Counter[str]()
        for node in self.fleet.nodes.values():
            totals.update(node.facts.resources)
        on_offer = {
            name: 0.0 for kind in (self.scaling.types if self.scaling else ()) for name in kind.resources
        }
        return on_offer | {name: round(total, 3) for name, total in totals.items() if total}

    @property
    def targets(self) -> Targets:
        services = {f"{app}/{spec.name}" for app, spec in self.specs()}
        return Targets(self.fleet.nodes, services | {f"{a.name}/{a.name}" for a in self.arrivals if a.name})

    def specs(self) -> Iterator[tuple[str, ServiceSpec]]:
        """The services that are not from a trace, each with its app."""
        if self.snapshot:
            yield from ((service.app, service.spec) for service in self.snapshot.services)
        if self.app:
            yield from ((self.app.name, spec) for spec in self.app.services)


class Run(NamedTuple):
    outcome: Outcome
    timeline: Timeline


def run(scenario: Scenario, strategy: str, on_progress: Callable[[float], None] = lambda share: None) -> Run:
    duration_s = scenario.duration_s
    world = World(_script(scenario), seed=scenario.seed)
    meter = Meter(world, scenario.resources, duration_s)
    replay = Replay(world, scenario.arrivals)
    incidents = Incidents(world, (node.name for node in scenario.fleet.nodes.values() if node.lost))
    _set_up(world, scenario, strategy)
    timetable: list[tuple[float, Callable[[], None]]] = []
    for fault in scenario.faults:
        timetable.append((fault.time_s, partial(incidents.begin, fault)))
        if fault.for_s is not None:
            timetable.append((fault.time_s + fault.for_s, partial(incidents.end, fault)))
    timetable += [(duration_s * (n / STEPS), partial(on_progress, n / STEPS)) for n in range(1, STEPS + 1)]
    for time_s, act in sorted(timetable, key=lambda entry: entry[0]):
        if time_s <= duration_s:
            replay.run_to(time_s)
            world.advance(0)  # What has just been placed may start at once, and a fault should find it so.
            act()
    outcome, provider = meter.outcome(strategy, incidents.recoveries()), world.provider
    if scenario.scaling:
        outcome = replace(outcome, cost=round(provider.cost(world.now), 4), machines_bought=provider.bought)
    return Run(outcome, meter.timeline())


def _set_up(world: World, scenario: Scenario, strategy: str) -> None:
    def make_pools(state: State) -> None:
        pools = dict(scenario.fleet.pools)
        if scenario.scaling:
            pools[DEFAULT_POOL] = replace(pools.get(DEFAULT_POOL, PoolChange()), scaling=scenario.scaling)
        for name, pool in pools.items():
            settings = pool if strategy == CURRENT else replace(pool, strategy=strategy)
            nodes.set_pool(state, name, settings, create=name not in state.pools)

    world.provider.boot_s = scenario.boot_s
    world.write(make_pools)
    world.add_nodes(scenario.fleet.nodes.values())
    if scenario.snapshot:
        world.write(partial(restore_work, snapshot=scenario.snapshot))
        world.advance(0)
    if app := scenario.app:
        # Cut down as the snapshot's specs are, or every service that both have would seem to have changed.
        sealed = apps.Sealed(AppSpec(app.name, tuple(map(outline, app.services))))
        owner = world.state.apps[app.name].owner if app.name in world.state.apps else AUTHOR
        world.write(partial(apps.deploy, sealed=sealed), owner)


def _script(scenario: Scenario) -> Script:
    """Every task does what those that depend on it wait for, since no image is there to say otherwise."""
    awaited = {(app, d.service, d.condition) for app, spec in scenario.specs() for d in spec.depends_on}

    def behaviour(task: LocalTask, spec: ServiceSpec) -> Behaviour:
        ends = spec.mode.is_job or (task.app, spec.name, "completed") in awaited
        return Behaviour(
            start_s=scenario.start_s,
            run_s=scenario.job_s if ends else None,
            stop_s=0,
            image_has_check=(task.app, spec.name, "healthy") in awaited,
        )

    return behaviour
