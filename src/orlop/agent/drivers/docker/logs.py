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
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d) ")


async def read_logs(
    api: Api, container: Container, *, follow: bool, tail: int | None, after_ns: int
) -> AsyncGenerator[Output, None]:
    query: Json = {"stdout": True, "stderr": True, "timestamps": True, "follow": follow and container.running}
    query |= {"tail": "all" if tail is None else tail}
    if after_ns > 0:
        query["since"] = f"{after_ns // 10**9}.{after_ns % 10**9:09}"
    async with api.open("GET", route("containers", container.id, "logs"), query) as response:
        async for stream, message in (_lines if container.tty else _frames)(response.content):
            stamp = _STAMP.match(message)
            if stream not in (STDOUT, STDERR) or not stamp:
                raise Refused(response.status, message.decode(errors="replace"))
            output = Output(time_ns(stamp[0].decode().rstrip()), stream, message[stamp.end() :])
            if output.time_ns > after_ns:
                yield output


async def _frames(content: aiohttp.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    while True:
        try:
            stream, size = _FRAME.unpack(await content.readexactly(_FRAME.size))
            yield stream, await content.readexactly(size)
        except asyncio.IncompleteReadError:
            return


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    """With a terminal there are no frames, but the engine sends each message as an HTTP chunk."""
    unfinished = b""
    async for chunk in content.iter_any():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            yield STDOUT, line + b"\n"
    if unfinished:
        yield STDOUT, unfinished
