"""Health, readiness and metrics. Each server answers these for itself, whether or not it leads."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Literal, Protocol

import aiohttp
import msgspec
import structlog
from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from orlop.control.core import Plan
from orlop.control.costs import pool_costs
from orlop.control.views import event_view
from orlop.model.costs import PoolCost
from orlop.model.errors import Unauthorized, Unavailable
from orlop.model.overview import Health
from orlop.model.records import Event
from orlop.server import access, meters
from orlop.server.context import Context
from orlop.server.metrics import cluster_metrics, gauge
from orlop.server.peers import Peers

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PATIENCE_S = 3.0  # Well within the 10 s that Prometheus allows a scrape.
_MOST_REMEMBERED = 100

log = structlog.get_logger()


class Standing(Protocol):
    """How this server stands just now."""

    role: Literal["leader", "standby"]

    def trouble(self) -> str:
        """Why it should be sent no requests, in words that anybody may read."""

    async def admit(self, request: web.Request) -> None:
        """Raises unless the request has a user's token."""

    async def metrics(self) -> Iterable[Metric]:
        """Those beyond the process's own. They are worked out lazily, off the event loop."""


def add_monitoring(app: web.Application, standing: Standing) -> None:
    one_at_a_time = asyncio.Lock()

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(Health(standing.role)), content_type="application/json")

    async def readyz(request: web.Request) -> web.Response:
        if trouble := standing.trouble():
            raise Unavailable(trouble, "The server's log has the cause.")
        return await healthz(request)

    async def metrics(request: web.Request) -> web.Response:
        await standing.admit(request)
        own = [
            gauge("leader", "1 if this server leads.", (), {(): standing.role == "leader"}),
            gauge("ready", "1 if /readyz answers 200.", (), {(): not standing.trouble()}),
        ]
        async with one_at_a_time:
            body = await asyncio.to_thread(generate_latest, _Scrape(own, await standing.metrics()))
        response = web.Response(body=body, headers={"Content-Type": METRICS_TYPE})
        response.enable_compression()
        return response

    for handler in (healthz, readyz, metrics):
        app.router.add_get(f"/{handler.__name__}", handler)


class _Scrape:
    def __init__(self, *parts: Iterable[Metric]) -> None:
        self._parts = parts

    def collect(self) -> Iterator[Metric]:
        for part in (*self._parts, meters.REGISTRY.collect()):
            yield from part


class Leading:
    """None of this waits for long on the writer: a stuck store is just when it is needed."""

    role: Literal["leader", "standby"] = "leader"

    def __init__(self, server: Context) -> None:
        self._server = server
        self._costs: list[PoolCost] = []

    def trouble(self) -> str:
        return self._server.writer.trouble

    async def admit(self, request: web.Request) -> None:
        # The state may be one commit ahead, which could only refuse a token a moment early.
        access.authorize(self._server.writer.control.state, access.token_id_of(request), "viewer")

    async def metrics(self) -> Iterable[Metric]:
        server = self._server
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_PATIENCE_S):
                await server.survey.refresh()
                await server.usage.sums()
                self._costs = await server.writer.read(pool_costs)
        own = [
            gauge(
                "epoch",
                "It rises each time that a server takes the lead.",
                (),
                {(): server.writer.control.epoch},
            ),
            gauge("servers_running", "Servers that are up.", (), {(): len(server.peers.running) or 1}),
            gauge("agents_connected", "Agents with a stream open.", (), {(): len(server.agents.links)}),
            gauge("writes_waiting", "Writes that wait for the next commit.", (), {(): server.writer.waiting}),
        ]
        # Figures for half of the nodes would look like the loss of the rest.
        if not server.survey.is_whole:
            return own
        return chain(own, cluster_metrics(server.survey.rows(), server.usage.latest, self._costs))


class StandingBy:
    role: Literal["leader", "standby"] = "standby"

    def __init__(self, peers: Peers, trouble: Callable[[], str]) -> None:
        self._peers = peers
        self.trouble = trouble
        self._admitted: dict[str, None] = {}

    async def admit(self, request: web.Request) -> None:
        """Only the leader knows the tokens. While it cannot be asked, its last word on each stands."""
        token_id, status = access.token_id_of(request), await self._ask_leader(request)
        if status == 200:
            self._admitted = dict.fromkeys([*self._admitted, token_id][-_MOST_REMEMBERED:])
        elif status in (401, 403):
            self._admitted.pop(token_id, None)
            raise Unauthorized("the leader does not take this token for a user's")
        elif token_id not in self._admitted:
            raise Unavailable("the leader cannot be asked about this token", "Try again shortly.")

    async def _ask_leader(self, request: web.Request) -> int | None:
        peers, headers = self._peers, {"Authorization": request.headers["Authorization"]}
        if peers.leader in ("", peers.own.address):
            return None
        with suppress(aiohttp.ClientError, OSError):
            async with (
                asyncio.timeout(_PATIENCE_S),
                peers.request("GET", peers.leader, "/v1/me", headers=headers) as answer,
            ):
                return int(answer.status)
        return None

    async def metrics(self) -> Iterable[Metric]:
        return ()


async def keep_watch(server: Context) -> None:
    def count_events(plan: Plan) -> None:
        events = [event for kind, _, _, event in plan.changes if kind is Event and event]
        for kind, count in Counter(event.kind for event in events).items():
            meters.EVENTS.labels(kind).inc(count)
        for event in events if log.is_enabled_for(logging.DEBUG) else ():
            log.debug("event", **msgspec.structs.asdict(event_view(event)))

    server.writer.on_commit.append(count_events)
    await meters.measure_lag()
