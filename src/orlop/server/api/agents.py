"""What agents call."""

from typing import Annotated

import msgspec
from aiohttp import web

from orlop.control import nodes
from orlop.control.state import State
from orlop.model.errors import Forbidden, NotFound
from orlop.model.views import JoinRequest
from orlop.server import copies, peers
from orlop.server.routing import Call, Routes, Streams

routes = Routes()

_MAX_MESSAGE_BYTES = 16 * 2**20


@routes.add("POST", "/join", role="join")
async def join(call: Call) -> msgspec.Raw:
    """Make a machine a node."""
    body = await call.body(JoinRequest)
    is_beside = peers.is_beside(call.server.peers, call.request)

    def admit(state: State) -> dict[str, str]:
        nodes.join(state, body, call.token, beside_server=is_beside)
        call.server.writer.control.liveness.heard(body.name, state.now)
        return {"cluster": state.cluster.id}

    return await call.write(admit)


@routes.add("GET", "/agent/stream", role="node")
async def stream(call: Call) -> Annotated[web.WebSocketResponse, Streams("websocket")]:
    """Open an agent's stream."""
    socket = web.WebSocketResponse(compress=False, max_msg_size=_MAX_MESSAGE_BYTES, timeout=2)
    await socket.prepare(call.request)
    call.streaming = True
    await call.server.agents.serve(call.token.name, socket, call.drop)
    return socket


@routes.add("GET", "/agent/channels/{channel}", role="node")
async def channel(call: Call) -> Annotated[web.WebSocketResponse, Streams("websocket")]:
    """Open the channel for one of an agent's errands."""
    return await call.server.channels.accept(call.token.name, call.path("channel"), call.request)


@routes.add("GET", "/agent/blobs/{digest}", role="node")
async def blob(call: Call) -> Annotated[web.StreamResponse, Streams("application/octet-stream")]:
    """Download a blob that one of the node's tasks needs."""
    node, digest = call.token.name, call.path("digest")
    link = call.server.agents.links.get(node)
    specs = await call.read(lambda state: [state.spec(task).task for task in state.tasks_on[node]])
    is_needed = any(digest in task.blobs for task in specs)
    if not (is_needed or (link and digest in link.trial_blobs)):
        raise Forbidden(f"no task on {node} needs that blob")
    if not await call.server.copies.find(digest):
        raise NotFound(f"the server has lost the blob {digest}", "Deploy the app again.")
    call.streaming = True
    return await copies.send(call.server.blobs, digest, call.request)
