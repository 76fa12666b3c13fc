"""What `pack` keeps from one decision to the next, to save time. None of it changes a result."""

import numpy as np

from orlop.placement.ledger import Ledger
from orlop.placement.mix import Forecast, Mix
from orlop.placement.pack import LeastWaste, States, Tightest, state_of
from orlop.placement.potential import Potential, scarcity
from orlop.placement.rankings import Ranking
from orlop.placement.request import Request
from orlop.placement.rules import Standing
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, Floats, Ints, Mask

_SHOWN = 10  # Empty nodes of each kind that stay in the running.


class Contenders:
    """The open nodes, less most of the empty ones.

    Empty nodes of one kind rank alike, so only the first two can win or come second. Leaving out the rest
    makes a large cluster that is mostly empty cost little more than a small one. A few spares are kept, so
    that the choice lasts until that many empty nodes have been put to use.
    """

    def __init__(self, ledger: Ledger, is_open: Mask, sizes: Ints, scarce: Floats) -> None:
        self._ledger, self._open = ledger, is_open
        rows = np.flatnonzero(is_open)
        self._by_kind = rows = rows[np.lexsort([scarce[rows], sizes[rows]])]
        is_first = (np.diff(sizes[rows], prepend=-1) != 0) | (np.diff(scarce[rows], prepend=-1) != 0)
        self._kind_starts = np.maximum.accumulate(np.arange(len(rows)) * is_first)
        self._shown = is_open
        self._chosen_at = self._checked_at = -_SHOWN

    def mask(self) -> Mask:
        ledger = self._ledger
        if ledger.opened - self._chosen_at > _SHOWN - 2:
            empty = ledger.occupants[self._by_kind] == 0
            before = empty.cumsum() - empty
            self._shown = self._open.copy()
            self._shown[self._by_kind] = ~empty | (before - before[self._kind_starts] < _SHOWN)
            self._chosen_at = ledger.opened
        elif ledger.opened != self._checked_at:  # Another request may have used a node that was left out.
            self._shown |= self._open & (ledger.occupants > 0)
        self._checked_at = ledger.opened
        return self._shown


class Packer:
    def __init__(self, table: NodeTable, ledger: Ledger, mix: Mix) -> None:
        self._table, self._ledger, self._mix = table, ledger, mix
        self._potential: Potential | None = None
        self._states: States | None = None

    def ranking(self, request: Request) -> Ranking:
        largest = self._table.derived("largest", lambda: self._largest(self._table.present))
        fit = Tightest(self._ledger, request, largest)
        return LeastWaste(self._ledger, request, fit, *self._caught_up()) if GPU in largest else fit

    def contenders(self, standing: Standing) -> Mask:
        forecast = self._mix.forecast
        return self._table.derived(
            ("contenders", standing, forecast),
            lambda: Contenders(self._ledger, standing.open, self._sizes(), self._scarcity(forecast)),
        ).mask()

    def _sizes(self) -> Ints:
        return self._table.coding(
            "size", lambda node: (*sorted(node.limits.items()), node.device_limits)
        ).codes

    def _largest(self, among: Mask) -> dict[str, int]:
        most = {name: int(r.limit[among].max(initial=0)) for name, r in self._ledger.resources.items()}
        return {name: amount for name, amount in most.items() if amount}

    def _scarcity(self, forecast: Forecast) -> Floats:
        table = self._table
        return table.derived(("scarcity", forecast), lambda: scarcity(table, self._ledger, forecast))

    def _caught_up(self) -> tuple[Potential, States]:
        ledger, forecast = self._ledger, self._mix.forecast
        extents = self._table.derived("extents", lambda: self._largest(ledger.devices.count > 0))
        width = self._table.derived("width", lambda: int(ledger.devices.count.max()))
        potential, states = self._potential, self._states
        if not potential or potential.forecast is not forecast or potential.extents != extents:
            potential, states = Potential(forecast, extents), None
        if not states or states.shared.shape != (width, ledger.size):
            states = self._as_if_empty(potential, width)
            ledger.changed = set(np.flatnonzero(ledger.occupants * ledger.devices.count).tolist())
        self._potential, self._states = potential, states
        states.scarcity = self._scarcity(forecast)
        for row in ledger.changed:
            _write(states, row, state_of(ledger, potential, row, ledger.devices.free[row], {}, 0))
        ledger.changed.clear()
        return potential, states

    def _as_if_empty(self, potential: Potential, width: int) -> States:
        """Right for the empty nodes, and for those without GPUs, which have none to waste."""
        ledger, size = self._ledger, self._ledger.size
        states = States(
            np.zeros((width, size), np.int64),
            np.zeros(size, np.int64),
            np.zeros(size),
            [np.zeros(size) for _ in potential.steps],
            np.zeros(size),
            np.zeros(size),
        )
        rows = np.flatnonzero((ledger.occupants == 0) & (ledger.devices.count > 0))
        _, firsts, size_of = np.unique(self._sizes()[rows], return_index=True, return_inverse=True)
        for row in rows[firsts].tolist():
            _write(states, row, state_of(ledger, potential, row, ledger.devices.free[row], {}, 0))
        for array in (states.shared, states.whole, states.usable, states.stranded, *states.positions):
            array[..., rows] = array[..., rows[firsts][size_of]]
        return states


def _write(states: States, row: int, state: States) -> None:
    states.shared[:, row] = state.shared + [0] * (len(states.shared) - len(state.shared))
    states.whole[row], states.usable[row], states.stranded[row] = state.whole, state.usable, state.stranded
    for column, position in zip(states.positions, state.positions, strict=True):
        column[row] = position
