"""What pools cost. All of this is public: add, never change."""

from msgspec import Struct


class CostPoint(Struct, frozen=True, array_like=True, gc=False):
    """From this time until the next point's, a pool had so many machines, at this price together."""

    time: float
    machines: int
    price: float
    spent: float  # Price times hours, before this time. It stays exact when old points are thinned out.


class TypeCost(Struct, frozen=True):
    name: str  # Empty where the provider chooses.
    machines: int
    price: float  # Of one. 0 where it is not known.


class PoolCost(Struct, frozen=True):
    name: str
    provider: str
    min_nodes: int
    max_nodes: int | None
    ordering: int
    machines: dict[str, int]  # By state: booting, joined, dead, draining or releasing.
    types: list[TypeCost]
    price: float
    history: list[CostPoint]
