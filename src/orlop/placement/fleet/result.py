"""The fleet, in the caller's names."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

from orlop.placement.fleet.items import Bundle, Item, Unfit
from orlop.placement.fleet.problem import Machine, Problem
from orlop.placement.values import GPU, UNIT, Devices


@dataclass(frozen=True)
class FleetNode:
    type: str
    requests: list[str]  # A name for each replica, not counting the overhead.
    devices: list[Devices]  # For each replica, its GPU indices.


@dataclass(frozen=True)
class Fleet:
    nodes: list[FleetNode]
    price: float
    unfit: list[Unfit]

    @property
    def unplaced(self) -> int:
        return sum(each.count for each in self.unfit)


def make_fleet(problem: Problem, machines: list[Machine], unfit: list[Unfit]) -> Fleet:
    supply = [chain.from_iterable(repeat(*entry) for entry in item.bundles) for item in problem.items]
    machines = sorted(machines, key=lambda machine: -machine.type)  # The dearest first.
    nodes = [_node(problem, machine, supply) for machine in machines]
    for item, placed in zip(problem.items, problem.placed(machines).tolist(), strict=True):
        if left := _left_out(item, placed):
            names = [b.type.name for b, takes in zip(problem.all_blanks, item.takers, strict=True) if takes]
            reason = f"the types that take it are at their limits: {', '.join(names)}"
            unfit += [Unfit(name, count, reason) for name, count in left.items()]
    return Fleet(nodes, math.fsum(problem.blanks[machine.type].type.price for machine in machines), unfit)


def _left_out(item: Item, placed: int) -> Counter[str]:
    """By arithmetic, since the types' limits may leave out far more replicas than could be gone through."""
    left = Counter[str]()
    for bundle, count in item.bundles:
        if count > placed:
            for member in bundle:
                left[member.name] += count - placed
        placed = max(0, placed - count)
    return left


def _node(problem: Problem, machine: Machine, supply: Sequence[Iterator[Bundle]]) -> FleetNode:
    layout = problem.lay_out(machine)
    assert layout is not None
    names: list[str] = []
    held: list[Devices] = []
    for item, count in sorted(machine.load, key=lambda entry: -problem.gpu.item(entry[0])):
        for taken in layout.get(item) or repeat((), count):
            bundle = next(supply[item])
            names += [member.name for member in bundle]
            held += _share_out(bundle, taken) if taken else [()] * len(bundle)
    return FleetNode(problem.blanks[machine.type].type.name, names, held)


def _share_out(bundle: Bundle, taken: Devices) -> Iterator[Devices]:
    """Divides a bundle's devices among its members, in the way that `total` counted them."""
    gpus, spare = [member.amounts.get(GPU, 0) for member in bundle], list(taken)
    together = (spare.pop(),) if 0 < sum(gpu for gpu in gpus if gpu < UNIT) <= UNIT else ()
    for gpu in gpus:
        if 0 < gpu < UNIT and together:
            yield together
        else:
            yield tuple(spare.pop(0) for _ in range(-(-gpu // UNIT)))
