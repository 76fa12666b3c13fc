"""The cluster's network, service discovery, and `orlop doctor`."""

import asyncio
import time
from typing import Any

import msgspec

from orlop.control import discovery, doctor, network, nodes
from orlop.model.errors import Invalid, OrlopError
from orlop.model.records import Token
from orlop.model.views import Check, Diagnosis, DiscoveryTokenRequest, NetworkChange, NetworkView, NewToken
from orlop.model.wire import Examination, Examine
from orlop.server import tokens
from orlop.server.routing import Call, Routes

routes = Routes()

_EXAMINATIONS_AT_ONCE = 100
_EXAMINATION_S = 45


@routes.add("GET", "/network", role="viewer")
async def show_network(call: Call) -> NetworkView:
    """Get the network's settings, subnets and addresses."""
    return await call.read(network.network_view)


@routes.add("PATCH", "/network")
async def change_network(call: Call) -> msgspec.Raw:
    """Change the network's settings."""
    change = await call.body(NetworkChange)
    return await call.write(lambda state: network.change_network(state, change))


@routes.add("POST", "/discovery-tokens")
async def make_discovery_token(call: Call) -> NewToken:
    """Make a token for Traefik or Prometheus."""
    body = await call.body(DiscoveryTokenRequest)
    token = Token("", "discovery", call.token.name, tokens.expiry(body.ttl_s))
    return await tokens.issue_once(call, token)


@routes.add("GET", "/discovery/traefik", role="discovery")
async def for_traefik(call: Call) -> dict[str, Any]:
    """Get routes for Traefik's HTTP provider."""
    via_nodes = _via_nodes(call)
    return await call.read(lambda state: discovery.for_traefik(state, via_nodes=via_nodes).document)


@routes.add("GET", "/discovery/prometheus", role="discovery")
async def for_prometheus(call: Call) -> list[dict[str, Any]]:
    """Get targets for Prometheus's HTTP discovery."""
    via_nodes = _via_nodes(call)
    return await call.read(lambda state: discovery.for_prometheus(state, via_nodes=via_nodes))


@routes.add("GET", "/doctor")
async def examine(call: Call) -> list[Diagnosis]:
    """Have nodes check themselves, as `orlop doctor` does."""
    wanted = list(dict.fromkeys(call.request.query.getall("node", [])))
    found = await call.read(
        lambda state: [
            Diagnosis(name, doctor.check_node(state, nodes.find_node(state, name)))
            for name in wanted or sorted(state.nodes)
        ]
    )
    turns = asyncio.Semaphore(_EXAMINATIONS_AT_ONCE)

    async def complete(diagnosis: Diagnosis) -> None:
        async with turns:
            diagnosis.checks.extend(await _ask(call, diagnosis.node))

    await asyncio.gather(*map(complete, found))
    general = await call.read(doctor.check_cluster)
    return [Diagnosis("", general), *found] if general else found


async def _ask(call: Call, node: str) -> list[Check]:
    asked_at = time.time()
    try:
        async with asyncio.timeout(_EXAMINATION_S):
            answer = msgspec.json.decode(await call.server.channels.ask(node, Examine()), type=Examination)
    except OrlopError as error:
        return [Check("agent", "fault", error.message, error.hint)]
    except (TimeoutError, msgspec.DecodeError):
        return [Check("agent", "fault", "it gave no answer that could be used", "See its log.")]
    clock = doctor.check_clock(asked_at, answer.began_at, answer.began_at + answer.took_s, time.time())
    return [clock, *answer.checks]


def _via_nodes(call: Call) -> bool:
    if call.text("via") not in ("", "nodes"):
        raise Invalid("via must be nodes, or be left out")
    return bool(call.text("via"))
