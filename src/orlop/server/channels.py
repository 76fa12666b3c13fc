"""Errands for agents. An agent accepts no connections, so the server asks it to call back."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec
from aiohttp import WSMsgType, web

from orlop.model.errors import NotFound, Unavailable, error_from_code
from orlop.model.wire import MAX_FRAME_BYTES, Errand, Frame, OpenChannel, Refusal
from orlop.server.agents import Agents

_CALL_BACK_S = 15
_MOST_OPEN = 4_000


class Channel:
    def __init__(self, node: str, socket: web.WebSocketResponse) -> None:
        self._node = node
        self._socket = socket

    async def send(self, kind: int, data: bytes = b"") -> None:
        try:
            await self._socket.send_bytes(bytes([kind]) + data)
        except OSError as error:
            raise self._broken() from error

    async def receive(self) -> tuple[int, bytes]:
        message = await self._socket.receive()
        if message.type is not WSMsgType.BINARY or not message.data:
            raise self._broken()
        kind, data = message.data[0], message.data[1:]
        if kind == Frame.ERROR:
            refusal = msgspec.json.decode(data, type=Refusal)
            raise error_from_code(refusal.code, refusal.message, refusal.hint)
        return kind, data

    def _broken(self) -> Unavailable:
        return Unavailable(f"the connection to node {self._node} was broken", "See `orlop node ls`.")


class _Awaited(NamedTuple):
    node: str
    arrived: "asyncio.Future[Channel]"
    released: "asyncio.Future[None]"


class Channels:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._open: dict[str, _Awaited] = {}

    @asynccontextmanager
    async def open(self, node: str, errand: Errand) -> AsyncIterator[Channel]:
        link = self._agents.links.get(node)
        if link is None:
            raise Unavailable(f"node {node} is not connected", "Check that its agent is running.")
        if len(self._open) >= _MOST_OPEN:
            raise Unavailable("the server has too many channels to nodes open", "Try again shortly.")
        loop, channel_id = asyncio.get_running_loop(), secrets.token_hex(16)
        awaited = self._open[channel_id] = _Awaited(node, loop.create_future(), loop.create_future())
        try:
            link.send(OpenChannel(channel_id, errand))
            await asyncio.wait(
                [awaited.arrived, link.closed], timeout=_CALL_BACK_S, return_when="FIRST_COMPLETED"
            )
            if not awaited.arrived.done():
                raise Unavailable(f"node {node} did not answer", "See `orlop node ls`.")
            yield awaited.arrived.result()
        finally:
            del self._open[channel_id]
            awaited.released.set_result(None)

    async def ask(self, node: str, errand: Errand) -> bytes:
        """For an errand that has a result and nothing else."""
        async with self.open(node, errand) as channel:
            return (await channel.receive())[1]

    async def accept(self, node: str, channel_id: str, request: web.Request) -> web.WebSocketResponse:
        awaited, link = self._open.get(channel_id), self._agents.links.get(node)
        if awaited is None or link is None or awaited.node != node or awaited.arrived.done():
            raise NotFound("nobody is waiting for that channel")
        socket = web.WebSocketResponse(compress=False, max_msg_size=4 * MAX_FRAME_BYTES)
        await socket.prepare(request)
        awaited.arrived.set_result(Channel(node, socket))
        # It lives no longer than the agent's stream, whose heartbeats show whether the node is still there.
        await asyncio.wait([awaited.released, link.closed], return_when="FIRST_COMPLETED")
        hang_up(request, abort=link.closed.done())
        return socket


def hang_up(request: web.Request, *, abort: bool) -> None:
    # On Python 3.11 a TLS transport that has been closed twice has lost the object that both calls go to.
    with suppress(AttributeError):
        if transport := request.transport:
            transport.abort() if abort else transport.close()
