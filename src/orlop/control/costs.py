"""What each pool's machines cost, and have cost. A machine counts from its purchase until it is gone."""

from collections import Counter

from orlop.control.state import State
from orlop.model.costs import CostPoint, PoolCost, TypeCost
from orlop.model.records import Pool, Spending

KEPT_S = 31 * 86400
MOST_POINTS = 600
_UNTHINNED = 200  # The latest.


def pool_costs(state: State) -> list[PoolCost]:
    found = []
    for name, pool in sorted(state.pools.items()):
        if scaling := pool.scaling:
            types, spending = _types(state, pool), state.spendings.get(name)
            found.append(
                PoolCost(
                    name,
                    scaling.provider,
                    scaling.min_nodes,
                    scaling.max_nodes,
                    sum(purchase.state == "ordering" for purchase in state.purchases_in[name]),
                    dict(Counter(machine.state for machine in state.machines_in[name])),
                    types,
                    _price(types),
                    list(spending.points if spending else ()),
                )
            )
    return found


def note_changes(state: State) -> None:
    for spending in [spending for spending in state.spendings.values() if spending.id not in state.pools]:
        state.delete(spending)
    for pool in state.pools.values():
        if pool.scaling or pool.id in state.spendings:
            _note(state, pool)


def _note(state: State, pool: Pool) -> None:
    types, spending = _types(state, pool), state.spendings.get(pool.id)
    points = spending.points if spending else ()
    point = CostPoint(state.now, sum(kind.machines for kind in types), _price(types), 0)
    if points:
        last = points[-1]
        if (last.machines, last.price) == (point.machines, point.price):
            return
        now = max(state.now, last.time)
        point = CostPoint(
            now, point.machines, point.price, last.spent + last.price * (now - last.time) / 3600
        )
    state.put(Spending(pool.id, _thinned([*points, point], state.now)))


def _thinned(points: list[CostPoint], now: float) -> tuple[CostPoint, ...]:
    while len(points) > 1 and points[1].time < now - KEPT_S:
        del points[0]
    if len(points) > MOST_POINTS:
        old = range(1, len(points) - _UNTHINNED)
        del points[min(old, key=lambda index: points[index + 1].time - points[index - 1].time)]
    return tuple(points)


def _types(state: State, pool: Pool) -> list[TypeCost]:
    prices = {kind.name: kind.price for kind in pool.scaling.types} if pool.scaling else {}
    counts = Counter(machine.type for machine in state.machines_in[pool.id])
    return [TypeCost(name, counts[name], prices.get(name, 0)) for name in sorted({*prices, *counts})]


def _price(types: list[TypeCost]) -> float:
    return round(sum(kind.machines * kind.price for kind in types), 6)
