"""Long reads, done a little at a time so that heartbeats and commits go on between."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import msgspec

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


def is_long(answer: object) -> bool:
    """An iterator stands for a long list. It may be a value of a dict, or in an item of another iterator."""
    return isinstance(answer, Iterator) or (isinstance(answer, dict) and any(map(is_long, answer.values())))


async def json_in_slices(answer: object, turn: asyncio.Lock) -> AsyncIterator[bytearray]:
    """Answers that share a `turn` take one slice between them each time that the event loop goes round."""
    pieces = _pieces(answer)
    while True:
        async with turn:
            part, until = bytearray(), time.monotonic() + _SLICE_S
            for piece in pieces:
                part += piece
                if time.monotonic() > until:
                    break
            await asyncio.sleep(0)
        if not part:
            return
        yield part


def _pieces(answer: object) -> Iterator[bytes]:
    if isinstance(answer, Iterator):
        yield b"["
        for number, item in enumerate(answer):
            if number:
                yield b","
            yield from _pieces(item)
        yield b"]"
    elif isinstance(answer, dict) and is_long(answer):
        for number, (name, value) in enumerate(answer.items()):
            yield (b"," if number else b"{") + msgspec.json.encode(name) + b":"
            yield from _pieces(value)
        yield b"}"
    else:
        yield msgspec.json.encode(answer)
