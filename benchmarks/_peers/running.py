"""Real processes and real containers. Starts are timed by the kernel and by the engine."""

import asyncio
import os
import signal
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiodocker
import psutil

from benchmarks._peers.nomad import Nomad
from benchmarks._peers.orlop import Orlop
from benchmarks._peers.placing import Figures
from benchmarks._peers.scheduler import cpu_s, each, pss_mib
from orlop.client import AppSpec, Client, Deployment, Network, ServiceSpec, TaskSpec
from tests.lab import Image, Lab
from tests.lab.cluster import Cluster

NETWORK = "run_default"

_COMMAND = ["/bin/sleep", "86400"]
_IMAGE = "sleeper:1"
_KILLS = 5
_STEADY_S = 11  # Orlop backs off from a task that keeps dying, and forgets that after 10 s.

Start = Callable[[int], Awaitable[object]]


async def processes(scheduler: Orlop | Nomad, count: int = 200) -> Figures:
    await scheduler.start_node()
    await asyncio.sleep(2)
    cpu_before_s, began = cpu_s(scheduler.family()), time.clock_gettime(time.CLOCK_BOOTTIME)
    await scheduler.run(_COMMAND, count)
    async with asyncio.timeout(120):
        while len(tasks := list(filter(_is_task, family := scheduler.family()))) < count:
            await asyncio.sleep(1)
    own = [process for process in family if process not in tasks]
    return {
        "s": max(map(_started_at, tasks)) - began,
        "CPU s": cpu_s(own) - cpu_before_s,
        "MiB": pss_mib(own),
    }


def _is_task(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.cmdline() == _COMMAND
    return False


def _started_at(process: psutil.Process) -> float:
    ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[19]
    return int(ticks) / os.sysconf("SC_CLK_TCK")


async def containers(side: str, network: str, count: int = 50) -> Figures:
    """Without a `network` they are on the engine's default bridge, where it sets up no DNS for them."""
    async with _engine(side, network) as (lab, start, starts):
        others = [psutil.Process(pid) for pid in lab.hosts[0].pids() | lab.hub.pids()]
        cpu_before_s, began = cpu_s(others), time.time()
        await start(count)
        times = [await anext(starts) for _ in range(count)]
        return {"s": max(times)[0] - began, "CPU s": cpu_s(others) - cpu_before_s, "MiB": pss_mib(others)}


async def recovery(side: str) -> Figures:
    async with _engine(side, "" if side == "Swarm" else NETWORK) as (lab, start, starts):
        await start(1)
        (_, container), times_s = await anext(starts), []
        for _ in range(_KILLS):
            await asyncio.sleep(_STEADY_S)
            pid, began = lab.hosts[0].inspect(container)["State"]["Pid"], time.time()
            os.kill(pid, signal.SIGKILL)
            started_at, container = await anext(starts)
            times_s.append(started_at - began)
        return {"s": statistics.median(times_s)}


@asynccontextmanager
async def _engine(
    side: str, network: str
) -> AsyncIterator[tuple[Lab, Start, AsyncIterator[tuple[float, str]]]]:
    """A new engine that has the image, a way to start containers there, and when each container starts."""
    with Lab(1, registry=False) as lab:
        (host,) = lab.hosts
        host.load(Image(_IMAGE))
        async with (
            aiodocker.Docker(f"unix://{host.socket}") as engine,
            _SIDES[side](lab, engine, network) as start,
        ):
            events = engine.events.subscribe(filters='{"event": ["start"], "type": ["container"]}')
            await asyncio.sleep(2)
            yield lab, start, _starts(events)


async def _starts(events: aiodocker.channel.ChannelSubscriber) -> AsyncIterator[tuple[float, str]]:
    while event := await asyncio.wait_for(events.get(), 300):
        yield event["timeNano"] / 1e9, event["Actor"]["ID"]


@asynccontextmanager
async def _bare(lab: Lab, engine: aiodocker.Docker, network: str) -> AsyncIterator[Start]:
    if network:
        await engine.networks.create({"Name": network})
    config = {"Image": _IMAGE, "Cmd": _COMMAND, "HostConfig": {"NetworkMode": network or "bridge"}}

    async def run(_: int) -> None:
        await (await engine.containers.create(config)).start()

    yield lambda count: each(run, range(count))


@asynccontextmanager
async def _swarm(lab: Lab, engine: aiodocker.Docker, network: str) -> AsyncIterator[Start]:
    lab.hosts[0].docker("swarm", "init", "--advertise-addr", lab.hosts[0].address)
    task = {"ContainerSpec": {"Image": _IMAGE, "Command": _COMMAND}, "RestartPolicy": {"Delay": 0}}
    if network:
        lab.hosts[0].docker("network", "create", "--driver", "overlay", network)
        task["Networks"] = [{"Target": network}]
    yield lambda count: engine.services.create(task, name="web", mode={"Replicated": {"Replicas": count}})


@asynccontextmanager
async def _orlop(lab: Lab, engine: aiodocker.Docker, network: str) -> AsyncIterator[Start]:
    with Cluster(lab) as cluster:
        client = Client(token=cluster.environment()["ORLOP_TOKEN"])
        where = {"networks": (Network(network),)} if network else {"network_mode": "bridge"}
        task = TaskSpec(image=_IMAGE, command=tuple(_COMMAND), **where)

        def deploy(count: int) -> None:
            client.deploy(Deployment(AppSpec("run", (ServiceSpec("web", task, replicas=count),))))

        yield lambda count: asyncio.to_thread(lab.hub.call, deploy, count)


_SIDES = {"Engine API": _bare, "Swarm": _swarm, "Orlop": _orlop}
