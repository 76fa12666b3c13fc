"""Items and types as arrays, and the rules that a machine's load must keep."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from orlop.placement import devices
from orlop.placement.fleet.catalogue import Catalogue, clash, distinct
from orlop.placement.fleet.items import ANY_NUMBER, Item, most_per_machine
from orlop.placement.values import GPU, UNIT, Devices, Floats, Ints, Mask

_EXACT = 2**50  # Sums of a few such whole numbers are exact as floats.
TINY = 1e-9


class Machine(NamedTuple):
    type: int
    load: tuple[tuple[int, int], ...]  # Each is an item and its count, in the order of the items.

    @property
    def items(self) -> list[int]:
        return [item for item, count in self.load for _ in range(count)]


def as_load(items: Iterable[int]) -> tuple[tuple[int, int], ...]:
    return tuple(sorted(Counter(items).items()))


class Problem:
    """Arrays are indexed by item, by type and by resource, in that order."""

    def __init__(self, items: list[Item], catalogue: Catalogue) -> None:
        self.items = items
        self.all_blanks = catalogue.blanks
        kept = self._useful_types(catalogue)
        self.blanks = blanks = [catalogue.blanks[index] for index in kept]
        self.size, self.capacity = self._amounts()
        self.demand: Ints = np.array([sum(count for _, count in item.bundles) for item in items], np.int64)
        self.most: Ints = np.array(
            [ANY_NUMBER if item.is_plain else most_per_machine(item.members) for item in items], np.int64
        )
        self.gpu: Ints = np.array([item.amounts.get(GPU, 0) for item in items], np.int64)
        takers = np.array([[item.takers[index] for index in kept] for item in items], bool)
        self.allowed: Mask = takers.reshape(len(items), len(kept))
        self.allowed &= (self.size[:, None] <= self.capacity).all(2)
        limits = [blank.type.limit for blank in blanks]
        self.stock: Ints = np.array(
            [ANY_NUMBER if n is None else min(n, ANY_NUMBER) for n in limits], np.int64
        )
        # Of a dearest type of 1. A free machine costs a little, so that fewer are preferred.
        prices = np.array([blank.type.price for blank in blanks], float)
        self.price: Floats = np.maximum(prices / (prices.max(initial=0) or 1), 1e-6)
        self.clashes = self._clashes()
        # Unless a device can be partly used, GPUs are a resource like any other.
        self.has_shares = bool(self.gpu.any()) and (
            bool((self.gpu % UNIT).any()) or any(free != UNIT for blank in blanks for free in blank.devices)
        )
        self.is_plain = not self.has_shares and all(item.is_plain for item in items)
        self.worth = self._worth()

    def keeps_rules(self, machine: Machine) -> bool:
        """Limits, clashes and GPU shares. Sizes and types are for the caller to check."""
        if self.is_plain:
            return True
        items, counts = _columns(machine)
        if (counts > self.most[items]).any():
            return False
        if self.clashes is not None and self.clashes[np.ix_(items, items)].any():
            return False
        return not self.has_shares or self.lay_out(machine) is not None

    def lay_out(self, machine: Machine) -> dict[int, list[Devices]] | None:
        """For each item with GPUs, the devices of each replica. The largest choose first."""
        free, layout = self.blanks[machine.type].devices, defaultdict(list)
        for item, count in sorted(machine.load, key=lambda entry: -self.gpu.item(entry[0])):
            gpu = self.gpu.item(item)
            for _ in range(count if gpu else 0):
                if not devices.fits(free, gpu):
                    return None
                layout[item].append(devices.pick(free, gpu))
                free = devices.after(free, gpu, layout[item][-1])
        return layout

    def trimmed(self, machine: Machine) -> Machine:
        """Shares that fitted in one order may not in `lay_out`'s. Leaves out the smallest until they do."""
        while self.has_shares and self.lay_out(machine) is None:
            items = machine.items
            items.remove(min((item for item in items if self.gpu[item]), key=self.gpu.__getitem__))
            machine = Machine(machine.type, as_load(items))
        return machine

    def cheapest_for(self, machine: Machine, stock: Ints) -> Machine:
        """The same load on the cheapest type that holds it, of its own and those in stock."""
        items, counts = _columns(machine)
        fits = (counts @ self.size[items] <= self.capacity).all(1) & self.allowed[items].all(0)
        cheaper = np.flatnonzero(fits & (stock > 0) & (self.price < self.price[machine.type]))
        for kind in sorted(cheaper.tolist(), key=self.price.__getitem__):
            if self.keeps_rules(other := Machine(kind, machine.load)):
                return other
        return machine

    def placed(self, fleet: Sequence[Machine]) -> Ints:
        placed = [0] * len(self.items)
        for machine, copies in Counter(fleet).items():
            for item, count in machine.load:
                placed[item] += count * copies
        return np.array(placed, np.int64)

    def bought(self, fleet: Sequence[Machine]) -> Ints:
        return np.bincount(np.array([m.type for m in fleet], np.int64), minlength=len(self.blanks))

    def cost(self, fleet: Sequence[Machine]) -> float:
        return float(self.bought(fleet) @ self.price)

    def rank(self, fleet: Sequence[Machine]) -> tuple[float, float, int]:
        """Less is better: the work left out, then the price, then the number of machines."""
        left_out = float((self.demand - self.placed(fleet)) @ self.worth)
        return left_out, round(self.cost(fleet), 9), len(fleet)

    def volume_bound(self) -> float:
        """No complete fleet costs less than its scarcest resource does at the best rate."""
        with np.errstate(divide="ignore"):
            rates = (self.price[:, None] / self.capacity).min(0, initial=np.inf)
        needed = self.demand @ self.size
        return float((needed * np.where(np.isfinite(rates), rates, 0)).max(initial=0))

    def is_best(self, fleet: Sequence[Machine], bound: float) -> bool:
        if (self.placed(fleet) < self.demand).any():
            return not self.blanks
        if len(set(self.price.tolist())) == 1:
            bound = math.ceil(bound / self.price[0] - 1e-6) * self.price[0]
        dearest_item = np.where(self.allowed, self.price, np.inf).min(1).max()
        return bool(self.cost(fleet) <= max(bound, dearest_item) * (1 + TINY))

    def _useful_types(self, catalogue: Catalogue) -> list[int]:
        """Of types that differ in nothing that matters here, as in their zones, the cheapest will do."""
        kept: list[int] = []
        endless: set[Hashable] = set()
        for index, blank in sorted(enumerate(catalogue.blanks), key=lambda entry: entry[1].type.price):
            takes = tuple(item.takers[index] for item in self.items)
            key = (takes, tuple(sorted(blank.free.items())), tuple(blank.devices))
            if any(takes) and blank.type.limit != 0 and key not in endless:
                kept.append(index)
                if blank.type.limit is None:
                    endless.add(key)
        return kept

    def _amounts(self) -> tuple[Floats, Floats]:
        """In the coarsest units that are exact. Past that, sizes round up and capacities down."""
        names = sorted({name for item in self.items for name in item.amounts})
        size, capacity = np.zeros((len(self.items), len(names))), np.zeros((len(self.blanks), len(names)))
        for column, name in enumerate(names):
            asked = [item.amounts.get(name, 0) for item in self.items]
            offered = [blank.free.get(name, 0) for blank in self.blanks]
            unit = math.gcd(*asked)
            unit *= max(asked + offered) // unit // _EXACT + 1
            size[:, column] = [-(-amount // unit) for amount in asked]
            capacity[:, column] = [amount // unit for amount in offered]
        return size, capacity

    def _clashes(self) -> Mask | None:
        """Which items may not share a machine. Two shapes of one limited name are kept apart too, which
        is stricter than need be but spares a count by name."""
        concerned: dict[Hashable, dict[int, None]] = defaultdict(dict)
        for index, item in enumerate(self.items):
            for member in () if item.is_plain else item.members:
                for key in (member.name, *member.anti_affinity, *(port[1:] for port in member.ports)):
                    concerned[key][index] = None
        pairs = [
            (one, other)
            for indices in concerned.values()
            for one, other in combinations(indices, 2)
            if any(
                clash(a, b) or (a.name == b.name and (a.max_per_node or b.max_per_node))
                for a in distinct(self.items[one].members)
                for b in distinct(self.items[other].members)
            )
        ]
        if not pairs:
            return None
        clashes = np.zeros((len(self.items),) * 2, bool)
        clashes[tuple(zip(*pairs, strict=True))] = True
        return clashes | clashes.T

    def _worth(self) -> Floats:
        """Roughly what a replica costs: its part of the machine on which that is cheapest."""
        parts = self.size[:, None] / np.maximum(self.capacity, 1)
        part = (parts.max(2, initial=0) + parts.sum(2) / max(parts.shape[2], 1)) / 2
        part = np.maximum(part, np.maximum(1 / self.most, 1e-6)[:, None])
        worth: Floats = np.where(self.allowed, part * self.price, 1.0).min(1, initial=1.0)
        return worth


def _columns(machine: Machine) -> tuple[Ints, Ints]:
    table = np.array(machine.load, np.int64).reshape(-1, 2)
    return table[:, 0], table[:, 1]
