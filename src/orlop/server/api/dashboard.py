"""What the dashboard and `orlop top` need beyond the other routes."""

import asyncio
import gzip
from typing import Annotated

import msgspec
from aiohttp import hdrs, web

from orlop.control import costs, sign_ins, users
from orlop.control.state import State
from orlop.model.costs import PoolCost
from orlop.model.errors import Invalid
from orlop.model.overview import ClusterUse, Overview, Session, TaskUse
from orlop.model.views import NewToken
from orlop.pki.tokens import Ticket, hash_secret, new_secret
from orlop.server.routing import Call, Routes
from orlop.server.usage import Choice

routes = Routes()

_WORTH_COMPRESSING_BYTES = 2**14
_MOST_TASKS = 1_000


@routes.add("GET", "/overview", role="viewer")
async def overview(call: Call) -> Annotated[web.Response, Overview]:
    """List pools, nodes and services, or those that have changed since a cursor."""
    await call.server.survey.refresh()
    return await _compressed(call, call.server.survey.since(call.text("cursor")))


@routes.add("GET", "/usage", role="viewer")
async def usage(call: Call) -> Annotated[web.Response, ClusterUse]:
    """Get what tasks use, summed by node and by service."""
    return await _compressed(call, await call.server.usage.sums())


@routes.add("GET", "/usage/tasks", role="viewer")
async def task_usage(call: Call) -> list[TaskUse]:
    """List what tasks use, the busiest first.

    At most 1,000 are listed.
    """
    sort, limit = call.text("sort") or "cpu", call.number("limit")
    if sort not in ("cpu", "memory"):
        raise Invalid("sort must be cpu or memory")
    choice = Choice(call.text("app"), call.text("service"), call.text("node"))
    return await call.server.usage.busiest(
        choice, sort, min(_MOST_TASKS, int(_MOST_TASKS if limit is None else limit))
    )


@routes.add("GET", "/costs", role="viewer")
async def list_costs(call: Call) -> list[PoolCost]:
    """List the pools that have a provider, with their machines and costs."""
    return await call.read(costs.pool_costs)


async def _compressed(call: Call, answer: object) -> web.Response:
    body, headers = msgspec.json.encode(answer), {}
    if len(body) > _WORTH_COMPRESSING_BYTES and "gzip" in call.request.headers.get(hdrs.ACCEPT_ENCODING, ""):
        body, headers = await asyncio.to_thread(gzip.compress, body, 1), {"Content-Encoding": "gzip"}
    return web.Response(body=body, content_type="application/json", headers=headers)


@routes.add("POST", "/sign-ins", role="viewer")
async def begin_sign_in(call: Call) -> NewToken:
    """Make a code that signs a browser in, once."""
    secret = new_secret()

    def begin(state: State) -> NewToken:
        call.authorize(state)
        code = sign_ins.begin(state, call.token, hash_secret(secret))
        return NewToken(str(Ticket(secret)), code.expires_at)

    # Not through `call.write`, whose receipt would put the secret in the store.
    return await call.server.writer.write(begin, call.token.name)


@routes.add("POST", "/sign-ins/session", role="sign-in")
async def finish_sign_in(call: Call) -> Session:
    """Trade a sign-in code for a session."""
    secret = new_secret()

    def finish(state: State) -> Session:
        call.authorize(state)
        session = sign_ins.finish(state, call.token, hash_secret(secret))
        return Session(users.shown_id(session), str(Ticket(secret)), session.expires_at)

    return await call.server.writer.write(finish, call.token.name)
