"""Mesos frameworks, and their tokens."""

import msgspec

from orlop.control.frameworks import registry
from orlop.control.users import find_user
from orlop.model.errors import Invalid
from orlop.model.frameworks import FrameworkTokenRequest, FrameworkView
from orlop.model.records import Token
from orlop.model.views import NewToken
from orlop.server import tokens
from orlop.server.routing import Call, Routes

routes = Routes()


@routes.add("GET", "/frameworks", role="viewer")
async def list_frameworks(call: Call) -> list[FrameworkView]:
    """List Mesos frameworks."""
    return await call.read(registry.framework_views)


@routes.add("DELETE", "/frameworks/{framework}")
async def remove_framework(call: Call) -> msgspec.Raw:
    """Remove a framework and its tasks."""
    return await call.write(
        lambda state: registry.remove(state, call.path("framework"), "an admin removed it")
    )


@routes.add("POST", "/framework-tokens")
async def make_framework_token(call: Call) -> NewToken:
    """Make a token for a framework."""
    body = await call.body(FrameworkTokenRequest)
    user = await call.read(lambda state: find_user(state, body.user))
    if user.role == "viewer":
        raise Invalid(f"{user.id} is a viewer, and may run nothing", "Name a deployer or an admin.")
    token = Token("", "framework", user.id, tokens.expiry(body.ttl_s))
    return await tokens.issue_once(call, token)
