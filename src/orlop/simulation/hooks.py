"""Hook calls on a fake clock. Which to make and when is the real queue's decision."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count

from orlop.control.core import Plan
from orlop.control.hook_queue import Call, HookQueue
from orlop.control.hook_runs import note_outcome
from orlop.control.state import State

# How long a call takes, and what goes wrong with it.
HookScript = Callable[[Call], tuple[float, str]]


class FakeHooks:
    """One leader's part in it, as `orlop.server.hooks` plays it."""

    def __init__(self, state: State, now: float, script: HookScript) -> None:
        self.queue = HookQueue(state, now)
        self._script = script
        self._numbers = count()
        self._running: list[tuple[float, int, Call, str]] = []
        self._unstored: list[tuple[Call, str]] = []

    @property
    def next_due(self) -> float:
        return min(self.queue.next_due, self._running[0][0] if self._running else float("inf"))

    def outcomes(self, now: float) -> list[Callable[[State], None]]:
        """Commands for the next commit. They are given again until one has succeeded."""
        while self._running and self._running[0][0] <= now:
            self._unstored.append(heapq.heappop(self._running)[2:])
        return [partial(note_outcome, step=call.step, error=error) for call, error in self._unstored]

    def committed(self, state: State, plan: Plan, now: float) -> None:
        self.queue.notice(plan.changes)
        for call, error in self._unstored:
            self.queue.finished(call, error, now)
        self._unstored.clear()
        for call in self.queue.take(state, now):
            duration_s, error = self._script(call)
            heapq.heappush(self._running, (now + duration_s, next(self._numbers), call, error))
