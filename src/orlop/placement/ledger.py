"""What the replicas on each row hold: resources, devices and ports, and their own number."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orlop.placement.devices import DeviceLedger
from orlop.placement.node import Node
from orlop.placement.request import Request
from orlop.placement.values import GPU, Devices, Ints, grown

Counts = Mapping[int, int]  # By row, leaving out zeros, so that a name costs only the nodes it is on.

NOWHERE: Counts = {}
_SAFE = 2**62  # Two amounts under this add up within 64 bits.
FEW_ROWS = 8  # Up to here a loop beats the fixed cost of array operations.
_WIDESPREAD = 32  # Rows, past which a name's array is worth keeping rather than making for each decision.
_MAX_DENSE = 16


class Resource:
    """One resource on every row, in thousandths.

    Four petabytes in thousandths of a byte outgrow 64 bits. The arrays then switch to Python's integers,
    which are slower and stay exact.
    """

    def __init__(self, size: int) -> None:
        self.limit: NDArray[Any] = np.zeros(size, np.int64)
        self.free: NDArray[Any] = np.zeros(size, np.int64)

    def set_limit(self, row: int, limit: int) -> None:
        self._admit(limit)
        self.take(row, self.limit.item(row) - limit)
        self.limit[row] = limit

    def take(self, row: int, amount: int) -> None:
        left = self.free.item(row) - amount
        if not -_SAFE < left < _SAFE:
            self._admit(left)
        self.free[row] = left

    def take_many(self, rows: Ints, counts: Ints, amount: int) -> None:
        self._admit(abs(amount) * int(counts.max()) + int(abs(self.free[rows]).max()))
        self.free[rows] -= counts.astype(self.free.dtype) * amount

    def _admit(self, value: int) -> None:
        if abs(value) >= _SAFE and self.free.dtype != object:
            self.limit, self.free = self.limit.astype(object), self.free.astype(object)


class Ledger:
    def __init__(self) -> None:
        self.size = 0
        self.resources: dict[str, Resource] = {}
        self.devices = DeviceLedger()
        self.tasks: Ints = np.zeros(0, np.int64)  # Not counting those that are leaving.
        self.occupants: Ints = np.zeros(0, np.int64)  # Counting them.
        self.staying: dict[str, dict[int, int]] = {}
        self.leaving: dict[str, dict[int, int]] = {}
        self.shunned: dict[str, dict[int, int]] = {}  # Replicas whose anti-affinity names this name.
        self.ports: dict[tuple[int, str], dict[int, list[tuple[str, str]]]] = {}  # Each (host_ip, name).
        self._dense: dict[str, Ints] = {}  # `staying` again, for the last few widespread names asked about.
        self.changed: set[int] = set()  # Rows, for the packer to catch up on and clear.
        self.opened = 0  # No fewer than the times that an empty row has been given a replica.

    def grow(self, size: int) -> None:
        if size == self.size:
            return
        self.size = size
        self._dense.clear()
        self.tasks = grown(self.tasks, size)
        self.occupants = grown(self.occupants, size)
        self.devices.grow(size)
        for resource in self.resources.values():
            resource.limit, resource.free = grown(resource.limit, size), grown(resource.free, size)

    def resource(self, name: str) -> Resource:
        """For reading. A name that no node offers and no replica holds is zero everywhere."""
        return self.resources.get(name) or Resource(self.size)

    def own(self, name: str) -> Ints:
        """For reading: a name's staying replicas on every row."""
        if name in self._dense:
            return self._dense[name]
        counts = self.staying.get(name, NOWHERE)
        dense = gather(counts, None, self.size)
        if len(counts) > _WIDESPREAD:
            if len(self._dense) >= _MAX_DENSE:
                del self._dense[next(iter(self._dense))]
            self._dense[name] = dense
        return dense

    def replicas(self, name: str, row: int) -> int:
        return self.staying.get(name, NOWHERE).get(row, 0) + self.leaving.get(name, NOWHERE).get(row, 0)

    def set_limits(self, row: int, node: Node | None) -> None:
        limits = node.limits if node else {}
        self._open(limits)
        self.changed.add(row)
        for name, resource in self.resources.items():
            resource.set_limit(row, limits.get(name, 0))
        self.devices.set_limits(row, node.device_limits if node else ())

    def add(self, request: Request, rows: Sequence[int], devices: Sequence[Devices], leaving: bool) -> None:
        self._count(request, rows, leaving, 1)
        if gpu := request.amounts.get(GPU):
            for row, held in zip(rows, devices, strict=True):
                self.devices.add(row, request.name, gpu, held)
        for host_ip, port, protocol in request.ports:
            holders = self.ports.setdefault((port, protocol), {})
            for row in rows:
                holders.setdefault(row, []).append((host_ip, request.name))

    def remove(
        self, request: Request, rows: Sequence[int], devices: Sequence[Devices], leaving: bool
    ) -> None:
        self._count(request, rows, leaving, -1)
        if gpu := request.amounts.get(GPU):
            # Those that name their devices go first, or one that does not could take theirs.
            for row, held in sorted(zip(rows, devices, strict=True), key=lambda pair: not pair[1]):
                self.devices.remove(row, request.name, gpu, held)
        for host_ip, port, protocol in request.ports:
            holders = self.ports[port, protocol]
            for row in rows:
                holders[row].remove((host_ip, request.name))
                if not holders[row]:
                    del holders[row]
            if not holders:
                del self.ports[port, protocol]

    def lacking(
        self, request: Request, rows: Sequence[int], devices: Sequence[Devices], leaving: bool
    ) -> int | None:
        """A row that does not hold the replicas that `remove` would take from it, if there is one."""
        counts = Counter(rows)
        tallies = [(self.leaving if leaving else self.staying).get(request.name, NOWHERE)]
        tallies += [self.shunned.get(name, NOWHERE) for name in request.anti_affinity]
        for host_ip, port, protocol in request.ports:
            holders = self.ports.get((port, protocol), {})
            tallies.append({row: holders.get(row, []).count((host_ip, request.name)) for row in counts})
        if gpu := request.amounts.get(GPU):
            tallies.append({row: len(self.devices.held(row, request.name, gpu)) for row in counts})
            for (row, held), count in Counter(zip(rows, devices, strict=True)).items():
                if held and self.devices.held(row, request.name, gpu).count(held) < count:
                    return row
        return next((row for t in tallies for row, count in counts.items() if t.get(row, 0) < count), None)

    def _open(self, names: Mapping[str, int]) -> None:
        for name in names:
            if name not in self.resources:
                self.resources[name] = Resource(self.size)

    def _count(self, request: Request, rows: Sequence[int], leaving: bool, sign: int) -> None:
        counts = {rows[0]: 1} if len(rows) == 1 else Counter(rows)
        if not self.resources.keys() >= request.amounts.keys():
            self._open(request.amounts)
        self.changed.update(counts)
        _merge(self.leaving if leaving else self.staying, request.name, counts, sign)
        for name in request.anti_affinity:
            _merge(self.shunned, name, counts, sign)
        # The arrays that count these replicas.
        totals = [self.occupants] if leaving else [self.occupants, self.tasks]
        if request.name not in self.staying:
            self._dense.pop(request.name, None)
        elif not leaving and request.name in self._dense:
            totals.append(self._dense[request.name])
        if len(counts) <= FEW_ROWS:
            for row, count in counts.items():
                self.opened += not self.occupants.item(row)
                for total in totals:
                    total[row] = total.item(row) + sign * count
                for name, amount in request.amounts.items():
                    self.resources[name].take(row, sign * count * amount)
            return
        at, numbers = _as_arrays(counts)
        self.opened += len(counts)
        for total in totals:
            total[at] += sign * numbers
        for name, amount in request.amounts.items():
            self.resources[name].take_many(at, numbers, sign * amount)


def _merge(tallies: dict[str, dict[int, int]], name: str, counts: Counts, sign: int) -> None:
    tally = tallies.get(name)
    if tally is None:
        tallies[name] = dict(counts)
        return
    for row, count in counts.items():
        if total := tally.get(row, 0) + sign * count:
            tally[row] = total
        else:
            del tally[row]
    if not tally:
        del tallies[name]


def _as_arrays(counts: Counts) -> tuple[Ints, Ints]:
    size = len(counts)
    return np.fromiter(counts, np.int64, size), np.fromiter(counts.values(), np.int64, size)


def gather(counts: Counts, rows: Ints | None, size: int) -> Ints:
    """The count on each of `rows`, or on every row."""
    if rows is not None and len(rows) <= len(counts):
        return np.array([counts.get(row, 0) for row in rows.tolist()], np.int64)
    if not counts:
        return np.zeros(size if rows is None else len(rows), np.int64)
    dense = np.zeros(size, np.int64)
    at, numbers = _as_arrays(counts)
    dense[at] = numbers
    return dense if rows is None else dense[rows]
