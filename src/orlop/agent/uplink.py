"""The agent's connections to the server."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
import msgspec

from orlop.model.errors import Unauthorized, Unavailable, error_from_code
from orlop.model.limits import MAX_REQUEST_BYTES
from orlop.model.views import JoinRequest, Problem
from orlop.pki.tokens import Ticket
from orlop.pki.trust import SERVER_NAME, Target, find_target, trusting_context, unreachable

_CONNECT_S = 4.0
_CHUNK_BYTES = 2**18

Socket = aiohttp.ClientWebSocketResponse


class Uplink:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        )
        self._trusted: dict[str, ssl.SSLContext] = {}

    async def close(self) -> None:
        await self._session.close()

    async def join(self, ticket: Ticket, request: JoinRequest) -> None:
        target = find_target(ticket)
        with _translated(target):
            async with asyncio.timeout(30):
                options = await self._options(ticket)
                body = msgspec.json.encode(request)
                async with self._session.post(f"{target.url}/v1/join", data=body, **options) as response:
                    await _check(response)

    @asynccontextmanager
    async def socket(self, path: str) -> AsyncIterator[Socket]:
        target = find_target(self.ticket)
        with _translated(target):
            async with asyncio.timeout(3 * _CONNECT_S):
                socket = await self._session.ws_connect(
                    f"{target.url}/v1/agent/{path}",
                    max_msg_size=16 * MAX_REQUEST_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    **await self._options(self.ticket),
                )
        try:
            yield socket
        finally:
            await socket.close()

    async def fetch_blob(self, digest: str) -> AsyncIterator[bytes]:
        target = find_target(self.ticket)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S, sock_read=60)
        with _translated(target):
            options = await self._options(self.ticket)
            async with self._session.get(
                f"{target.url}/v1/agent/blobs/{digest}", timeout=timeout, **options
            ) as response:
                await _check(response)
                async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                    yield chunk

    async def _options(self, ticket: Ticket) -> dict[str, Any]:
        options: dict[str, Any] = {"headers": {"Authorization": f"Bearer {Ticket(ticket.secret)}"}}
        if ticket.fingerprint:
            if ticket.fingerprint not in self._trusted:
                context = await asyncio.to_thread(trusting_context, find_target(ticket), _CONNECT_S)
                self._trusted[ticket.fingerprint] = context
            options |= {"ssl": self._trusted[ticket.fingerprint], "server_hostname": SERVER_NAME}
        return options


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
