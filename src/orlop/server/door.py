"""The server's socket. Who answers there changes as the server takes the lead and loses it."""

import asyncio
import asyncio.sslproto
import errno
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psutil
from aiohttp import web

from orlop.model.errors import Conflict, Invalid
from orlop.pki.trust import is_loopback, join_address, split_address
from orlop.server import load

_TLS_RECORD_BYTES = 17 * 1024


class Door:
    """Bound before anything is written, and listening only once requests can be answered."""

    def __init__(self, listen: str, advertise: str, flag: str = "--listen") -> None:
        host, port = split_address(listen)
        self._socket = _bind(host, port, flag)
        self._runners: list[web.AppRunner] = []
        self._listener: asyncio.Server | None = None
        self.tls: ssl.SSLContext | None = None
        own_host, own_port = self._socket.getsockname()[:2]
        self.host, self.port = _public_address(advertise, host, own_port)
        self.address = join_address(self.host, self.port)
        self.inner_address = join_address(
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(own_host, own_host), own_port
        )
        self.is_on_loopback = is_loopback(host) and is_loopback(self.host)

    def secure(self, tls: ssl.SSLContext) -> None:
        self.tls = tls
        # asyncio gives every TLS connection a 256 KiB buffer, which is over a gigabyte for 5,000 agents.
        asyncio.sslproto.SSLProtocol.max_size = _TLS_RECORD_BYTES

    @asynccontextmanager
    async def serving(self, app: web.Application) -> AsyncIterator[None]:
        """New connections go to the app until the block ends, and those that it has end with the block."""
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.1,
            keepalive_timeout=load.IDLE_S,
        )

        async def turn_away(_: web.Request, response: web.StreamResponse) -> None:
            if runner not in self._runners:
                response.force_close()  # Its handshake was under way as the block ended.

        app.on_response_prepare.append(turn_away)
        await runner.setup()
        self._runners.append(runner)
        try:
            self._listener = self._listener or await asyncio.get_running_loop().create_server(
                self._answer, sock=self._socket, ssl=self.tls, backlog=4096
            )
            yield
        finally:
            self._runners.remove(runner)
            if not self._runners:
                self.close()
            await runner.cleanup()

    def close(self) -> None:
        (self._listener or self._socket).close()

    def _answer(self) -> asyncio.Protocol:
        server = self._runners[-1].server if self._runners else None
        return server() if server else _HangUp()


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
    except OSError as error:
        raise Invalid(f"cannot listen on {join_address(host, port)}: {error.strerror}") from error
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        problem = Conflict if error.errno == errno.EADDRINUSE else Invalid
        raise problem(
            f"cannot listen on {join_address(host, port)}: {error.strerror}",
            f"Choose another address with {flag}.",
        ) from error
    return listener


def _public_address(advertise: str, host: str, port: int) -> tuple[str, int]:
    if advertise:
        public_host, public_port = split_address(advertise)
        return public_host, public_port if advertise.endswith(f":{public_port}") else port
    return (_own_address() if host in ("0.0.0.0", "::") else host), port


def _own_address() -> str:
    """The address on this machine's default route, or else its first that is not loopback."""
    try:
        with open("/proc/net/route") as table:
            default = [line.split()[0] for line in table if line.split()[1] == "00000000"]
    except OSError:
        default = []
    interfaces = psutil.net_if_addrs()
    for name in [*default, *interfaces]:
        for address in interfaces.get(name, ()):
            if address.family == socket.AF_INET and not is_loopback(address.address):
                return address.address
    return "127.0.0.1"
