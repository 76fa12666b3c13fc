"""A container's output, from the engine's stream of time-stamped messages."""

import asyncio
import re
import struct
from collections.abc import AsyncGenerator, AsyncIterator

import aiohttp

from orlop.agent.drivers.base import STDERR, STDOUT, Output
from orlop.agent.drivers.docker.api import Api, Json, Refused, route
from orlop.agent.drivers.docker.container import Container, time_ns

_FRAME = struct.Struct(">BxxxL")
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?P<fraction>\.\d+)?(Z|[+-]\d\d:\d\d)) ")
_SECOND_NS = 10**9
_RECOUNT_NS = 10**6


async def read_logs(
    api: Api, container: Container, *, follow: bool, tail: int | None, after_ns: int
) -> AsyncGenerator[Output, None]:
    """Gives each message a time of its own, so that a reader can resume behind any of them.

    Messages can share a stamp: the parts of a long line, all that Podman read at once, and on Podman 4 all
    those of one second. They are told apart by a nanosecond each. To count them the same way again,
    resuming begins a little early.
    """
    query: Json = {
        "stdout": True,
        "stderr": True,
        "timestamps": True,
        "follow": follow and container.running,
        "tail": "all" if tail is None else tail,
    }
    if after_ns > _RECOUNT_NS:
        query["since"] = "{}.{:09}".format(*divmod(after_ns - _RECOUNT_NS, _SECOND_NS))
    now_ns = 0
    async with api.open("GET", route("containers", container.id, "logs"), query) as response:
        async for stream, message in (_lines if container.tty else _frames)(response.content):
            if stream not in (STDOUT, STDERR):
                raise Refused(response.status, message.decode(errors="replace"))
            now_ns += 1
            if stamp := _STAMP.match(message):
                now_ns = max(now_ns, _time_of(stamp, after_ns))
                message = message[stamp.end() :]
            if message and now_ns > after_ns:
                yield Output(now_ns, stream, message)


def _time_of(stamp: re.Match[bytes], after_ns: int) -> int:
    stamp_ns = time_ns(stamp[1].decode())
    if stamp["fraction"] or after_ns % _SECOND_NS < _RECOUNT_NS:
        return stamp_ns
    # `after_ns` was read from a clock and not counted by us. The engine has already left out what is older.
    return max(stamp_ns, after_ns + 1)


async def _frames(content: aiohttp.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    while True:
        try:
            stream, size = _FRAME.unpack(await content.readexactly(_FRAME.size))
            yield stream, await content.readexactly(size)
        except asyncio.IncompleteReadError:
            return


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    """With a terminal there are no frames. A message ends with its line, or else with its HTTP chunk."""
    unfinished = b""
    async for data, ends_chunk in content.iter_chunks():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            yield STDOUT, line + b"\n"
        if ends_chunk and unfinished:
            yield STDOUT, unfinished
            unfinished = b""
    if unfinished:
        yield STDOUT, unfinished
