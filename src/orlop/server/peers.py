"""The other servers: which are running, and how to call one."""

import asyncio
import hmac
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from orlop import __version__
from orlop.model.servers import Member
from orlop.pki.sealing import Sealer
from orlop.pki.trust import SERVER_NAME, is_loopback

CONNECT_S = 3.0
_RELAYED = "Orlop-Relayed"


class Peers:
    def __init__(self, address: str, sealer: Sealer, trust: ssl.SSLContext | None) -> None:
        self.own = Member(address, __version__, tls=bool(trust))
        self.running: Sequence[Member] = ()  # The leader is first.
        self._trust = trust
        self._secret = sealer.derive("peer")  # Only a holder of the cluster's secrets key can know it.
        self._changed = asyncio.Event()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S),
        )

    @property
    def leader(self) -> str:
        return self.running[0].address if self.running else ""

    @property
    def others(self) -> list[str]:
        return [
            address
            for address in dict.fromkeys(m.address for m in self.running)
            if address != self.own.address
        ]

    def note(self, running: Sequence[Member]) -> None:
        if running != self.running:
            self.running = running
            self.announce()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, timeout_s: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()

    def request(self, method: str, address: str, path: str, **options: Any) -> Any:
        """The path is taken as it is, already quoted."""
        return self._session.request(
            method, self._url(address, path), allow_redirects=False, **self._tls(), **options
        )

    def socket(self, address: str, path: str, **options: Any) -> Any:
        return self._session.ws_connect(self._url(address, path), **self._tls(), **options)

    @property
    def credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._secret}"}

    def is_peer(self, headers: Mapping[str, str]) -> bool:
        return _same(headers.get("Authorization", ""), self.credentials["Authorization"])

    def relayed(self, *, beside: bool) -> dict[str, str]:
        """Marks a request as passed on, and vouches for what the leader can no longer see for itself."""
        return {_RELAYED: f"{self._secret} {'beside' if beside else 'afar'}"}

    def came_from(self, headers: Mapping[str, str]) -> str:
        """`beside` or `afar` for a request that a standby has passed on, and otherwise nothing."""
        secret, _, where = headers.get(_RELAYED, "").partition(" ")
        return where if _same(secret, self._secret) else ""

    async def close(self) -> None:
        await self._session.close()

    def _url(self, address: str, path: str) -> URL:
        return URL(f"{'https' if self._trust else 'http'}://{address}{path}", encoded=True)

    def _tls(self) -> dict[str, Any]:
        return {"ssl": self._trust, "server_hostname": SERVER_NAME} if self._trust else {}


def is_beside(peers: Peers, request: web.BaseRequest) -> bool:
    """Whether the caller is on a server's machine. The connection tells, since it could claim anything."""
    if where := peers.came_from(request.headers):
        return where == "beside"
    caller, ours = request.remote or "", request.get_extra_info("sockname", ("",))[0]
    return caller == ours or is_loopback(caller)


def _same(given: str, secret: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, secret)
