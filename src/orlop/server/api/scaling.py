"""Explaining pools, and rebalancing."""

import asyncio
from functools import partial
from typing import Annotated

from orlop.control import nodes, rebalancing
from orlop.control.scaling import explain, rebalance
from orlop.model.scaling import Scaling
from orlop.model.views import MoveView, RebalanceRequest, Why
from orlop.server.routing import Call, Routes

routes = Routes()


@routes.add("GET", "/pools/{pool}/why", role="viewer")
async def why_pool(call: Call) -> Why:
    """Explain why a pool grows, shrinks or stays as it is."""
    return await call.read(lambda state: explain.why_pool(state, nodes.find_pool(state, call.path("pool"))))


@routes.add("GET", "/pools/{pool}/scaling")
async def scaling(call: Call) -> Scaling | None:
    """Get a pool's scaling settings.

    For admins, since a provider's settings may hold secrets.
    """
    return await call.read(lambda state: nodes.find_pool(state, call.path("pool")).scaling)


@routes.add("POST", "/rebalance")
async def start_rebalance(call: Call) -> Annotated[object, list[MoveView]]:
    """Move tasks to even out the load, or show which would move."""
    body = await call.body(RebalanceRequest)
    picture, scope = await call.read(lambda state: rebalance.question(state, body))
    proposals = await asyncio.to_thread(rebalancing.propose, picture, scope)
    finish = partial(rebalance.answer, proposals=proposals, dry_run=body.dry_run)
    return await (call.read(finish) if body.dry_run else call.write(finish))
