"""Fills many machines side by side, each greedily and with its own noise, in one set of array operations."""

from functools import lru_cache

import numpy as np

from orlop.placement import devices
from orlop.placement.fleet.budget import Budget
from orlop.placement.fleet.problem import Machine, Problem
from orlop.placement.values import UNIT, Floats, Ints, Mask

_ONE_BY_ONE = 4  # With room for more copies than this, several are added in one step.


def fill(
    problem: Problem,
    types: Ints,
    items: Ints,
    left: Ints,
    appeal: Floats,
    budget: Budget,
    first: Ints | None = None,
) -> Ints:
    """The count of each of `items`, of which `left` remain, on one machine of each of `types`.

    Each step adds the item with the most `appeal`, which has a row for each machine, for the part of the
    remaining room that it takes. `first` has, for each machine, the position of an item to begin with.
    """
    rows, size = np.arange(len(types)), problem.size[items]
    free, by_resource = problem.capacity[types], np.ascontiguousarray(size.T)
    wanted = np.minimum(left, problem.most[items]) * problem.allowed[np.ix_(items, types)].T
    counts = np.zeros_like(wanted)
    gpus = _Devices(problem, types, items) if problem.has_shares else None
    while True:
        budget.spend(45 + counts.size * (0.006 + 0.002 * len(by_resource)))
        fits = wanted > 0
        for asked, room in zip(by_resource, free.T, strict=True):
            fits &= asked <= room[:, None]
        if gpus:
            fits &= gpus.fits()
        if not fits.any():
            return counts
        score = appeal * fits / ((1 / np.maximum(free, 1)) @ by_resource + 1e-9)
        chosen = score.argmax(1)
        if first is not None:
            chosen, first = np.where(fits[rows, first], first, chosen), None
        asked = size[chosen]
        copies = np.where(asked > 0, free // np.maximum(asked, 1), np.inf).min(1, initial=2.0**40)
        number = np.minimum(np.maximum(copies // _ONE_BY_ONE, 1).astype(np.int64), wanted[rows, chosen])
        number *= fits[rows, chosen]
        if gpus:
            gpus.take(chosen, number, budget)
        counts[rows, chosen] += number
        wanted[rows, chosen] -= number
        free = free - asked * number[:, None]
        if problem.clashes is not None:
            wanted[problem.clashes[np.ix_(items[chosen], items)] & (number > 0)[:, None]] = 0


def machine_of(problem: Problem, kind: int, items: Ints, counts: Ints) -> Machine:
    present = counts.nonzero()[0]
    load = sorted(zip(items[present].tolist(), counts[present].tolist(), strict=True))
    return problem.trimmed(Machine(int(kind), tuple(load)))


class _Devices:
    """What is free on each GPU of each machine."""

    def __init__(self, problem: Problem, types: Ints, items: Ints) -> None:
        self._gpu = problem.gpu[items]
        self._free = [tuple(sorted(problem.blanks[kind].devices)) for kind in types.tolist()]

    def fits(self) -> Mask:
        largest, whole = np.array([_summary(free) for free in self._free]).T[:, :, None]
        fits: Mask = self._gpu <= np.where(self._gpu < UNIT, largest, whole)
        return fits

    def take(self, chosen: Ints, number: Ints, budget: Budget) -> None:
        """Cuts `number` to one where GPUs are taken, since `fits` has vouched for no more."""
        budget.spend(20 + len(chosen))
        gpu = self._gpu[chosen]
        for row in np.flatnonzero(gpu * number).tolist():
            number[row] = 1
            self._free[row] = _after(self._free[row], gpu.item(row))


@lru_cache(maxsize=4096)
def _summary(free: tuple[int, ...]) -> tuple[int, int]:
    return max(free, default=0), UNIT * sum(left >= UNIT for left in free)


@lru_cache(maxsize=4096)
def _after(free: tuple[int, ...], gpu: int) -> tuple[int, ...]:
    return tuple(sorted(devices.after(free, gpu, devices.pick(free, gpu))))
