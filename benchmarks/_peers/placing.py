"""The work that needs no real node. Each function is one run, on a scheduler that has just been started."""

import asyncio
import statistics
import time
from pathlib import Path

from benchmarks._peers.orlop import Orlop
from benchmarks._peers.scheduler import Scheduler, cpu_s, pss_mib, until

Figures = dict[str, float]

_SETTLE_S = 3  # For the work that taking on the nodes has left.


async def rate(scheduler: Scheduler, nodes: int, services: int, replicas: int) -> Figures:
    await scheduler.start(nodes)
    await asyncio.sleep(_SETTLE_S)
    family = scheduler.family()
    cpu_before_s, began = cpu_s(family), time.perf_counter()
    await scheduler.submit({f"s{number}": replicas for number in range(services)})
    took_s, used_s = time.perf_counter() - began, cpu_s(family) - cpu_before_s
    figures = {"tasks a second": services * replicas / took_s, "CPU s": used_s, "MiB": pss_mib(family)}
    assert await scheduler.count_placed() == services * replicas
    if isinstance(
        scheduler, Orlop
    ):  # The peers have no agents to tell, and Orlop tells most of its afterwards.
        await until(scheduler.all_run, 0.2)
        figures["s until agents report all running"] = time.perf_counter() - began
    return figures


async def latency(scheduler: Scheduler, nodes: int = 1_000, tries: int = 200) -> Figures:
    await scheduler.start(nodes)
    await asyncio.sleep(_SETTLE_S)
    family, times_ms = scheduler.family(), []
    cpu_before_s = cpu_s(family)
    for number in range(tries):
        began = time.perf_counter()
        await scheduler.submit({f"s{number}": 1})
        times_ms.append((time.perf_counter() - began) * 1000)
        await asyncio.sleep(0.02)  # Each finds the scheduler idle.
    figures = {
        "ms": statistics.median(times_ms),
        "CPU s": cpu_s(family) - cpu_before_s,
        "MiB": pss_mib(family),
    }
    assert await scheduler.count_placed() == tries
    return figures


async def scale(orlop: Orlop) -> Figures:
    figures = await rate(orlop, 5_000, 1_000, 100)
    peak_mib, began = _peak_mib(orlop), time.perf_counter()
    before = await orlop.call("GET", "/v1/events")
    await orlop.restart()
    figures["s until all agents are back"] = time.perf_counter() - began
    await asyncio.sleep(20)  # Longer than it takes to give a node up.
    await until(orlop.all_run, 1)
    events = {event["id"]: event for event in before + await orlop.call("GET", "/v1/events")}
    for kind in ("suspect", "lost"):
        figures[f"nodes {kind}"] = len({event["node"] for event in events.values() if event["kind"] == kind})
    return figures | {"MiB": max(peak_mib, _peak_mib(orlop))}


def _peak_mib(orlop: Orlop) -> float:
    """The most that was ever resident, which is no less than the PSS."""
    status = Path(f"/proc/{orlop.processes[-1].pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
