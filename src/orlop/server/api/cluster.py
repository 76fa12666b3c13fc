"""The cluster as a whole, its events, and the description of this API."""

import asyncio
from functools import cache
from typing import Annotated, Any

import msgspec

from orlop import __version__
from orlop.control.state import State
from orlop.control.views import event_view
from orlop.model.views import ClusterView, EventView
from orlop.server.openapi import build_document
from orlop.server.routing import Call, Routes
from orlop.server.watch import EVENTS

routes = Routes()


@routes.add("GET", "/cluster", role="viewer")
async def cluster(call: Call) -> ClusterView:
    """Get the cluster's id and version."""
    return await call.read(
        lambda state: ClusterView(state.cluster.id, __version__, call.server.local, len(state.nodes))
    )


@routes.add("GET", "/events", role="viewer")
async def events(call: Call) -> list[EventView]:
    """List events.

    The latest `limit` events, or all that follow the event `after`, waiting `wait` seconds for one.
    """
    after, limit = call.text("after"), call.number("limit")
    kinds = call.request.query.getall("kind", [])
    wanted = {"app": call.text("app"), "service": call.text("service"), "node": call.text("node")}

    def find(state: State) -> tuple[int, list[EventView]]:
        found = [event for event in state.events.values() if event.id > after]
        for field, value in wanted.items():
            found = [event for event in found if getattr(event, field) == value] if value else found
        found = [event for event in found if event.kind in kinds] if kinds else found
        found.sort(key=lambda event: event.id)
        shown = found if limit is None else found[max(0, len(found) - int(limit)) :]
        return call.server.writer.control.sequence, [event_view(event) for event in shown]

    version, found = await call.read(find)
    if not found and (wait_s := call.number("wait")):
        await call.server.watch.changed(EVENTS, version, min(wait_s, 60))
        _, found = await call.read(find)
    return found


@routes.add("GET", "/openapi.json", role="viewer")
async def openapi(call: Call) -> Annotated[msgspec.Raw, dict[str, Any]]:
    """Get this document."""
    return await asyncio.to_thread(_document)


@cache
def _document() -> msgspec.Raw:
    from orlop.server.api import ROUTES  # Which this module's own are among.

    return msgspec.Raw(msgspec.json.encode(build_document(ROUTES)))
