"""The `pack` strategy: the node where the least capacity goes to waste."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orlop.placement import devices
from orlop.placement.ledger import Ledger
from orlop.placement.mix import Forecast, Mix
from orlop.placement.potential import Potential, scarcity
from orlop.placement.rankings import Entry, Keys, Ranking, percentages
from orlop.placement.request import Request
from orlop.placement.rules import Standing
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, UNIT, Devices, Floats, Ints, Mask
from orlop.placement.waste import FINE

# Added to a node's leftover, which is at most 1, so that one key orders by these first.
_EMPTY = 2.0
_HAS_GPUS = 4.0

_SHOWN = 18  # Empty nodes of each kind that stay in the running.


class Tightest(Ranking):
    """A node in use before an empty one, then the one that has least left. What is left is the mean over
    the resources asked for, each as a fraction of the most that any node has."""

    def __init__(self, ledger: Ledger, request: Request, largest: Mapping[str, int]) -> None:
        self._ledger = ledger
        amounts = request.amounts
        self._asked = [
            (ledger.resources[name].free, amount, 1 / (largest[name] * len(amounts)))
            for name, amount in amounts.items()
        ]
        self._taken: Counter[int] | None = None

    def keys(self, rows: Ints) -> Keys:
        left = (self._ledger.occupants[rows] == 0) * _EMPTY
        for free, amount, scale in self._asked:
            left += (free[rows] - amount).astype(float) * scale
        return left, rows

    def next(self, entry: Entry) -> Entry:
        _, _, row, room, name = entry
        if self._taken is None:
            self._taken = Counter()
        self._taken[row] += 1
        left, replicas = 0.0, self._taken[row] + 1
        for free, amount, scale in self._asked:
            left += float(free.item(row) - replicas * amount) * scale
        return left, row, row, room - 1, name

    @staticmethod
    def why(winner: Entry, rival: Entry) -> str:
        return _tighter(winner[0], rival[0], rival[4])


def _tighter(ours: float, theirs: float, rival: str) -> str:
    if ours < _HAS_GPUS <= theirs:
        return f"no GPU to strand: {ours % _EMPTY:.1%} left, while {rival} has GPUs free"
    if ours % _HAS_GPUS < _EMPTY <= theirs % _HAS_GPUS:
        return f"already in use: {ours % _EMPTY:.1%} left, while {rival} is empty"
    if ours == theirs:
        return f"first in order: tied with {rival} on fit ({ours % _EMPTY:.1%} left)"
    left, other = percentages(ours % _EMPTY, theirs % _EMPTY)
    return f"tightest fit: {left} left against {other} on {rival}"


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
        state = _state(self._ledger, self._potential, row, free, used, self._states.scarcity.item(row))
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

    @staticmethod
    def why(winner: Entry, rival: Entry) -> str:
        ours, theirs = winner[0] / UNIT + 0.0, rival[0] / UNIT + 0.0  # Adding 0 turns -0 into 0.
        if ours != theirs:
            return f"least expected GPU waste: {ours:+.3f} against {theirs:+.3f} on {rival[4]}"
        return f"{_tighter(winner[1], rival[1], rival[4])}, expected GPU waste tied at {ours:+.3f}"


def _state(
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


class Packer:
    """Keeps what `pack` has worked out from one decision to the next. None of it changes a result."""

    def __init__(self, table: NodeTable, ledger: Ledger, mix: Mix) -> None:
        self._table, self._ledger, self._mix = table, ledger, mix
        self._potential: Potential | None = None
        self._states: States | None = None

    def ranking(self, request: Request) -> Ranking:
        largest = self._table.derived("largest", lambda: self._largest(self._table.present))
        fit = Tightest(self._ledger, request, largest)
        if GPU not in largest:
            return fit
        return LeastWaste(self._ledger, request, fit, *self._caught_up())

    def contenders(self, standing: Standing) -> Mask:
        """The open nodes, less most of the empty ones. Those of one kind rank alike, so only the first two
        can win or come second, and a large cluster that is mostly empty costs no more than a small one."""
        ledger, forecast = self._ledger, self._mix.forecast
        cell: list[Any] = self._table.derived(("contenders", standing), list)
        if not cell or cell[0] is not forecast:
            cell[:] = forecast, self._by_kind(standing, forecast), None, -_SHOWN
        _, (rows, starts), shown, opened = cell
        if ledger.opened - opened > _SHOWN - 2:
            empty = ledger.occupants[rows] == 0
            before = empty.cumsum() - empty
            shown = standing.open.copy()
            shown[rows[empty & (before - before[starts] >= _SHOWN)]] = False
            cell[2:] = shown, ledger.opened
        return shown | (standing.open & (ledger.occupants > 0))

    def _by_kind(self, standing: Standing, forecast: Forecast) -> tuple[Ints, Ints]:
        """The open rows, sorted by kind, and for each the position where its kind starts."""
        rows = np.flatnonzero(standing.open)
        size = self._table.coding(
            "size", lambda node: (tuple(sorted(node.limits.items())), node.device_limits)
        )
        scarce = self._scarcity(forecast)[rows]
        order = np.lexsort([scarce, size.codes[rows]])
        rows, scarce = rows[order], scarce[order]
        is_first = (np.diff(size.codes[rows], prepend=-1) != 0) | (np.diff(scarce, prepend=-1) != 0)
        return rows, np.maximum.accumulate(np.arange(len(rows)) * is_first)

    def _largest(self, among: Mask) -> dict[str, int]:
        most = {name: int(r.limit[among].max(initial=0)) for name, r in self._ledger.resources.items()}
        return {name: amount for name, amount in most.items() if amount}

    def _scarcity(self, forecast: Forecast) -> Floats:
        return self._table.derived(
            ("scarcity", forecast), lambda: scarcity(self._table, self._ledger, forecast)
        )

    def _caught_up(self) -> tuple[Potential, States]:
        ledger, forecast = self._ledger, self._mix.forecast
        extents = self._table.derived("extents", lambda: self._largest(ledger.devices.count > 0))
        width = self._table.derived("width", lambda: int(ledger.devices.count.max()))
        potential, states = self._potential, self._states
        if not potential or potential.forecast is not forecast or potential.extents != extents:
            potential, states = Potential(forecast, extents), None
        if not states or states.shared.shape != (width, ledger.size):
            states = _blank(potential, width, ledger.size)
            ledger.changed.update(np.flatnonzero(ledger.devices.count).tolist())
        self._potential, self._states = potential, states
        states.scarcity = self._scarcity(forecast)
        for row in ledger.changed:
            state = _state(ledger, potential, row, ledger.devices.free[row], {}, 0)
            states.shared[:, row] = state.shared + [0] * (width - len(state.shared))
            states.whole[row], states.usable[row] = state.whole, state.usable
            states.stranded[row] = state.stranded
            for column, position in zip(states.positions, state.positions, strict=True):
                column[row] = position
        ledger.changed.clear()
        return potential, states


def _blank(potential: Potential, width: int, size: int) -> States:
    """As for nodes without GPUs, which have none to waste."""
    return States(
        np.zeros((width, size), np.int64),
        np.zeros(size, np.int64),
        np.zeros(size),
        [np.zeros(size) for _ in potential.steps],
        np.zeros(size),
        np.zeros(size),
    )
