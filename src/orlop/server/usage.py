"""What tasks use, as their agents last measured it. Nothing is stored, or summed until somebody asks."""

import asyncio
import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from orlop.control.state import State
from orlop.model.node import Usage
from orlop.model.overview import ClusterUse, TaskUse, Use
from orlop.model.records import Task
from orlop.server.slices import in_slices
from orlop.server.writer import Writer

_FRESH_S = 3.0
_LARGEST = 2**60


class Choice(NamedTuple):
    """An empty field takes in all."""

    app: str = ""
    service: str = ""
    node: str = ""

    def takes(self, task: Task) -> bool:
        app, _, name = task.service.partition("/")
        return self.app in ("", app) and self.service in ("", name)


class UsageReader:
    def __init__(self, writer: Writer, by_node: Mapping[str, Mapping[str, Usage]]) -> None:
        self._writer = writer
        self._by_node = by_node
        self._lock = asyncio.Lock()
        self._summed_at = -_FRESH_S
        self.latest = ClusterUse({}, {})

    async def sums(self) -> ClusterUse:
        """Shared by all who ask within a few seconds."""
        async with self._lock:
            if time.monotonic() - self._summed_at >= _FRESH_S:
                self.latest, self._summed_at = await self._sum(), time.monotonic()
        return self.latest

    async def busiest(self, choice: Choice, sort: str, limit: int) -> list[TaskUse]:
        best: list[tuple[float, int, str, Usage]] = []

        def consider(task: Task, usage: Usage) -> None:
            if choice.takes(task):
                entry = (usage.cpu if sort == "cpu" else 0, usage.memory_bytes, task.id, usage)
                (heapq.heappush if len(best) < limit else heapq.heappushpop)(best, entry)

        def describe(state: State) -> list[TaskUse]:
            found = sorted(best, reverse=True)
            return [
                _task_use(state, state.tasks[key], usage) for _, _, key, usage in found if key in state.tasks
            ]

        await self._visit(await self._writer.read(lambda state: self._nodes_of(state, choice)), consider)
        return await self._writer.read(describe)

    def _nodes_of(self, state: State, choice: Choice) -> list[str]:
        if choice.app and choice.service and not choice.node:
            return list({task.node for task in state.tasks_of[f"{choice.app}/{choice.service}"]})
        return [choice.node] if choice.node else list(self._by_node)

    async def _sum(self) -> ClusterUse:
        nodes, services = (defaultdict[str, list[float]](lambda: [0, 0]) for _ in range(2))

        def add(task: Task, usage: Usage) -> None:
            for total in (nodes[task.node], services[task.service]):
                total[0] += usage.cpu
                total[1] += usage.memory_bytes

        await self._visit(list(self._by_node), add)
        return ClusterUse(_as_use(nodes), _as_use(services))

    async def _visit(self, nodes: list[str], visit: Callable[[Task, Usage], None]) -> None:
        def visit_node(state: State, node: str) -> None:
            for task, usage in self._measured(state, node):
                visit(task, usage)

        await in_slices(self._writer, nodes, visit_node)

    def _measured(self, state: State, node: str) -> Iterator[tuple[Task, Usage]]:
        """An agent speaks only for its own tasks."""
        measured = self._by_node.get(node, {})
        for task in state.tasks_on[node] if measured else ():
            usage = measured.get(task.id)
            if (
                usage
                and not task.finished
                and 0 <= usage.cpu < _LARGEST
                and 0 <= usage.memory_bytes < _LARGEST
            ):
                yield task, usage


def _as_use(totals: Mapping[str, list[float]]) -> dict[str, Use]:
    return {key: Use(round(cpu, 3), int(memory)) for key, (cpu, memory) in totals.items()}


def _task_use(state: State, task: Task, usage: Usage) -> TaskUse:
    app, _, name = task.service.partition("/")
    reserved = task.reserved or state.spec(task).task.reservations
    return TaskUse(task.id, app, name, task.slot, task.node, Use(usage.cpu, usage.memory_bytes), reserved)
