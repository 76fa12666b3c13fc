"""The `pack` strategy: the node where the least capacity goes to waste."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orlop.placement import devices
from orlop.placement.ledger import Ledger
from orlop.placement.potential import Potential
from orlop.placement.rankings import Entry, Keys, Ranking, percentages
from orlop.placement.request import Request
from orlop.placement.values import GPU, UNIT, Devices, Ints
from orlop.placement.waste import FINE

# Added to a node's leftover, which is at most 1, so that one key orders by these first.
_EMPTY = 2.0
_HAS_GPUS = 4.0
_IF_EMPTY = np.array([_EMPTY, 0.0])  # By number of occupants.


class Tightest(Ranking):
    """A node in use before an empty one, then the one that has least left. What is left is the mean over
    the resources asked for, each as a fraction of the most that any node has."""

    def __init__(self, ledger: Ledger, request: Request, largest: Mapping[str, int]) -> None:
        self._ledger = ledger
        self._asked = []
        self._replica = 0.0  # Keys are what is left before this is taken off, which orders them the same.
        for name, amount in request.amounts.items():
            scale = 1 / (largest[name] * len(request.amounts))
            self._asked.append((ledger.resources[name].free, amount, scale))
            self._replica += amount * scale
        self._taken: dict[int, int] = {}

    def keys(self, rows: Ints) -> Keys:
        left = _IF_EMPTY.take(self._ledger.occupants[rows], mode="clip")
        for free, _, scale in self._asked:
            left += np.multiply(free[rows], scale, dtype=float, casting="unsafe")
        return left, rows

    def next(self, entry: Entry) -> Entry:
        _, _, row, room, name = entry
        self._taken[row] = taken = self._taken.get(row, 0) + 1
        left = 0.0
        for free, amount, scale in self._asked:
            left += float(free.item(row) - taken * amount) * scale
        return left, row, row, room - 1, name

    def why(self, winner: Entry, rival: Entry) -> str:
        return self.compare(winner[0], rival[0], rival[4])

    def compare(self, ours: float, theirs: float, rival: str) -> str:
        left = max(ours % _EMPTY - self._replica, 0)
        if ours < _HAS_GPUS <= theirs:
            return f"no GPU to strand: {left:.1%} left, while {rival} has GPUs free"
        if ours % _HAS_GPUS < _EMPTY <= theirs % _HAS_GPUS:
            return f"already in use: {left:.1%} left, while {rival} is empty"
        if ours == theirs:
            return f"first in order: tied with {rival} on fit ({left:.1%} left)"
        less, more = percentages(left, max(theirs % _EMPTY - self._replica, 0))
        return f"tightest fit: {less} left against {more} on {rival}"


@dataclass
class States:
    """What the potential needs to know of nodes: arrays by row, or one node's numbers."""

    shared: Any  # What is free on each device that is part used, and 0 for the others. Devices come first.
    whole: Any
    usable: Any
    positions: Any  # See Potential.stranded.
    stranded: Any
    scarcity: Any


class LeastWaste(Ranking):
    """The least rise in expected GPU waste, to a thousandth of a device, and then the tightest fit."""

    def __init__(
        self, ledger: Ledger, request: Request, fit: Tightest, potential: Potential, states: States
    ) -> None:
        self._ledger, self._amounts, self._fit = ledger, request.amounts, fit
        self._potential, self._states = potential, states
        self._gpu = request.amounts.get(GPU, 0)
        self._devices: dict[int, list[int]] = {}
        self._taken: dict[int, int] = {}

    def keys(self, rows: Ints) -> Keys:
        states = self._states
        chosen = States(
            states.shared.take(rows, 1) if 0 < self._gpu < UNIT else None,
            states.whole[rows],
            states.usable[rows],
            [position[rows] for position in states.positions],
            states.stranded[rows],
            states.scarcity[rows],
        )
        return self._rise(chosen), self._fit.keys(rows)[0] + self._idle_gpus(chosen)

    def next(self, entry: Entry) -> Entry:
        left, _, row, room, name = self._fit.next(entry)
        self._taken[row] = taken = self._taken.get(row, 0) + 1
        free = self._devices.get(row, self._ledger.devices.free[row])
        used = {resource: taken * amount for resource, amount in self._amounts.items()}
        state = state_of(self._ledger, self._potential, row, free, used, self._states.scarcity.item(row))
        return float(self._rise(state)), left + self._idle_gpus(state), row, room, name

    def take_devices(self, row: int, free: Sequence[int], gpu: int) -> Devices:
        taken = devices.pick(free, gpu)
        if gpu < UNIT:
            costs, whole = self._potential.of_sharing(gpu), sum([left >= UNIT for left in free])
            opening = self._potential.of_opening(min(whole, self._states.whole.item(row)), gpu)
            options = [
                (costs[left] if left < UNIT else opening, left, index)
                for index, left in enumerate(free)
                if left >= gpu
            ]
            taken = (min(options)[2],)
        self._devices[row] = devices.after(free, gpu, taken)
        return taken

    def _rise(self, states: States) -> Any:
        potential, gpu = self._potential, self._gpu
        usable, rise = states.usable, 0.0
        if gpu >= UNIT:
            rise = potential.of_whole_devices(states.whole, gpu // UNIT)
            usable = usable - gpu / UNIT
        elif gpu:
            sharing = potential.of_sharing(gpu).take(states.shared).min(0)
            rise = np.minimum(sharing, potential.of_opening(states.whole, gpu))
            usable = usable - gpu / UNIT - rise
        positions = [
            position - self._amounts.get(name, 0) * step
            for position, (name, step) in zip(states.positions, potential.steps.items(), strict=True)
        ]
        rise = rise + potential.stranded(usable, positions) - states.stranded + states.scarcity * (gpu / UNIT)
        return np.rint(rise * UNIT)

    def _idle_gpus(self, states: States) -> Any:
        """Work that needs no GPU keeps off those that are free, even before any demand for them is known."""
        return 0.0 if self._gpu else (states.usable > 0) * _HAS_GPUS

    def why(self, winner: Entry, rival: Entry) -> str:
        ours, theirs = winner[0] / UNIT + 0.0, rival[0] / UNIT + 0.0  # Adding 0 turns -0 into 0.
        if ours != theirs:
            return f"least expected GPU waste: {ours:+.3f} against {theirs:+.3f} on {rival[4]}"
        return f"{self._fit.compare(winner[1], rival[1], rival[4])}; expected GPU waste tied at {ours:+.3f}"


def state_of(
    ledger: Ledger,
    potential: Potential,
    row: int,
    free: Sequence[int],
    used: Mapping[str, int],
    scarce: float,
) -> States:
    """One node's, with these devices free and `used` taken from its other resources."""
    usable = potential.usable(free)
    positions = [
        min(max(ledger.resources[name].free.item(row) - used.get(name, 0), 0) * step, FINE) + 0.5
        for name, step in potential.steps.items()
    ]
    return States(
        [left if 0 < left < UNIT else 0 for left in free],
        min(len([left for left in free if left >= UNIT]), potential.extents[GPU] // UNIT),
        usable,
        positions,
        potential.stranded(usable, positions),
        scarce,
    )
