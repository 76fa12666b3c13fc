"""The kinds of request that nodes with GPUs hold, which `pack` takes as a forecast of those to come."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orlop.placement import rules
from orlop.placement.ledger import Ledger
from orlop.placement.request import Request
from orlop.placement.values import GPU

Kind = tuple[tuple[tuple[str, int], ...], rules.Terms]  # What it asks for, and where it may run.

_FEWEST = 16  # Replicas that must arrive before a forecast is made or renewed.
_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Forecast:
    kinds: Mapping[Kind, int]
    total: int


class Mix:
    """A new forecast means new tables, so one is made only when as many replicas have arrived as the last
    was made from: at each doubling, and in a steady state at each turnover.

    Removing the latest arrivals, last first, also takes back what was learnt from them. A dry run therefore
    leaves the next decision as it would have been.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.forecast = Forecast({}, 0)
        self._arrived = 0  # Since the forecast.
        self._kinds: dict[Kind, int] = {}
        # Each arrival's kind and number, and the forecast and count that it found.
        self._latest: deque[tuple[Kind, int, Forecast, int]] = deque(maxlen=_REMEMBERED)

    def add(self, request: Request, rows: Sequence[int]) -> None:
        if not (replicas := self._relevant(request, rows)):
            return
        kind = _kind(request)
        self._kinds[kind] = self._kinds.get(kind, 0) + replicas
        self._latest.append((kind, replicas, self.forecast, self._arrived))
        self._arrived += replicas
        if self._arrived >= max(_FEWEST, self.forecast.total):
            self._arrived = 0
            if self._kinds != self.forecast.kinds:
                self.forecast = Forecast(dict(self._kinds), sum(self._kinds.values()))

    def remove(self, request: Request, rows: Sequence[int]) -> None:
        if not (replicas := self._relevant(request, rows)):
            return
        kind = _kind(request)
        if (left := self._kinds.get(kind, 0) - replicas) > 0:
            self._kinds[kind] = left
        else:
            self._kinds.pop(kind, None)
        while replicas > 0 and self._latest and self._latest[-1][0] == kind:
            _, added, forecast, arrived = self._latest.pop()
            if added > replicas:
                self._latest.append((kind, added - replicas, forecast, arrived))
            else:
                self.forecast, self._arrived = forecast, arrived
            replicas -= added

    def _relevant(self, request: Request, rows: Sequence[int]) -> int:
        if GPU in request.amounts:
            return len(rows)
        if GPU not in self._ledger.resources or not request.amounts:
            return 0
        devices = self._ledger.devices.free
        return len([row for row in rows if devices[row]])


def _kind(request: Request) -> Kind:
    return tuple(sorted(request.amounts.items())), rules.terms(request)
