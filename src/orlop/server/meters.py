"""What a server's process counts and times. These run on from one term to the next."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import structlog
from aiohttp import web
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from orlop import __version__

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_FEW_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5)
_PULSE_S = 0.25

log = structlog.get_logger()

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
Gauge("orlop_build_info", "The server's version.", ["version"], registry=REGISTRY).labels(__version__).set(1)


def _counter(name: str, about: str, *labels: str) -> Counter:
    return Counter(f"orlop_{name}", about, labels, registry=REGISTRY)


def _timer(name: str, about: str, *labels: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
    return Histogram(f"orlop_{name}_seconds", about, labels, registry=REGISTRY, buckets=buckets)


PLANS = _timer("plan", "Time taken to decide on a batch of changes.")
COMMITS = _timer("commit", "Time taken to make a batch of changes durable.")
FAILED_COMMITS = _counter("commit_failures", "Commits that failed, or whose outcome was unknown.")
EVENTS = _counter("events", "Events recorded, by kind.", "kind")
_LAG = _timer("loop_lag", "How late the leader's event loop runs. Heartbeats wait as long.")
_REQUESTS = _counter("http_requests", "Requests answered.", "method", "route", "status")
_ANSWERS = _timer(
    "http_request", "Time to answer, without streams and waits.", "method", "route", buckets=_FEW_SECONDS
)


@cache
def _series(metric: Counter | Histogram, *labels: object) -> Any:
    return metric.labels(*labels)


@web.middleware
async def measure_requests(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    began = time.monotonic()
    response = await handler(request)
    took_s, resource = time.monotonic() - began, request.match_info.route.resource
    # Callers choose paths and methods, and must not be able to make series with them.
    method, route = (request.method, resource.canonical) if resource else ("", "other")
    _series(_REQUESTS, method, route, response.status).inc()
    if isinstance(response, web.Response) and "wait" not in request.query:
        _series(_ANSWERS, method, route).observe(took_s)
    log.debug("request", method=request.method, path=request.path, status=response.status, s=round(took_s, 4))
    return response


async def measure_lag() -> None:
    while True:
        due = time.monotonic() + _PULSE_S
        await asyncio.sleep(_PULSE_S)
        _LAG.observe(max(0, time.monotonic() - due))
