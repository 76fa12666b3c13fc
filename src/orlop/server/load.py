"""Bounds on the requests in hand, so that no caller can exhaust the server or crowd out the rest."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from aiohttp import web

from orlop.model.errors import Invalid, Overloaded, TimedOut, Unavailable
from orlop.model.limits import MAX_REQUEST_BYTES
from orlop.model.records import Token

MOST_REQUESTS_EACH = 1_000
MOST_REQUESTS = 8_000
MOST_BYTES_EACH = 2 * MAX_REQUEST_BYTES
MOST_BYTES = 6 * MAX_REQUEST_BYTES
IDLE_S = 60.0  # For a connection between requests, and for a body between its parts.

_LATER = "Try again shortly."


class Load:
    def __init__(self) -> None:
        self.requests = Counter[str]()  # By caller. The total is under "".
        self.bytes = Counter[str]()

    @contextmanager
    def admit(self, token: Token) -> Iterator["Share"]:
        caller = f"{token.role} {token.name}"
        # Were agents turned away when users are many, a busy server would lose its nodes.
        counted = (caller,) if token.role == "node" else (caller, "")
        if self.requests[caller] >= MOST_REQUESTS_EACH:
            raise Overloaded(f"{caller.strip()} has {MOST_REQUESTS_EACH:,} requests open already", _LATER)
        if "" in counted and self.requests[""] >= MOST_REQUESTS:
            raise Unavailable("the server has too many requests open", _LATER)
        share = Share(self, caller)
        for key in counted:
            self.requests[key] += 1
        try:
            yield share
        finally:
            _take_off(self.requests, counted, 1)
            _take_off(self.bytes, (caller, ""), share.size)


class Share:
    """What one request holds."""

    def __init__(self, load: Load, caller: str) -> None:
        self._load = load
        self._caller = caller
        self.size = 0

    async def read(self, request: web.Request) -> bytes:
        """Bytes count as they arrive, since a length that is only announced takes no memory."""
        _check_size(request.content_length or 0)
        body = []
        while part := await _next_part(request):
            self._hold(len(part))
            body.append(part)
        return b"".join(body)

    def _hold(self, size: int) -> None:
        held = self._load.bytes
        _check_size(self.size + size)
        if held[self._caller] + size > MOST_BYTES_EACH:
            raise Overloaded(f"{self._caller} is sending too much at once", _LATER)
        if held[""] + size > MOST_BYTES:
            raise Unavailable("the server is being sent too much at once", _LATER)
        self.size += size
        held[self._caller] += size
        held[""] += size


async def parts(request: web.Request) -> AsyncIterator[bytes]:
    while part := await _next_part(request):
        yield part


async def _next_part(request: web.Request) -> bytes:
    """The next of the body's bytes, or none at its end."""
    if request.content.is_eof():  # All of it has come, as a small one does with its headers.
        return request.content.read_nowait()
    try:
        async with asyncio.timeout(IDLE_S):
            return await request.content.readany()
    except TimeoutError:
        raise TimedOut(f"no more of the request came for {IDLE_S:g} s") from None


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise Invalid(f"the request has more than {MAX_REQUEST_BYTES >> 20} MiB")


def _take_off(counts: Counter[str], keys: tuple[str, ...], amount: int) -> None:
    for key in keys:
        counts[key] -= amount
        if not counts[key]:
            del counts[key]
