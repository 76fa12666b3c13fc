"""Many shapes. Takes a machine away, or swaps it for a cheaper one, and then works off the overload.

Each step takes an overloaded machine and makes its best move or swap under a weighted sum of overloads.
When none helps, that machine's weights rise, which pushes its trouble on to where it may be solved.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from orlop.placement.fleet.budget import Budget
from orlop.placement.fleet.problem import Machine, Problem, as_load
from orlop.placement.values import Floats, Ints

_MOST_REPLICAS = 1200  # In play at once. The best-filled machines beyond that are left alone.
_MOST_MOVERS = 8  # Of one machine's replicas, tried in one step.
_RAISE = 3
_DECAY = 0.999  # Any quicker, and the search forgets where it has been and goes round in circles.
_STEPS_PER_REPLICA = 30  # Before one attempt is given up.
_FAILURES = 12  # In a row, before the search is.


def squeeze(
    problem: Problem, fleet: list[Machine], bound: float, random: Generator, budget: Budget
) -> list[Machine]:
    failures = 0
    while fleet and failures < _FAILURES and not budget.spent and not problem.is_best(fleet, bound):
        budget.spend(200 + 8 * len(fleet))
        playing, resting = _in_play(problem, fleet)
        if not playing:
            break
        stock = problem.stock - problem.bought(fleet)
        victim = random.integers(min(len(playing), 1 + failures))
        playing[0], playing[victim] = playing[victim], playing[0]
        types = _cheaper_types(problem, playing, stock, problem.cost(fleet) - bound, failures, random)
        better = types and _Overload(problem, playing, types).work_off(random, budget)
        failures = 0 if better else failures + 1
        if better:
            fleet = resting + _downsized(problem, better, problem.stock - problem.bought(resting + better))
    return fleet


def _in_play(problem: Problem, fleet: list[Machine]) -> tuple[list[Machine], list[Machine]]:
    """The worst bargains first."""
    worth, price = problem.worth.tolist(), problem.price.tolist()
    playing: list[Machine] = []
    resting: list[Machine] = []
    room = _MOST_REPLICAS
    for machine in sorted(fleet, key=lambda m: sum(worth[i] * n for i, n in m.load) / price[m.type]):
        replicas = sum(count for _, count in machine.load)
        (playing if replicas <= room else resting).append(machine)
        room -= replicas if replicas <= room else 0
    return playing, resting


def _cheaper_types(
    problem: Problem, playing: list[Machine], stock: Ints, slack: float, failures: int, random: Generator
) -> list[int]:
    """The machines' types with the first changed for a cheaper, or gone. Empty if that cannot suffice."""
    others = [machine.type for machine in playing[1:]]
    price = problem.price[playing[0].type]
    short = problem.placed(playing) @ problem.size - problem.capacity[others].sum(0)
    cheaper = (stock > 0) & (problem.price < price) & (problem.price >= price - slack - 1e-9)
    options = [
        [kind, *others] for kind in np.flatnonzero(cheaper & (problem.capacity >= short).all(1)).tolist()
    ]
    if others and (short <= 0).all() and price <= slack + 1e-9:
        options.append(others)
    return options[random.integers(len(options)) if failures else -1] if options else []


def _downsized(problem: Problem, machines: list[Machine], stock: Ints) -> list[Machine]:
    if len(stock) == 1:
        return machines
    result = []
    for machine in machines:
        result.append(problem.cheapest_for(machine, stock))
        stock[machine.type] += 1
        stock[result[-1].type] -= 1
    return result


