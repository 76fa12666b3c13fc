"""The endpoint's socket, and what is answered there while this server does not lead."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing

import structlog
from aiohttp import web
from msgspec.structs import replace

from orlop.mesos.address import DEFAULT_PORT
from orlop.model.errors import Invalid
from orlop.pki.trust import join_address, split_address
from orlop.server.config import MesosConfig
from orlop.server.door import Door
from orlop.server.peers import Peers
from orlop.server.site import Site

VERSION = "1.11.0"  # Of Mesos, whose protocol this is. Clients read it to know what they may ask.

_PATH = "/api/v1/scheduler"
_PAUSE_S = 0.5

log = structlog.get_logger()


@asynccontextmanager
async def listening(site: Site, config: MesosConfig) -> AsyncIterator[None]:
    """For the life of the process. While this server leads, its endpoint answers at the same door."""
    has_port = ":" in config.listen.rpartition("]")[2]
    listen = config.listen if has_port else f"{config.listen}:{DEFAULT_PORT}"
    is_everywhere = split_address(listen)[0] in ("0.0.0.0", "::")
    advertise = join_address(site.door.host, 0).removesuffix(":0") if is_everywhere else ""
    with closing(Door(listen, advertise, "--mesos-listen")) as door:
        if not config.plain_http and (site.config.tls or not door.is_on_loopback):
            if site.door.tls is None:
                raise Invalid(
                    f"--mesos-listen {config.listen} is off loopback, and this server has no TLS",
                    "Add --tls or, if the network may see frameworks' tokens, --mesos-plain-http.",
                )
            door.secure(site.door.tls)
        site.mesos_door = door
        site.peers.own = replace(site.peers.own, mesos=door.address)
        async with door.serving(_redirector(site.peers)):
            log.info("the Mesos endpoint is open", address=door.address, tls=bool(door.tls), pool=config.pool)
            yield


def new_app(scheduler: Callable[[web.Request], Awaitable[web.StreamResponse]]) -> web.Application:
    async def version(_: web.Request) -> web.Response:
        return web.json_response({"version": VERSION})  # Clients ask for this without their credentials.

    app = web.Application()
    app.router.add_get("/version", version)
    for path in (_PATH, f"/master{_PATH}"):
        app.router.add_route("*", path, scheduler)
    return app


def _redirector(peers: Peers) -> web.Application:
    async def redirect(_: web.Request) -> web.Response:
        if not _leader_among(peers):
            await peers.changed(_PAUSE_S)  # Also since pymesos asks again with no pause of its own.
        if not (leader := _leader_among(peers)):
            return web.Response(status=503, text="no server that answers frameworks leads just now")
        return web.Response(status=307, headers={"Location": f"//{leader}{_PATH}"})

    async def close_after(_: web.Request, response: web.StreamResponse) -> None:
        response.force_close()  # The next request may be for this server as the leader.

    app = new_app(redirect)
    app.on_response_prepare.append(close_after)
    return app


def _leader_among(peers: Peers) -> str:
    """Another server's endpoint, if that leads."""
    leader = peers.running[0].mesos if peers.running else ""
    return "" if leader == peers.own.mesos else leader
