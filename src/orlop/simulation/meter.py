"""Measures a world over a span of time, in memory that does not grow with the work that passes through."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from orlop.control.core import Plan
from orlop.control.state import Change
from orlop.control.tasks import SlotKey, slot_key
from orlop.model.records import Task
from orlop.model.status import Desired
from orlop.simulation.outcome import Outcome, Recovery, Share, Spread, Unplaced, Waits
from orlop.simulation.restore import RESTORED
from orlop.simulation.tally import Tally, is_waiting
from orlop.simulation.world import World

STEPS = 240
_MOST_UNPLACED = 10

Gauge = tuple[str, str]  # What is measured, and of which resource.


class Timeline(NamedTuple):
    """The mean of each gauge in each of `STEPS` equal steps."""

    nodes_in_use: list[float]
    waiting: list[float]
    reserved: dict[str, list[float]]  # As a share of the nodes in use.


class Meter:
    """Make it before the world has nodes."""

    def __init__(self, world: World, resources: Iterable[str], duration_s: float) -> None:
        self._world = world
        self._resources = list(resources)
        self._origin, self._duration_s = world.now, duration_s
        self._measured_s = 0.0
        self._tally = Tally()
        self._sums = defaultdict[Gauge, list[float]](lambda: [0.0] * STEPS)  # Each gauge times seconds.
        self._peaks = defaultdict[Gauge, float](float)
        self._unplaced: dict[str, float] = {}  # When each was submitted. Successors are not among them.
        self._waits = Counter[float]()
        self._moves = self._preemptions = 0
        world.on_commit.append(self._follow)

    def outcome(self, strategy: str, faults: list[Recovery]) -> Outcome:
        self._pass_time()
        still = Counter(_rounded(self._world.now - since) for since in self._unplaced.values())
        zones = {node.all_labels.get("zone") for node in self._world.state.nodes.values()}
        node_s = sum(self._sums["nodes", ""])
        return Outcome(
            strategy,
            placed=self._waits.total(),
            left_waiting=self._tally.waiting,
            waits=Waits(*(_percentile(self._waits + still, rank) for rank in (50, 90, 99, 100))),
            reserved={name: self._share(name) for name in self._resources},
            nodes_in_use_mean=round(node_s / self._duration_s, 2),
            nodes_in_use_peak=int(self._peaks["nodes", ""]),
            node_hours=round(node_s / 3600, 2),
            spread=Spread(
                self._ratio("on fullest node", "replicated"),
                self._ratio("in fullest zone", "replicated") if len(zones) > 1 else None,
            ),
            preemptions=self._preemptions,
            moves=self._moves,
            faults=faults,
            unplaced=self._longest_queues(),
        )

    def timeline(self) -> Timeline:
        self._pass_time()
        sums, step_s = self._sums, self._duration_s / STEPS
        reserved = {
            name: [
                part / whole if whole else 0
                for part, whole in zip(sums["reserved in use", name], sums["in use", name], strict=True)
            ]
            for name in self._resources
        }
        nodes, waiting = ([total / step_s for total in sums[gauge, ""]] for gauge in ("nodes", "waiting"))
        return Timeline(nodes, waiting, reserved)

    def _follow(self, plan: Plan) -> None:
        self._pass_time()
        self._tally.follow(self._world.state, plan.changes)
        self._count_tasks([change for change in plan.changes if change.kind is Task])

    def _count_tasks(self, changes: list[Change]) -> None:
        given_up: set[tuple[str, SlotKey, int]] = set()
        for _, key, before, after in changes:
            if before and before.desired is Desired.RUN and not (after and after.desired is Desired.RUN):
                self._preemptions += bool(after and after.cause.startswith("preempted"))
                if self._unplaced.pop(key, None) is None:
                    given_up.add(_slot(before))
        for _, key, before, after in changes:
            if after is None or after.reason == RESTORED or (before and before.node):
                continue
            if before is None and not after.replaces and _slot(after) not in given_up:
                self._unplaced[key] = after.created_at
            if after.node and key in self._unplaced:
                self._waits[_rounded(after.placed_at - self._unplaced.pop(key))] += 1
            elif after.node:
                self._moves += 1

    def _gauges(self) -> dict[Gauge, float]:
        tally = self._tally
        gauges: dict[Gauge, float] = {
            ("nodes", ""): tally.nodes_in_use,
            ("waiting", ""): tally.waiting,
            ("replicated", ""): tally.replicated,
            ("on fullest node", ""): tally.on_fullest_node,
            ("in fullest zone", ""): tally.in_fullest_zone,
        }
        for name in self._resources:
            gauges["reserved", name], gauges["capacity", name] = tally.reserved[name], tally.capacity[name]
            gauges["reserved in use", name] = tally.reserved_in_use[name]
            gauges["in use", name] = tally.capacity_in_use[name]
            gauges["share", name] = tally.reserved[name] / max(1, tally.capacity[name])
        return gauges

    def _pass_time(self) -> None:
        start_s, end_s = self._measured_s, min(self._world.now - self._origin, self._duration_s)
        if end_s <= start_s:
            return
        self._measured_s = end_s
        step_s = self._duration_s / STEPS
        steps = range(int(start_s / step_s), min(STEPS, int(end_s / step_s) + 1))
        parts = [(step, min(end_s, (step + 1) * step_s) - max(start_s, step * step_s)) for step in steps]
        for gauge, value in self._gauges().items():
            self._peaks[gauge] = max(self._peaks[gauge], value)
            for step, seconds in parts:
                self._sums[gauge][step] += value * seconds

    def _ratio(self, part: str, whole: str, resource: str = "") -> float | None:
        total = sum(self._sums[whole, resource])
        return round(sum(self._sums[part, resource]) / total, 4) if total else None

    def _share(self, name: str) -> Share:
        return Share(
            self._ratio("reserved", "capacity", name) or 0,
            round(self._peaks["share", name], 4),
            self._ratio("reserved in use", "in use", name) or 0,
        )

    def _longest_queues(self) -> list[Unplaced]:
        state = self._world.state
        counts = Counter(task.service for task in state.tasks.values() if is_waiting(task))
        return [
            Unplaced(key, count, state.services[key].waiting or state.services[key].progress.blocked)
            for key, count in counts.most_common(_MOST_UNPLACED)
        ]


def _slot(task: Task) -> tuple[str, SlotKey, int]:
    return task.service, slot_key(task), task.run


def _rounded(seconds: float) -> float:
    """Three digits keep the number of distinct waits small."""
    return float(f"{round(seconds, 1):.3g}")


def _percentile(waits: Counter[float], rank: int) -> float:
    left = math.ceil(waits.total() * rank / 100)
    for seconds in sorted(waits):
        left -= waits[seconds]
        if left <= 0:
            return seconds
    return 0.0
