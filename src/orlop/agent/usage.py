"""Measures what the tasks of autoscaled services use."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from orlop.agent.drivers.base import Driver
from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.memory import LocalTask
from orlop.agent.supervisor import Supervisor
from orlop.model.errors import OrlopError
from orlop.model.node import Usage
from orlop.model.status import TaskState

SAMPLE_S = 3.0
_TIMEOUT_S = 10.0

Counters = tuple[float, int]  # Seconds of CPU so far, and bytes of memory now.


class Sampler:
    def __init__(self, supervisor: Supervisor, drivers: Mapping[str, Driver]) -> None:
        self._supervisor, self._drivers = supervisor, drivers
        self._last: dict[tuple[str, int], tuple[float, float]] = {}  # By attempt: the time, and CPU by then.

    async def sample(self) -> dict[str, Usage]:
        """CPU use is a rate, so a task is in it from its second time on."""
        bundles = self._supervisor.bundles
        tasks = [
            task
            for task in self._supervisor.tasks.values()
            if task.status.state is TaskState.RUNNING and bundles[task.revision].spec.autoscale
        ]
        before, self._last, usage = self._last, {}, {}
        for task, reading in zip(tasks, await asyncio.gather(*map(self._read, tasks)), strict=True):
            if reading:
                now, (cpu_s, memory_bytes) = reading
                attempt = (task.id, task.status.attempt)
                self._last[attempt] = now, cpu_s
                if last := before.get(attempt):
                    usage[task.id] = Usage(round(max(0, cpu_s - last[1]) / (now - last[0]), 4), memory_bytes)
        return usage

    async def _read(self, task: LocalTask) -> tuple[float, Counters] | None:
        driver, counters = self._drivers.get(task.driver), None
        with suppress(OrlopError, psutil.Error, TimeoutError):  # It may have just ended.
            async with asyncio.timeout(_TIMEOUT_S):
                if isinstance(driver, DockerDriver):
                    counters = await driver.counters(task.id)
                elif task.status.pid:
                    counters = await asyncio.to_thread(_of_processes, task.status.pid)
        return counters and (time.monotonic(), counters)


def _of_processes(pid: int) -> Counters:
    """A child that has ended counts on in its parent's time."""
    root, cpu_s, memory_bytes = psutil.Process(pid), 0.0, 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess), process.oneshot():
            times = process.cpu_times()
            cpu_s += times.user + times.system + times.children_user + times.children_system
            memory_bytes += process.memory_info().rss
    return cpu_s, memory_bytes
