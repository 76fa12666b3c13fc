"""Keeps the history of pools' costs up to date."""

import asyncio

from orlop.control import costs
from orlop.control.core import Plan
from orlop.model.errors import Unavailable
from orlop.model.records import Machine, Pool
from orlop.server.context import Context

_PAUSE_S = 2.0  # Machines come in bursts, and each point rewrites its pool's record.


async def track_costs(server: Context) -> None:
    stirred = asyncio.Event()

    def note(plan: Plan) -> None:
        if any(change.kind is Machine or change.kind is Pool for change in plan.changes):
            stirred.set()

    server.writer.on_commit.append(note)
    while True:
        stirred.clear()
        try:
            await server.writer.write(costs.note_changes)
        except Unavailable:
            stirred.set()
        await asyncio.sleep(_PAUSE_S)
        await stirred.wait()
