"""Explaining pools, and rebalancing."""

import asyncio
from functools import partial
from typing import Annotated

from orlop.control import nodes, rebalancing
from orlop.control.core import Plan
from orlop.control.scaling import explain, rebalance
from orlop.control.scaling.survey import Survey
from orlop.model.scaling import Scaling
from orlop.model.views import MoveView, RebalanceRequest, Why
from orlop.server.autoscaling import catch_up
from orlop.server.routing import Call, Routes

routes = Routes()


@routes.add("GET", "/pools/{pool}/why", role="viewer")
async def why_pool(call: Call) -> Why:
    """Explain why a pool does or does not grow or shrink."""
    return await call.read(lambda state: explain.why_pool(state, nodes.find_pool(state, call.path("pool"))))


@routes.add("GET", "/pools/{pool}/scaling")
async def scaling(call: Call) -> Scaling | None:
    """Get a pool's scaling settings.

    It is for admins, since a provider's settings may hold secrets.
    """
    return await call.read(lambda state: nodes.find_pool(state, call.path("pool")).scaling)


@routes.add("POST", "/rebalance")
async def start_rebalance(call: Call) -> Annotated[object, list[MoveView]]:
    """Move tasks to restore the spread, or to make room.

    It returns once the moves are stored. They are then made within each service's disruption budget.
    """
    body = await call.body(RebalanceRequest)
    writer, survey = call.server.writer, await call.read(Survey)

    def follow(plan: Plan) -> None:
        survey.follow(plan.changes)

    writer.on_commit.append(follow)
    try:
        await catch_up(writer, survey)
        picture, scope = await call.read(lambda state: rebalance.question(state, body, survey))
    finally:
        writer.on_commit.remove(follow)
    proposals = await asyncio.to_thread(rebalancing.propose, picture, scope)
    finish = partial(rebalance.answer, proposals=proposals, dry_run=body.dry_run)
    return await (call.read(finish) if body.dry_run else call.write(finish))
