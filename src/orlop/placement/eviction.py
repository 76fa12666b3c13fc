"""The cheapest work to stop so that one replica fits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from orlop.placement import devices, room, rules, values
from orlop.placement.cover import Cover, Item, Price
from orlop.placement.ledger import NOWHERE, Ledger
from orlop.placement.request import Request, addresses_clash
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, Devices, Ints

# The search is exact unless it uses these up, and then the best set so far stands. Steps, not seconds, so
# that the answer is the same on every run.
_MAX_STEPS = 12_000
_HAIR = 1e-6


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
    occupants = list(occupants)
    rows = np.array([table.rows.get(occupant.node, -1) for occupant in occupants], np.int64)
    at = np.flatnonzero(np.append(allowed, False)[rows])
    at = at[rows[at].argsort(kind="stable")]
    occupants, rows = [occupants[index] for index in at.tolist()], rows[at]
    target = set(rules.target_rows(table, request.target).tolist()) if request.target else set()
    best: tuple[Price, tuple[bool, bool, int], list[Occupant], list[int]] | None = None
    steps = _MAX_STEPS
    for bound, start, stop in _most_promising(ledger, request, occupants, rows):
        if best and (bound > best[0][0] or steps <= 0):
            break
        row, present = rows.item(start), occupants[start:stop]
        steps -= len(present)
        if cover := _cover(ledger, request, row, present):
            found = cover.solve(best[0] if best else None, min(steps, _MAX_STEPS // 4))
            steps -= cover.steps
            rank = (table.names[row] in request.avoid, row not in target, row)
            if found and (not best or (found[0], rank) < best[:2]):
                best = found[0], rank, present, found[1]
    return best and _eviction(table, ledger, request, best[1][2], best[2], best[3])


def _most_promising(
    ledger: Ledger, request: Request, occupants: list[Occupant], rows: Ints
) -> Iterable[tuple[float, int, int]]:
    """For each node, a cost that no eviction there can beat, and its stretch of `occupants`. Lowest first.

    The bound is the cost of the dearest single resource, if occupants could be evicted in part.
    """
    nodes, starts, node_of = np.unique(rows, return_index=True, return_inverse=True)
    costs, bounds = np.array([occupant.cost for occupant in occupants], float), np.zeros(len(nodes))
    for name, amount in request.amounts.items():
        if name == GPU:
            continue  # An overcommitted device makes the node's total understate what is free.
        need = np.maximum(1 - ledger.resource(name).free[nodes].astype(float) / amount, 0)
        gains = np.array([occupant.request.amounts.get(name, 0) for occupant in occupants], float) / amount
        gains = np.minimum(gains, need[node_of])
        rates = np.divide(costs, gains, out=np.zeros(len(gains)), where=gains > 0)
        order = np.lexsort([rates, node_of])
        gains, rates = gains[order], rates[order]
        earlier = gains.cumsum() - gains
        need = need * (1 - _HAIR) - _HAIR  # So that rounding cannot lift the bound above the true cost.
        taken = np.clip(need[node_of] - (earlier - earlier[starts][node_of]), 0, gains)
        bounds = np.maximum(bounds, np.bincount(node_of, taken * rates, len(nodes)))
        bounds[np.bincount(node_of, gains, len(nodes)) < need] = np.inf
    stops = np.append(starts[1:], len(rows))
    order = bounds.argsort(kind="stable")[: np.count_nonzero(bounds < np.inf)]
    return zip(bounds[order].tolist(), starts[order].tolist(), stops[order].tolist(), strict=True)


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