class _Overload:
    """Arrays are by resource, and then by replica or by machine.

    After the replicas comes one empty place for each machine, so that a move is a swap with that place.
    """

    def __init__(self, problem: Problem, machines: list[Machine], types: list[int]) -> None:
        self._problem, self._types = problem, np.array(types)
        kept = machines[1:]
        self._homeless = machines[0].items
        self._members: list[list[int]] = [[] for _ in types]
        self._items = [item for machine in kept for item in machine.items] + self._homeless
        count = len(self._items)
        # Small whole numbers are exact in single precision too, which is quicker.
        kind: type[np.floating[Any]] = np.float32 if problem.capacity.max(initial=0) < 2**18 else np.float64
        self._size = np.zeros((problem.size.shape[1], count + len(types)), kind)
        self._size[:, :count] = problem.size[self._items].T
        self._excess = np.ascontiguousarray(-problem.capacity[types].T, kind)
        self._base = (1 / np.maximum(problem.capacity[types].mean(0), 1)).astype(kind)[:, None]
        self._weight = np.repeat(self._base, len(types), 1)
        self._where = np.concatenate([np.zeros(count, np.int64), np.arange(len(types))])
        self._barred = np.zeros((count + len(types), len(problem.price)), bool)
        self._barred[:count] = ~problem.allowed[self._items]
        self._has_bars = bool(self._barred[:, self._types].any())
        replica = 0
        for index, machine in enumerate(kept, len(types) - len(kept)):
            for _ in machine.items:
                self._members[index].append(replica)
                self._where[replica] = index
                replica += 1
        np.add.at(self._excess.T, self._where[:replica], self._size.T[:replica])

    def work_off(self, random: Generator, budget: Budget) -> list[Machine]:
        """The machines once none is overloaded, or nothing if that was not reached."""
        count = len(self._items)
        budget.spend(300 + 2 * count + 30 * len(self._homeless))
        homeless = sorted(range(count - len(self._homeless), count), key=self._worth, reverse=True)
        if not all(map(self._house, homeless)):
            return []
        steps = 0
        while len(overloaded := np.flatnonzero((self._excess > 0).any(0))):
            for machine in random.permutation(overloaded).tolist():
                steps += 1
                if steps > _STEPS_PER_REPLICA * count or budget.spent:
                    return []
                self._step(machine, random, budget)
            self._weight -= (self._weight - self._base) * (1 - _DECAY)
        return [self._machine(index, members) for index, members in enumerate(self._members) if members]

    def _worth(self, replica: int) -> float:
        return float(self._problem.worth[self._items[replica]])

    def _machine(self, index: int, members: list[int]) -> Machine:
        items = self._items
        return Machine(self._types.item(index), as_load(items[m] for m in members if m < len(items)))

    def _house(self, replica: int) -> bool:
        after = np.maximum(self._excess + self._size[:, [replica]], 0) - np.maximum(self._excess, 0)
        for index in np.argsort((after * self._base).sum(0), kind="stable").tolist():
            members = [*self._members[index], replica]
            if not self._barred[replica, self._types[index]] and self._is_legal(index, members):
                self._members[index], self._where[replica] = members, index
                self._excess[:, index] += self._size[:, replica]
                return True
        return False

    def _is_legal(self, index: int, members: list[int]) -> bool:
        return self._problem.is_plain or self._problem.keeps_rules(self._machine(index, members))

    def _step(self, machine: int, random: Generator, budget: Budget) -> None:
        over = self._excess[:, machine] > 0
        if not over.any():
            return
        movers = self._members[machine]
        if len(movers) > _MOST_MOVERS:
            movers = random.permutation(movers)[:_MOST_MOVERS].tolist()
        change = self._changes(machine, movers)
        budget.spend(50 + 0.003 * change.size * len(over))
        for _ in range(1 if self._problem.is_plain else 8):
            mover, other = divmod(int(change.argmin()), change.shape[1])
            if change[mover, other] > -1e-6:
                break
            if self._swap(movers[mover], other):
                return
            change[mover, other] = 0
            budget.spend(60)
        self._weight[over, machine] = np.minimum(
            self._weight[over, machine] * _RAISE, 1e6 * self._base[over, 0]
        )

    def _changes(self, machine: int, movers: list[int]) -> Floats:
        """How the weighted overload would change if each mover swapped with each replica or empty place."""
        excess, weight = self._excess.take(self._where, 1), self._weight.take(self._where, 1)
        own_excess, own_weight = self._excess[:, machine], self._weight[:, machine]
        leaving = self._size[:, movers, None]
        there = np.maximum((excess - self._size)[:, None] + leaving, 0)
        there -= np.maximum(excess, 0)[:, None]
        there *= weight[:, None]
        here = np.maximum(self._size[:, None] + (own_excess[:, None, None] - leaving), 0)
        here *= own_weight[:, None, None]
        there += here
        change: Floats = there.sum(0)
        change -= np.maximum(own_excess, 0) @ own_weight
        change[:, self._where == machine] = 0
        if self._has_bars:
            change[self._barred[movers][:, self._types[self._where]]] = 0
            change[:, self._barred[:, self._types[machine]]] = 0
        return change

    def _swap(self, mover: int, other: int) -> bool:
        source, target = self._where.item(mover), self._where.item(other)
        is_replica = other < len(self._items)
        stays = [m for m in self._members[source] if m != mover] + [other] * is_replica
        joins = [m for m in self._members[target] if m != other] + [mover]
        if not (self._is_legal(source, stays) and self._is_legal(target, joins)):
            return False
        self._members[source], self._members[target], self._where[mover] = stays, joins, target
        if is_replica:
            self._where[other] = source
        moved = self._size[:, mover] - self._size[:, other]
        self._excess[:, source] -= moved
        self._excess[:, target] += moved
        return True
