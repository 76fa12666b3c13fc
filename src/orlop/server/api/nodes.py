"""Nodes and pools."""

import asyncio

import msgspec

from orlop.control import nodes, views, why
from orlop.control.state import State
from orlop.model.records import Token
from orlop.model.scaling import check_scaling
from orlop.model.views import (
    DrainView,
    JoinTokenRequest,
    NewToken,
    NodeChange,
    NodeView,
    PoolChange,
    PoolView,
    Why,
)
from orlop.model.wire import RemoveStrangers
from orlop.providers.registry import check_provider
from orlop.server import tokens
from orlop.server.routing import Call, Routes
from orlop.server.slices import in_slices

routes = Routes()


@routes.add("GET", "/nodes", role="viewer")
async def list_nodes(call: Call) -> list[NodeView]:
    """List nodes."""
    found = []

    def describe(state: State, name: str) -> None:
        if name in state.nodes:
            found.append(views.node_view(state, state.nodes[name]))

    await in_slices(
        call.server.writer, await call.read(lambda state: sorted(state.nodes, reverse=True)), describe
    )
    return [msgspec.structs.replace(node, connected=node.name in call.server.agents.links) for node in found]


@routes.add("PATCH", "/nodes/{node}")
async def change_node(call: Call) -> msgspec.Raw:
    """Cordon, drain, label, reserve or move a node."""
    change = await call.body(NodeChange)
    return await call.write(lambda state: nodes.change_node(state, call.path("node"), change))


@routes.add("DELETE", "/nodes/{node}")
async def remove_node(call: Call) -> msgspec.Raw:
    """Remove a node."""
    return await call.write(lambda state: nodes.remove_node(state, call.path("node")))


@routes.add("GET", "/nodes/{node}/why", role="viewer")
async def why_node(call: Call) -> Why:
    """Explain a node."""
    return await call.read(lambda state: why.why_node(state, nodes.find_node(state, call.path("node"))))


@routes.add("GET", "/nodes/{node}/drain", role="viewer")
async def drain(call: Call) -> DrainView:
    """List what a drain has yet to move."""
    return await call.read(lambda state: views.drain_view(state, nodes.find_node(state, call.path("node"))))


@routes.add("DELETE", "/nodes/{node}/strangers")
async def remove_strangers(call: Call) -> msgspec.Raw:
    """Remove a node's tasks that the store does not know."""
    node = await call.read(lambda state: nodes.find_node(state, call.path("node")))
    await call.server.channels.ask(node.id, RemoveStrangers())
    return await call.write(
        lambda state: state.record("strangers", "its strangers were removed", node=node.id)
    )


@routes.add("POST", "/join-tokens")
async def make_join_token(call: Call) -> NewToken:
    """Make a join token."""
    body = await call.body(JoinTokenRequest)
    await call.read(lambda state: nodes.find_pool(state, body.pool))
    expires_at = tokens.expiry(body.ttl_s)
    token = Token("", "join", call.token.name, expires_at, body.pool, body.role)
    return await tokens.issue_once(call, token)


@routes.add("GET", "/pools", role="viewer")
async def list_pools(call: Call) -> list[PoolView]:
    """List pools."""
    return await call.read(
        lambda state: [views.pool_view(state, state.pools[name]) for name in sorted(state.pools)]
    )


async def _pool_change(call: Call) -> PoolChange:
    change = await call.body(PoolChange)
    if change.scaling:
        check_scaling(change.scaling)
        await asyncio.to_thread(check_provider, change.scaling)  # It imports the provider.
    return change


@routes.add("POST", "/pools/{pool}")
async def create_pool(call: Call) -> msgspec.Raw:
    """Add a pool."""
    change = await _pool_change(call)
    return await call.write(lambda state: nodes.set_pool(state, call.path("pool"), change, create=True))


@routes.add("PATCH", "/pools/{pool}")
async def change_pool(call: Call) -> msgspec.Raw:
    """Change a pool."""
    change = await _pool_change(call)
    return await call.write(lambda state: nodes.set_pool(state, call.path("pool"), change, create=False))


@routes.add("DELETE", "/pools/{pool}")
async def remove_pool(call: Call) -> msgspec.Raw:
    """Remove a pool."""
    return await call.write(lambda state: nodes.remove_pool(state, call.path("pool")))
