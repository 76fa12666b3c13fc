"""The GPU capacity, in devices, that a node's state is expected to waste. It has four parts:

    holes       remainders of shared devices that no share will fill
    stranding   GPUs left over once the node's CPU, memory or other resource has run out
    broken sets whole devices too few for the requests that need several
    scarcity    capacity taken on nodes that constrained requests compete for

The methods that take `Any` work alike on one node's numbers and on arrays of many nodes'.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orlop.placement import rules, waste
from orlop.placement.ledger import Ledger
from orlop.placement.mix import Forecast
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, UNIT, Floats
from orlop.placement.waste import FINE

# The weight of each part against holes. Stranding weighs less because later choices can still avert it.
_STRANDING = 0.5
_BROKEN_SETS = 0.01
_SCARCITY = 0.02
_OPENING = 0.01  # For starting to share a whole device.
# Work that needs no GPU counts for little in the forecast, since it can mostly go where it does no harm.
_WITHOUT_GPUS = 0.05

_MAX_RESOURCES = 4
_MAX_TERMS = 32
_MAX_SHARES = 256
_NEVER = np.inf


class Potential:
    """The tables for one forecast. `extents` has the most of each resource that a node with GPUs offers."""

    def __init__(self, forecast: Forecast, extents: Mapping[str, int]) -> None:
        self.forecast, self.extents = forecast, extents
        asked = [dict(amounts) for amounts, _ in forecast.kinds]
        weights = np.array(list(forecast.kinds.values()), float)
        gpus = np.array([min(amounts.get(GPU, 0), extents[GPU]) for amounts in asked], np.int64)
        weights[gpus == 0] *= _WITHOUT_GPUS
        is_share = (gpus > 0) & (gpus < UNIT)
        self._holes = waste.holes(gpus[is_share], weights[is_share])
        self._usable: list[float] = (np.arange(UNIT + 1) / UNIT - self._holes).tolist()
        self._devices = extents[GPU] / UNIT
        self._broken = _broken_sets(gpus, weights, extents[GPU] // UNIT)
        self._opening = np.concatenate([[_NEVER], -np.diff(self._broken) + _OPENING])
        self._share_costs: dict[int, Floats] = {}
        self._stranding: dict[str, Floats] = {}
        # Until a GPU has been asked for, nothing says that any would be stranded.
        demand = Counter(name for each in asked if GPU in each for name in each if name in extents)
        del demand[GPU]
        for name, _ in sorted(demand.items(), key=lambda item: (-item[1], item[0]))[:_MAX_RESOURCES]:
            other = np.array([amounts.get(name, 0) / extents[name] for amounts in asked])
            table = waste.stranding(gpus / extents[GPU], other, weights)
            self._stranding[name] = (_STRANDING * self._devices * table).ravel()
        self.steps = {name: FINE / extents[name] for name in self._stranding}  # For each thousandth.

    def usable(self, free: Sequence[int]) -> float:
        """What is free on a node's devices, less the holes."""
        usable = self._usable
        total = sum([left / UNIT if left >= UNIT else usable[left] for left in free if left > 0])
        return min(total, self._devices)

    def stranded(self, usable: Any, positions: Sequence[Any]) -> Any:
        """`positions` is what is free of each resource in `steps`, counted in those steps, plus a half."""
        start = _floor(usable * (FINE / self._devices) + 0.5) * (FINE + 1)
        total: Any = 0.0
        for table, position in zip(self._stranding.values(), positions, strict=True):
            # Only a state with no usable GPU can fall off the table, and the first entry is one such.
            total = total + table.take(start + _floor(position), mode="clip")
        return total

    def of_whole_devices(self, whole: Any, count: int) -> Any:
        return self._broken[whole - count] - self._broken[whole]

    def of_opening(self, whole: Any, share: int) -> Any:
        """The cost of putting a share on one of `whole` devices."""
        return self._opening[whole] + self._holes[UNIT - share]

    def of_sharing(self, share: int) -> Floats:
        """The cost of putting a share on a device that is already shared, by what is free there."""
        if share not in self._share_costs:
            if len(self._share_costs) >= _MAX_SHARES:
                self._share_costs.clear()
            costs = np.full(UNIT, _NEVER)
            costs[share:] = self._holes[: UNIT - share] - self._holes[share:UNIT]
            self._share_costs[share] = costs
        return self._share_costs[share]


def _floor(value: Any) -> Any:
    return int(value) if isinstance(value, float) else value.astype(np.int64)


def _broken_sets(gpus: Any, weights: Floats, most: int) -> Floats:
    """By number of whole devices: those left over by each size of request, weighed by its part of demand."""
    whole = np.arange(most + 1)
    cost = np.zeros(most + 1)
    demand = np.bincount(gpus // UNIT, gpus * weights)
    for size in demand[2:].nonzero()[0] + 2:
        cost += _BROKEN_SETS * demand[size] / demand.sum() * (whole % size)
    return cost


def scarcity(table: NodeTable, ledger: Ledger, forecast: Forecast) -> Floats:
    """For each row, the cost of taking one device: more where much demand has few nodes to choose from."""
    demand: Counter[rules.Terms] = Counter()
    for (amounts, terms), count in forecast.kinds.items():
        if gpu := dict(amounts).get(GPU):
            demand[terms] += gpu * count
    devices, cost = ledger.devices.count, np.zeros(len(table))
    for terms, asked in demand.most_common(_MAX_TERMS):
        eligible = rules.standing_under(table, terms).eligible
        if 0 < (supply := devices[eligible].sum()) < devices.sum():
            cost += eligible * (_SCARCITY * (asked / demand.total()) / (supply / devices.sum()))
    return cost
