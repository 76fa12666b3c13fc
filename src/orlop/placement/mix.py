"""The kinds of GPU request that the cluster holds, which `pack` takes as a forecast of those to come."""

from collections.abc import Mapping
from dataclasses import dataclass

from orlop.placement import rules
from orlop.placement.request import Request
from orlop.placement.values import GPU

Kind = tuple[tuple[tuple[str, int], ...], rules.Terms]  # What it asks for, and where it may run.

_FEWEST = 16  # Replicas that must arrive before a forecast is made or renewed.


@dataclass(frozen=True, eq=False)
class Forecast:
    kinds: Mapping[Kind, int]
    total: int


class Mix:
    """A new forecast means new tables, so one is made only when as many replicas have arrived as the last
    was made from: at each doubling, and in a steady state at each turnover."""

    def __init__(self) -> None:
        self.forecast = Forecast({}, 0)
        self.arrived = 0  # Since the forecast.
        self._kinds: dict[Kind, int] = {}

    def count(self, request: Request, replicas: int) -> None:
        """Replicas have been added or, if negative, removed."""
        if GPU not in request.amounts:
            return
        kind = tuple(sorted(request.amounts.items())), rules.terms(request)
        if (left := self._kinds.get(kind, 0) + replicas) > 0:
            self._kinds[kind] = left
        else:
            self._kinds.pop(kind, None)
        self.arrived += max(replicas, 0)
        if self.arrived >= max(_FEWEST, self.forecast.total):
            self.arrived = 0
            if self._kinds != self.forecast.kinds:
                self.forecast = Forecast(dict(self._kinds), sum(self._kinds.values()))
