"""What the cluster holds at this moment, kept up from its commits at a cost that follows their size."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from orlop.control.state import Change, State
from orlop.control.tasks import may_be_running
from orlop.model.records import Node, NodeState, Task
from orlop.model.status import Desired

Amounts = tuple[tuple[str, int], ...]  # In thousandths, so that sums never drift.


class _Claim(NamedTuple):
    node: str
    amounts: Amounts
    is_global: bool


@dataclass(slots=True)
class _Load:
    capacity: Amounts = ()
    zone: str = ""
    counts: bool = False  # It exists, and is not lost.
    tasks: int = 0  # Global ones aside: they are on every node, and are no reason to keep any.
    reserved: Counter[str] = field(default_factory=Counter)


class Tally:
    def __init__(self) -> None:
        self.capacity = Counter[str]()
        self.capacity_in_use = Counter[str]()
        self.reserved = Counter[str]()
        self.reserved_in_use = Counter[str]()
        self.nodes_in_use = 0
        self.waiting = 0
        # Summed over the services that have several tasks.
        self.replicated = self.on_fullest_node = self.in_fullest_zone = 0
        self._loads: dict[str, _Load] = {}
        self._claims: dict[str, _Claim] = {}
        self._homes: dict[str, Counter[str]] = {}  # By service, its tasks on each node.
        self._spreads: dict[str, tuple[int, int, int]] = {}

    def follow(self, state: State, changes: list[Change]) -> None:
        moved: dict[str, None] = {}
        for kind, key, before, after in changes:
            if kind is Node:
                self._node_changed(key, after)
            elif kind is Task:
                self.waiting += is_waiting(after) - is_waiting(before)
                self._task_changed(state, key, after)
                old, new = _home(before), _home(after)
                if old != new:
                    moved[service := (after or before).service] = None
                    homes = self._homes.setdefault(service, Counter())
                    homes[old] -= 1
                    homes[new] += 1
        for service in moved:
            self._update_spread(service)

    def _node_changed(self, name: str, node: Node | None) -> None:
        load = self._loads.setdefault(name, _Load())
        self._count(load, -1)
        load.counts = node is not None and node.state is not NodeState.LOST
        if node:
            load.capacity, load.zone = _thousandths(node.facts.resources), node.all_labels.get("zone", "")
        self._count(load, 1)

    def _task_changed(self, state: State, key: str, task: Task | None) -> None:
        if task is None or not may_be_running(task):
            if claim := self._claims.pop(key, None):
                self._take(claim, -1)
        elif key not in self._claims:
            amounts = _thousandths(task.reserved or state.spec(task).task.reservations)
            self._claims[key] = claim = _Claim(task.node, amounts, bool(task.bound_to))
            self._take(claim, 1)

    def _take(self, claim: _Claim, sign: int) -> None:
        load = self._loads.setdefault(claim.node, _Load())
        self._count(load, -1)
        load.tasks += sign * (not claim.is_global)
        for name, amount in claim.amounts:
            load.reserved[name] += sign * amount
        self._count(load, 1)

    def _count(self, load: _Load, sign: int) -> None:
        if not load.counts:
            return
        in_use = sign * (load.tasks > 0)
        self.nodes_in_use += in_use
        for name, amount in load.capacity:
            self.capacity[name] += sign * amount
            self.capacity_in_use[name] += in_use * amount
            self.reserved[name] += sign * load.reserved[name]
            self.reserved_in_use[name] += in_use * load.reserved[name]

    def _update_spread(self, service: str) -> None:
        homes = Counter({node: count for node, count in self._homes.pop(service).items() if node and count})
        zones = Counter[str]()
        for node, count in homes.items():
            zones[self._loads[node].zone] += count
        old = self._spreads.pop(service, (0, 0, 0))
        new = (homes.total(), max(homes.values()), max(zones.values())) if homes.total() > 1 else (0, 0, 0)
        if homes:
            self._homes[service], self._spreads[service] = homes, new
        self.replicated += new[0] - old[0]
        self.on_fullest_node += new[1] - old[1]
        self.in_fullest_zone += new[2] - old[2]


def is_waiting(task: Task | None) -> bool:
    return task is not None and not task.node and task.desired is Desired.RUN


def _home(task: Task | None) -> str:
    return task.node if task and task.desired is Desired.RUN and not (task.finished or task.bound_to) else ""


def _thousandths(amounts: dict[str, float]) -> Amounts:
    return tuple((name, round(amount * 1000)) for name, amount in amounts.items())
