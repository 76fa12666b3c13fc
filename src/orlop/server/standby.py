"""What a server answers while it does not lead."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from orlop.model.errors import Invalid, NotFound, Unauthorized
from orlop.model.limits import MAX_REQUEST_BYTES
from orlop.model.servers import PEER_PATH
from orlop.server import copies
from orlop.server.dashboard import add_dashboard
from orlop.server.meters import measure_requests
from orlop.server.monitoring import StandingBy, add_monitoring
from orlop.server.relay import Relay
from orlop.server.routing import as_problem
from orlop.server.site import Site

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def build_standby(site: Site, relay: Relay) -> web.Application:
    blobs = site.blobs

    async def ask(request: web.Request) -> web.StreamResponse:
        try:
            digests = msgspec.json.decode(await request.read(), type=list[str])
        except msgspec.DecodeError as error:
            raise Invalid(f"the request's body is wrong: {error}") from error
        answer = copies.keep if request.match_info["question"] == "keep" else copies.lacking
        return web.json_response(await asyncio.to_thread(answer, blobs, digests))

    async def put(request: web.Request) -> web.StreamResponse:
        await copies.receive(blobs, request.match_info["digest"], request.content.iter_any())
        return web.json_response({})

    async def get(request: web.Request) -> web.StreamResponse:
        if not blobs.touch(digest := request.match_info["digest"]):
            raise NotFound(f"this server lacks the blob {digest}")
        return await copies.send(blobs, digest, request)

    @web.middleware
    async def divide(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.path.startswith(f"{PEER_PATH}/"):
            is_own = request.match_info.http_exception is None
            return await (handler if is_own else relay.handle)(request)
        if not site.peers.is_peer(request.headers):
            raise Unauthorized("this is for the cluster's servers alone")
        return await handler(request)

    app = web.Application(
        client_max_size=MAX_REQUEST_BYTES,
        middlewares=[measure_requests, as_problem, divide],
        handler_args={"auto_decompress": False},  # A body is passed on as it came.
    )
    add_monitoring(app, StandingBy(site.peers, relay.obstacle))
    add_dashboard(app)
    app.router.add_post(PEER_PATH + "/blobs/{question:keep|lacking}", ask)
    app.router.add_put(PEER_PATH + "/blobs/{digest}", put)
    app.router.add_get(PEER_PATH + "/blobs/{digest}", get)
    return app
