"""Which calls to providers are due, and what their answers change. Whoever drives it makes the calls."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from orlop.control.scaling import purchases, releases
from orlop.control.state import State
from orlop.model import machines
from orlop.model.errors import OrlopError
from orlop.model.records import Machine
from orlop.model.scaling import Scaling

_MOST_ORDERS = 8  # At once, in one pool.
_LIST_S = 600.0
_LIST_SOON_S = 20.0  # While a machine may yet turn up for an order that was given up.


class Errand(NamedTuple):
    kind: Literal["buy", "release", "list"]
    pool: str
    scaling: Scaling
    key: str = ""  # The purchase. Its order comes from `purchases.prepare`.
    machines: tuple[Machine, ...] = ()  # To release.

    @property
    def handles(self) -> list[str]:
        return [machine.handle for machine in self.machines]

    @property
    def missing(self) -> list[str]:
        """Those that never joined, of which the provider is told first."""
        return [machine.handle for machine in self.machines if not (machine.joined_at or machine.attempts)]


# What the provider returned: machines, or the names of those that are gone. Or else what it raised.
Outcome = Sequence[machines.Machine] | Sequence[str] | OrlopError


class Errands:
    def __init__(self) -> None:
        self.next_at = math.inf
        self._running: set[tuple[str, str, str]] = set()
        self._listed_at: dict[str, float] = {}

    def take(self, state: State) -> list[Errand]:
        """Those that are due and not yet under way. Each must be handed to `finished`."""
        self.next_at = math.inf
        due = []
        orders = Counter(pool for kind, pool, _ in self._running if kind == "buy")
        for pool in state.pools.values():
            if pool.scaling is None:
                continue
            own = list(state.purchases_in[pool.id])
            for purchase in own:
                is_open = purchase.state == "ordering" and ("buy", pool.id, purchase.id) not in self._running
                if is_open and orders[pool.id] < _MOST_ORDERS and self._is_due(state, purchase.retry_at):
                    orders[pool.id] += 1
                    due.append(Errand("buy", pool.id, pool.scaling, purchase.id))
            if ("release", pool.id, "") not in self._running:
                going = (machine for machine in state.machines_in[pool.id] if machine.state == "releasing")
                if batch := tuple(machine for machine in going if self._is_due(state, machine.retry_at)):
                    due.append(Errand("release", pool.id, pool.scaling, machines=batch))
            if ("list", pool.id, "") not in self._running:
                is_in_doubt = any(p.state == "abandoned" and p.since + _LIST_S > state.now for p in own)
                last = self._listed_at.get(pool.id, -math.inf)
                last = last if last <= state.now else -math.inf  # The clock has gone back.
                if self._is_due(state, last + (_LIST_SOON_S if is_in_doubt else _LIST_S)):
                    self._listed_at[pool.id] = state.now
                    due.append(Errand("list", pool.id, pool.scaling))
        self._running.update((errand.kind, errand.pool, errand.key) for errand in due)
        return due

    def finished(self, errand: Errand) -> None:
        """Once its outcome has been committed, or if it was never begun."""
        self._running.discard((errand.kind, errand.pool, errand.key))
        self.next_at = -math.inf

    def _is_due(self, state: State, time: float) -> bool:
        if time > state.now:
            self.next_at = min(self.next_at, time)
        return time <= state.now


def note_outcome(state: State, errand: Errand, outcome: Outcome) -> None:
    error = outcome if isinstance(outcome, OrlopError) else None
    answer = () if isinstance(outcome, OrlopError) else outcome
    found = [each for each in answer if isinstance(each, machines.Machine)]
    if errand.kind == "release":
        gone = [each for each in answer if isinstance(each, str)]
        releases.confirmed(state, [machine.id for machine in errand.machines], gone, str(error or ""))
    elif errand.kind == "buy":
        purchases.failed(state, errand.key, error) if error else purchases.answered(state, errand.key, found)
    elif error is None:
        purchases.listed(state, errand.pool, found)
