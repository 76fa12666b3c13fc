"""The cheapest work to stop so that one replica fits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from orlop.placement import devices, room, rules, values
from orlop.placement.cover import Cover, Item
from orlop.placement.ledger import NOWHERE, Ledger
from orlop.placement.request import Request, addresses_clash
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, Devices


@dataclass(frozen=True)
class Occupant:
    """A replica that was added to the cluster and may be stopped, at a cost."""

    id: str
    node: str
    request: Request
    devices: Devices = ()
    cost: float = 1.0  # 0 for one that is going anyway.
    leaving: bool = False

    def __post_init__(self) -> None:
        values.number("cost", self.cost)


@dataclass(frozen=True)
class Eviction:
    """Once `occupants` are gone, one replica fits on `node`, on these devices."""

    node: str
    devices: Devices
    occupants: tuple[str, ...]


def evict_for(
    table: NodeTable, ledger: Ledger, request: Request, occupants: Iterable[Occupant]
) -> Eviction | None:
    """For a request that fits nowhere as things stand."""
    allowed = rules.standing(table, request).open
    if (listed := rules.listed_rows(table, request)) is not None:
        allowed = allowed & np.isin(np.arange(len(table)), listed)
    by_node: dict[str, list[Occupant]] = {}
    for occupant in occupants:
        by_node.setdefault(occupant.node, []).append(occupant)
    target = set(rules.target_rows(table, request.target).tolist()) if request.target else set()
    candidates = []
    for row in table.rows_of(by_node).tolist():
        name = table.names[row]
        if allowed[row] and (cover := _cover(ledger, request, row, by_node[name])):
            candidates.append(((name in request.avoid, row not in target, row), cover))
    # A lower bound lets most nodes go unsearched once a good one is found.
    best: tuple[tuple[float, int], tuple[bool, bool, int], list[int]] | None = None
    for bound, rank, cover in sorted((cover.bound(), rank, cover) for rank, cover in candidates):
        if best and (bound, rank) > best[:2]:
            break
        if found := cover.solve(best[0] if best else None):
            price, chosen = found
            if not best or (price, rank) < best[:2]:
                best = price, rank, chosen
    if best is None:
        return None
    row = best[1][2]
    present = by_node[table.names[row]]
    return _eviction(table, ledger, request, row, present, best[2])


def _eviction(
    table: NodeTable, ledger: Ledger, request: Request, row: int, present: list[Occupant], chosen: list[int]
) -> Eviction:
    gpu, free = request.amounts.get(GPU, 0), ledger.devices.free[row]
    held = _devices_held(ledger, row, present) if gpu else {}
    for index in held.keys() & chosen:
        free = devices.after(free, present[index].request.amounts[GPU], held[index], -1)
    ids = tuple(present[index].id for index in sorted(chosen))
    return Eviction(table.names[row], devices.pick(free, gpu) if gpu else (), ids)


def _cover(ledger: Ledger, request: Request, row: int, present: Sequence[Occupant]) -> Cover | None:
    """What must be cleared from a node and what each occupant would clear, unless it is plainly hopeless."""
    needs: list[int] = []
    gains: list[list[int]] = []
    for need, gain in _needs(ledger, request, row, present):
        if sum(gain) < need:
            return None
        needs.append(need)
        gains.append(gain)
    spare = [ledger.replicas(name, row) - 1 for name in request.affinity]
    if spare and min(spare) < 0:
        return None
    gpu = request.amounts.get(GPU, 0)
    held = _devices_held(ledger, row, present) if gpu else {}
    items = [
        Item(
            occupant.cost,
            gain,
            occupant.request.amounts[GPU] if index in held else 0,
            held.get(index, ()),
            request.affinity.index(occupant.request.name)
            if occupant.request.name in request.affinity
            else -1,
        )
        for index, (occupant, gain) in enumerate(zip(present, _transposed(gains, len(present)), strict=True))
    ]
    return Cover(needs, items, spare, gpu, ledger.devices.free[row])


def _transposed(gains: list[list[int]], size: int) -> Iterable[tuple[int, ...]]:
    return zip(*gains, strict=True) if gains else [()] * size


def _needs(
    ledger: Ledger, request: Request, row: int, present: Sequence[Occupant]
) -> Iterable[tuple[int, list[int]]]:
    """Every rule in one form: an amount to clear, and how much of it each occupant accounts for."""
    others = [occupant.request for occupant in present]
    for name, amount in request.amounts.items():
        need = amount - ledger.resource(name).free.item(row)
        if name == GPU:  # Necessary, though not sufficient: the search also looks at each device.
            count, each = devices.split(amount)
            need = sum(max(each - free, 0) for free in sorted(ledger.devices.free[row], reverse=True)[:count])
        if need > 0:
            yield need, [other.amounts.get(name, 0) for other in others]
    for port in request.ports:
        if need := len(room.port_holders(ledger, port, row)):
            yield (
                need,
                [sum(p[1:] == port[1:] and addresses_clash(p[0], port[0]) for p in o.ports) for o in others],
            )
    if request.max_per_node and (need := ledger.replicas(request.name, row) - request.max_per_node + 1) > 0:
        yield need, [other.name == request.name for other in others]
    for name in request.anti_affinity:
        if need := ledger.replicas(name, row):
            yield need, [other.name == name for other in others]
    if need := ledger.shunned.get(request.name, NOWHERE).get(row, 0):
        yield need, [request.name in other.anti_affinity for other in others]


def _devices_held(ledger: Ledger, row: int, present: Sequence[Occupant]) -> dict[int, Devices]:
    """By position. An occupant that does not name its devices has those that `remove` would free for it."""
    held = {index: tuple(o.devices) for index, o in enumerate(present) if GPU in o.request.amounts}
    keys = {index: (present[index].request.name, present[index].request.amounts[GPU]) for index in held}
    claimed = Counter((keys[index], named) for index, named in held.items())
    for index in [index for index, named in held.items() if not named]:
        known = ledger.devices.held(row, *keys[index])
        held[index] = next((d for d in reversed(known) if claimed[keys[index], d] < known.count(d)), ())
        claimed[keys[index], held[index]] += 1
    return held
