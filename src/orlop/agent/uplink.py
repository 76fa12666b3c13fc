"""The agent's connections to the server."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from orlop.model.errors import OrlopError, Unauthorized, Unavailable, error_from_code
from orlop.model.limits import MAX_REQUEST_BYTES
from orlop.model.servers import LEADER, MISDIRECTED, WANTS_LEADER
from orlop.model.views import JoinRequest, Problem
from orlop.pki.tokens import Ticket
from orlop.pki.trust import SERVER_NAME, Target, find_target, find_targets, trusting_context, unreachable

T = TypeVar("T")

_CONNECT_S = 4.0
_MOST_REDIRECTS = 8
_CHUNK_BYTES = 2**18

Socket = aiohttp.ClientWebSocketResponse


class Uplink:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        )
        self._target: Target | None = None
        self._trusted: dict[str, ssl.SSLContext] = {}

    async def close(self) -> None:
        await self._session.close()

    @property
    def target(self) -> Target:
        """Where the stream is, or last was. Channels and blobs go the same way."""
        return self._target or find_target(self.ticket)

    async def join(self, ticket: Ticket, request: JoinRequest) -> None:
        async def ask(target: Target) -> None:
            with _translated(target):
                async with asyncio.timeout(30):
                    options = await self._options(ticket, target)
                    body = msgspec.json.encode(request)
                    async with self._session.post(f"{target.url}/v1/join", data=body, **options) as response:
                        await _check(response)

        await _first_to_answer(find_targets(ticket), ask)
        self._target = None

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[Socket]:
        """To the leader itself where it can be reached, so that no standby's failure silences the node."""
        targets = sorted(find_targets(self.ticket), key=lambda target: target == self._target)
        self._target, socket = await _first_to_answer(targets, self._find_leader)
        try:
            yield socket
        finally:
            await socket.close()

    @asynccontextmanager
    async def socket(self, path: str) -> AsyncIterator[Socket]:
        socket = await self._open(self.target, path)
        try:
            yield socket
        finally:
            await socket.close()

    async def fetch_blob(self, digest: str) -> AsyncIterator[bytes]:
        target = self.target
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S, sock_read=60)
        with _translated(target):
            options = await self._options(self.ticket, target)
            async with self._session.get(
                f"{target.url}/v1/agent/blobs/{digest}", timeout=timeout, **options
            ) as response:
                await _check(response)
                async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                    yield chunk

    async def _find_leader(self, target: Target) -> tuple[Target, Socket]:
        leader, out_of_reach = "", "none"
        for _ in range(_MOST_REDIRECTS):
            asked = find_target(self.ticket, leader) if leader else target
            try:
                return asked, await self._open(asked, "stream", {WANTS_LEADER: out_of_reach})
            except _Misdirected as named:
                leader, out_of_reach = named.leader, "none"
            except Unavailable:
                if not leader:
                    raise
                leader, out_of_reach = "", leader
        raise Unavailable("the lead keeps changing hands")

    async def _open(self, target: Target, path: str, headers: dict[str, str] | None = None) -> Socket:
        with _translated(target):
            async with asyncio.timeout(3 * _CONNECT_S):
                options = await self._options(self.ticket, target)
                options["headers"] |= headers or {}
                socket: Socket = await self._session.ws_connect(
                    f"{target.url}/v1/agent/{path}",
                    max_msg_size=16 * MAX_REQUEST_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    **options,
                )
        return socket

    async def _options(self, ticket: Ticket, target: Target) -> dict[str, Any]:
        options: dict[str, Any] = {"headers": {"Authorization": f"Bearer {Ticket(ticket.secret)}"}}
        if ticket.fingerprint:
            if ticket.fingerprint not in self._trusted:
                context = await asyncio.to_thread(trusting_context, target, _CONNECT_S)
                self._trusted[ticket.fingerprint] = context
            options |= {"ssl": self._trusted[ticket.fingerprint], "server_hostname": SERVER_NAME}
        return options


class _Misdirected(Unavailable):
    def __init__(self, leader: str) -> None:
        super().__init__(f"the leader is at {leader}")
        self.leader = leader


async def _first_to_answer(targets: list[Target], ask: Callable[[Target], Awaitable[T]]) -> T:
    """An address that now belongs to some other cluster must not keep the agent from the rest."""
    failures: list[OrlopError] = []
    for target in targets:
        try:
            return await ask(target)
        except (Unavailable, Unauthorized) as error:
            failures.append(error)
    raise next((error for error in failures if isinstance(error, Unauthorized)), failures[0])


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        try:
            problem = msgspec.json.decode(await response.read(), type=Problem)
        except msgspec.DecodeError:
            raise Unavailable(f"what answers at {response.url.origin()} is not an Orlop server") from None
        raise error_from_code(problem.code, problem.message, problem.hint)


@contextmanager
def _translated(target: Target) -> Iterator[None]:
    try:
        yield
    except aiohttp.WSServerHandshakeError as error:
        if error.status == MISDIRECTED and error.headers and LEADER in error.headers:
            raise _Misdirected(error.headers[LEADER]) from error
        if error.status == 401:
            raise Unauthorized(
                "the server does not know this node: it was removed, or the server has another store",
                "Its tasks keep running. To join again, give the agent a new token with --join.",
            ) from error
        raise Unavailable(f"the server at {target.url} answered {error.status}") from error
    except aiohttp.ClientConnectorCertificateError as error:
        raise Unauthorized(
            f"the certificate at {target.address} is not from this node's cluster, or a clock is wrong: "
            f"{error.certificate_error}"
        ) from error
    except (aiohttp.ClientError, OSError) as error:
        raise unreachable(target, error) from error
