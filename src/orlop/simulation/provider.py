"""A provider whose machines are made up, and which fails when told to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from orlop.model.errors import Unavailable
from orlop.model.machines import Machine, Order, Refused, SoldOut

# What goes wrong with one call. Empty is nothing.
Fault = Literal[
    "",
    "error",  # It fails, and has done nothing.
    "lost-answer",  # It fails, and has done all that was asked.
    "sold-out",  # These three are for purchases. Any other call takes them for nothing.
    "refused",
    "never-joins",
]
FaultScript = Callable[[str, Order | None], Fault]  # From "buy", "release" or "list", and the order.


@dataclass
class FakeMachine:
    name: str
    pool: str
    order: Order
    resources: dict[str, float]
    bought_at: float
    joins_at: float

    def cost(self, now: float) -> float:
        """With prices taken as for an hour."""
        return (self.order.type.price if self.order.type else 1) * (now - self.bought_at) / 3600


@dataclass
class FakeProvider:
    """It serves every pool, and outlives the server."""

    boot_s: float = 120
    script: FaultScript = lambda call, order: ""
    untyped: dict[str, float] = field(default_factory=lambda: {"cpu": 4})  # What an order for slots gets.
    machines: dict[str, FakeMachine] = field(default_factory=dict)
    bought: int = 0
    _spent: float = 0

    def cost(self, now: float) -> float:
        return self._spent + sum(machine.cost(now) for machine in self.machines.values())

    def buy(self, pool: str, order: Order, now: float) -> list[Machine]:
        fault = self._fault("buy", order)
        if not any(machine.order.key == order.key for machine in self.machines.values()):
            if fault in ("sold-out", "refused"):
                raise (SoldOut if fault == "sold-out" else Refused)("as scripted")
            resources = order.type.resources if order.type else self.untyped
            count = 1 if order.type else int(-(-order.slots // resources["cpu"]))
            joins_at = float("inf") if fault == "never-joins" else now + self.boot_s
            for name in [order.name] if order.type else [f"{order.name}-{n}" for n in range(count)]:
                self.machines[name] = FakeMachine(name, pool, order, resources, now, joins_at)
                self.bought += 1
        _answer(fault)
        return [machine for machine in self._listed(pool) if machine.key == order.key]

    def release(self, pool: str, names: Sequence[str], now: float) -> list[str]:
        fault = self._fault("release")
        for name in names:
            if name in self.machines and self.machines[name].pool == pool:
                self._spent += self.machines.pop(name).cost(now)
        _answer(fault)
        return list(names)

    def listing(self, pool: str) -> Sequence[Machine]:
        _answer(self._fault("list"))
        return self._listed(pool)

    def _listed(self, pool: str) -> Sequence[Machine]:
        return [
            Machine(each.name, each.order.key, None if each.order.type else each.resources["cpu"])
            for each in self.machines.values()
            if each.pool == pool
        ]

    def _fault(self, call: str, order: Order | None = None) -> Fault:
        fault = self.script(call, order)
        if fault == "error":
            raise Unavailable("the provider failed, as scripted")
        return fault


def _answer(fault: Fault) -> None:
    if fault == "lost-answer":
        raise Unavailable("the provider's answer was lost, as scripted")
