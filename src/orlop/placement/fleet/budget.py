"""When the search must end. This is the only module of placement that may read a clock."""

import time

from orlop.model.errors import Invalid
from orlop.placement import values

_clock = time.monotonic
_STEPS_PER_EFFORT = 1_000_000  # Callers count their work in steps of about a microsecond.
_KEPT_BACK = 0.04  # Of a time limit, to finish the step in hand and write out the result.


class Budget:
    def __init__(self, time_limit_s: float | None, effort: float | None) -> None:
        if time_limit_s is not None and effort is not None:
            raise Invalid("time_limit_s and effort are both given", "Give one of them.")
        self.steps = 0.0
        self._allowed = _STEPS_PER_EFFORT * values.number("effort", 1 if effort is None else effort)
        self._limit_s = self._start = 0.0
        self._is_timed = time_limit_s is not None
        if self._is_timed:
            self._limit_s = values.number("time_limit_s", time_limit_s) * (1 - _KEPT_BACK)
            self._start = _clock()

    def spend(self, steps: float) -> None:
        self.steps += steps

    @property
    def used(self) -> float:
        """The fraction that is gone."""
        if self._is_timed:
            return (_clock() - self._start) / self._limit_s if self._limit_s else 1.0
        return self.steps / self._allowed if self._allowed else 1.0

    @property
    def spent(self) -> bool:
        return self.used >= 1

    @property
    def seconds_left(self) -> float:
        return max(1 - self.used, 0) * self._limit_s if self._is_timed else float("inf")
