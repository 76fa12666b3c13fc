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
_MOST_LINES_A_SECOND = 10**6


async def read_logs(
    api: Api, container: Container, *, follow: bool, tail: int | None, after_ns: int
) -> AsyncGenerator[Output, None]:
    # Podman stamps whole seconds. So that a reader can still resume behind a line, the lines of one second
    # are given a nanosecond each, and resuming counts them again from the start of that second.
    counted = api.podman and after_ns % _SECOND_NS < _MOST_LINES_A_SECOND
    now_ns = after_ns - after_ns % _SECOND_NS if counted else after_ns
    query: Json = {
        "stdout": True,
        "stderr": True,
        "timestamps": True,
        "follow": follow and container.running,
        "tail": "all" if tail is None else tail,
    }
    if now_ns > 0:
        query["since"] = f"{now_ns // _SECOND_NS}.{now_ns % _SECOND_NS:09}"
    async with api.open("GET", route("containers", container.id, "logs"), query) as response:
        async for stream, message in (_lines if container.tty else _frames)(response.content):
            if stream not in (STDOUT, STDERR):
                raise Refused(response.status, message.decode(errors="replace"))
            if stamp := _STAMP.match(message):
                stamp_ns = time_ns(stamp[1].decode())
                now_ns = stamp_ns if stamp["fraction"] else max(stamp_ns, now_ns) + 1
                message = message[stamp.end() :]
            if message and now_ns > after_ns:
                yield Output(now_ns, stream, message)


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
