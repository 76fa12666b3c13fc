"""Two ways to order work that has a key. In both, the work runs in an asyncio task apart from its caller."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Shared(Generic[T]):
    """Callers that overlap share one run, which is cancelled only when all of them are. Nothing is kept."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, asyncio.Task[T]] = {}
        self._callers: Counter[asyncio.Task[T]] = Counter()

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        run = self._runs.get(key)
        if run is None or run.done():
            run = self._runs[key] = _spawn(work())
        self._callers[run] += 1
        try:
            return await asyncio.shield(run)
        finally:
            self._callers[run] -= 1
            if not self._callers[run]:
                del self._callers[run]
                run.cancel()
                if self._runs.get(key) is run:
                    del self._runs[key]


class InTurn:
    """Runs one piece of work at a time for each key, to its end even if the caller is cancelled.

    An engine carries on with a request that we hang up on. If a cancelled start hung up, the removal that
    follows could find nothing, and the container would appear afterwards.
    """

    def __init__(self) -> None:
        self._last: dict[str, asyncio.Task[Any]] = {}
        self._runs: set[asyncio.Task[Any]] = set()

    async def run(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        earlier = self._last.get(key)

        async def take_turn() -> T:
            try:
                if earlier:
                    await asyncio.wait([earlier])
                return await work()
            finally:
                if self._last.get(key) is run:
                    del self._last[key]

        run: asyncio.Task[T] = _spawn(take_turn())
        self._last[key] = run
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        return await asyncio.shield(run)

    def is_busy(self, key: str) -> bool:
        return key in self._last

    async def settled(self, key: str) -> None:
        """Waits for the work that has been asked for so far."""
        if run := self._last.get(key):
            await asyncio.wait([run])

    async def close(self) -> None:
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)
        self._last.clear()


def _spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    run = asyncio.create_task(work)
    # A failure that all callers have given up on is no news: the next call will meet it again.
    run.add_done_callback(lambda run: run.cancelled() or run.exception())
    return run
