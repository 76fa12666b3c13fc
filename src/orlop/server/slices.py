"""Long reads, done a little at a time so that heartbeats and commits go on between."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from orlop.control.state import State
from orlop.server.writer import Writer

T = TypeVar("T")

_SLICE_S = 0.005


async def in_slices(writer: Writer, items: list[T] | set[T], handle: Callable[[State, T], None]) -> None:
    """Takes each item out as it is handled. Each sees committed state, though not all the same."""

    def some(state: State) -> None:
        until = time.monotonic() + _SLICE_S
        while items:
            handle(state, items.pop())
            if time.monotonic() > until:
                return

    while items:
        await writer.read(some)
        await asyncio.sleep(0)
