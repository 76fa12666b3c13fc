"""A standby passes each request on to the leader. While there is none for a moment, the request waits."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import WSMsgType, hdrs, web
from multidict import CIMultiDict

from orlop.model.errors import NoLeader, NoQuorum, Unavailable
from orlop.model.limits import MAX_REQUEST_BYTES
from orlop.model.servers import LEADER, MISDIRECTED, WANTS_LEADER
from orlop.server.channels import hang_up
from orlop.server.peers import Peers, is_beside

_MOST_IN_HAND = 20_000
_RETRY_S = 0.25
_ASTRAY_S = 1.0  # Time for this server to learn what the one that sent the request may know already.
_CHUNK_BYTES = 2**18
# These are about one connection, and not about the request.
_NOT_PASSED_ON = (
    "connection",
    "keep-alive",
    "transfer-encoding",
    "upgrade",
    "te",
    "expect",
    "sec-websocket-",
)
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class _TurnedBack(Exception):
    """The server that we took for the leader did nothing with the request."""


class Relay:
    def __init__(
        self, peers: Peers, inner_address: str, longest_wait_s: float, trouble: Callable[[], NoQuorum | None]
    ) -> None:
        self._peers = peers
        self._inner_address = inner_address
        self._longest_wait_s = longest_wait_s
        self._trouble = trouble
        self._in_hand = 0
        self.is_leading = False  # Requests that were waiting here then go to this server's own door.

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if self._in_hand >= _MOST_IN_HAND:
            raise Unavailable("this server has too many requests in hand", "Try again shortly.")
        self._in_hand += 1
        try:
            return await self._pass_on(request)
        finally:
            self._in_hand -= 1

    def obstacle(self) -> str:
        """What would keep a request from the leader, as far as is known without sending one."""
        if self._trouble():
            return "this server cannot reach a quorum of ZooKeeper"
        is_led = self.is_leading or self._peers.leader not in ("", self._peers.own.address)
        return "" if is_led else "no server leads just now"

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        began_at = time.monotonic()
        while True:
            cause = "no server leads just now"
            if address := self._destination(request):
                leader = self._peers.leader
                if request.headers.get(WANTS_LEADER, leader) != leader:
                    return web.Response(status=MISDIRECTED, headers={LEADER: leader})
                try:
                    return await self._exchange(request, address)
                except _NOT_SENT:
                    cause = f"the leader at {address} is out of reach of {self._peers.own.address}"
            if trouble := self._trouble():
                if self._peers.came_from(request.headers):
                    # The sender may have a quorum, and a new leader in a moment. That is for it to judge.
                    return web.Response(status=MISDIRECTED)
                raise trouble
            if time.monotonic() - began_at > self._patience_s(request):
                raise NoLeader(cause, "Try again shortly.")
            await self._peers.changed(_RETRY_S)

    def _destination(self, request: web.Request) -> str:
        if self.is_leading:
            return self._inner_address
        leader = self._peers.leader
        # One hop only, or two servers that each took the other for the leader would go round for ever.
        return "" if leader == self._peers.own.address or self._peers.came_from(request.headers) else leader

    def _patience_s(self, request: web.Request) -> float:
        is_astray = self._peers.came_from(request.headers) and self._peers.leader != self._peers.own.address
        return _ASTRAY_S if is_astray else self._longest_wait_s

    async def _exchange(self, request: web.Request, address: str) -> web.StreamResponse:
        """It ends when the leader changes: one that hangs would otherwise hold its callers for ever."""
        leader = self._peers.leader
        is_socket = request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"
        response = web.WebSocketResponse(compress=False, max_msg_size=2**24) if is_socket else None
        answer = response or web.StreamResponse()
        work = asyncio.create_task(
            self._socket(request, address, response) if response else self._plain(request, address, answer)
        )
        watch = asyncio.create_task(self._replaced(leader))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
        except _NOT_SENT:
            raise
        except _TurnedBack:
            raise self._trouble() or NoLeader(f"{leader} has stopped leading", "Try again shortly.") from None
        except (aiohttp.ClientError, OSError):
            pass
        finally:
            work.cancel()
            watch.cancel()
        if not answer.prepared:
            raise NoLeader(f"the leader at {leader} was lost before it answered", "Try again shortly.")
        hang_up(request, abort=True)  # A cut stream is the only way left to show it.
        return answer

    async def _replaced(self, leader: str) -> None:
        while self._peers.leader == leader:
            await self._peers.changed()

    def _headers(self, request: web.Request) -> CIMultiDict[str]:
        headers = _end_to_end(request.headers)
        headers.update(self._peers.relayed(beside=is_beside(self._peers, request)))
        return headers

    async def _plain(
        self, request: web.Request, address: str, response: web.StreamResponse
    ) -> web.StreamResponse:
        body = request.content.iter_chunked(_CHUNK_BYTES) if request.body_exists else None
        async with self._peers.request(
            request.method, address, request.raw_path, headers=self._headers(request), data=body
        ) as answer:
            if answer.status == MISDIRECTED:
                raise _TurnedBack
            response.set_status(answer.status)
            response.headers.update(_end_to_end(answer.headers))
            response.force_close()  # The next request may find this server leading.
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            await response.write_eof()
        return response

    async def _socket(
        self, request: web.Request, address: str, ours: web.WebSocketResponse
    ) -> web.StreamResponse:
        try:
            theirs = await self._peers.socket(
                address,
                request.raw_path,
                headers=self._headers(request),
                max_msg_size=16 * MAX_REQUEST_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
            )
        except aiohttp.WSServerHandshakeError as error:
            if error.status == MISDIRECTED:
                raise _TurnedBack from error
            return web.Response(status=error.status)
        async with theirs:
            await ours.prepare(request)
            pumps = [asyncio.create_task(_pump(*ends)) for ends in ((ours, theirs), (theirs, ours))]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)
        return ours


async def _pump(source: Any, sink: Any) -> None:
    async for message in source:
        if message.type is WSMsgType.BINARY:
            await sink.send_bytes(message.data)
        elif message.type is WSMsgType.TEXT:
            await sink.send_str(message.data)


def _end_to_end(headers: Any) -> CIMultiDict[str]:
    return CIMultiDict(
        (key, value) for key, value in headers.items() if not key.lower().startswith(_NOT_PASSED_ON)
    )
