"""Measures what tasks use."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import psutil
import structlog

from orlop.agent.drivers.base import Driver
from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.memory import LocalTask
from orlop.agent.supervisor import Supervisor
from orlop.model.errors import OrlopError
from orlop.model.node import Usage
from orlop.model.status import TaskState

SAMPLE_S = 3.0  # For services that autoscale.
MEASURE_S = 10.0  # For all tasks.
_AT_ONCE = 4  # So that measuring does not keep the engine from starting tasks.
_TIMEOUT_S = 10.0

Counters = tuple[float, int]  # Seconds of CPU so far, and bytes of memory now.
Reading = tuple[float, Counters]  # With its time.


class Sampler:
    def __init__(
        self, supervisor: Supervisor, drivers: Mapping[str, Driver], *, only_autoscaled: bool
    ) -> None:
        self._supervisor, self._drivers, self._only_autoscaled = supervisor, drivers, only_autoscaled
        self._last: dict[tuple[str, int], tuple[float, float]] = {}  # By attempt: the time, and CPU by then.
        self._asking = asyncio.Semaphore(_AT_ONCE)

    async def sample(self) -> dict[str, Usage]:
        """CPU use is a rate, so a task is in it from its second time on."""
        tasks = [
            task
            for task in self._supervisor.tasks.values()
            if task.status.state is TaskState.RUNNING
            # One that a driver found, and that no order has named, has no spec.
            and (not self._only_autoscaled or ((spec := self._supervisor.spec(task)) and spec.autoscale))
        ]
        attempts = {task.id: (task.id, task.status.attempt) for task in tasks}
        before, self._last, usage = self._last, {}, {}
        for task_id, (now, (cpu_s, memory_bytes)) in (await self._read(tasks)).items():
            self._last[attempts[task_id]] = now, cpu_s
            if last := before.get(attempts[task_id]):
                usage[task_id] = Usage(round(max(0, cpu_s - last[1]) / (now - last[0]), 4), memory_bytes)
        return usage

    async def _read(self, tasks: list[LocalTask]) -> dict[str, Reading]:
        readings, pids, asks = dict[str, Reading](), {}, []

        async def ask(driver: DockerDriver, task_id: str) -> None:
            with suppress(OrlopError, TimeoutError):  # It may have just ended.
                async with self._asking, asyncio.timeout(_TIMEOUT_S):
                    if counters := await driver.counters(task_id):
                        readings[task_id] = time.monotonic(), counters

        for task in tasks:
            if isinstance(driver := self._drivers.get(task.driver), DockerDriver):
                asks.append(ask(driver, task.id))
            elif task.status.pid:
                pids[task.id] = task.status.pid
        # A figure that cannot be had is no reason for the agent to end, and leave its tasks untended.
        if faults := [fault for fault in await asyncio.gather(*asks, return_exceptions=True) if fault]:
            structlog.get_logger().warning("a task could not be measured", cause=repr(faults[0]))
        return readings | (await asyncio.to_thread(_of_processes, pids) if pids else {})


def _of_processes(pids: Mapping[str, int]) -> dict[str, Reading]:
    """The machine's processes are listed once for all: psutil's `children` would do that for each task."""
    alive, children = {}, defaultdict[int, list[psutil.Process]](list)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            alive[pid] = process = psutil.Process(pid)
            children[process.ppid()].append(process)
    return {
        task_id: (time.monotonic(), _of_family(alive[pid], children))
        for task_id, pid in pids.items()
        if pid in alive
    }


def _of_family(root: psutil.Process, children: dict[int, list[psutil.Process]]) -> Counters:
    """A child that has ended counts on in its parent's time."""
    family, cpu_s, memory_bytes = [root], 0.0, 0
    for process in family:
        family += children.pop(process.pid, ())
        with suppress(psutil.Error), process.oneshot():
            times = process.cpu_times()
            cpu_s += times.user + times.system + times.children_user + times.children_system
            memory_bytes += process.memory_info().rss
    return cpu_s, memory_bytes
