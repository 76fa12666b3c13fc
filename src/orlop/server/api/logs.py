"""Logs, gathered from whichever nodes have the tasks, as lines of JSON."""

import asyncio
import time
from typing import Annotated

import msgspec
from aiohttp import web

from orlop.control import apps, views
from orlop.control.state import State
from orlop.model.errors import Invalid, NotFound, OrlopError
from orlop.model.records import Intent, Task
from orlop.model.views import LogLine
from orlop.model.wire import Frame, LogEntry, ReadLogs
from orlop.server.groups import request_group
from orlop.server.routing import Call, Routes, Streams

routes = Routes()

_MOST_NODES = 1_000
_LOOK_AGAIN_S = 1.0
_ENTRIES = msgspec.msgpack.Decoder(list[LogEntry])
_LINES = msgspec.json.Encoder()


@routes.add("GET", "/apps/{app}/logs", role="viewer")
async def logs(call: Call) -> Annotated[web.StreamResponse, Streams("application/x-ndjson", item=LogLine)]:
    """Read tasks' output."""
    return await _Reader(call).run()


class _Reader:
    """Following takes in tasks as they appear, rides out restarts, and ends when no more can come."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._follow = call.flag("follow")
        self._tail = None if (tail := call.number("tail")) is None else int(tail)
        self._since_ns = min(int((call.number("since") or 0) * 1e9), 2**63)
        self._taken: set[str] = set()  # Being read, or read to the end.
        self._reached_ns: dict[str, int] = {}
        self._failing: set[str] = set()  # Nodes that the caller has been told about.
        self._response: web.StreamResponse

    async def run(self) -> web.StreamResponse:
        call = self._call
        version, tasks, is_live = await call.read(self._find)
        if len({task.node for task in tasks}) > _MOST_NODES:
            raise Invalid(f"those tasks are on more than {_MOST_NODES:,} nodes", "Name a service or a task.")
        self._response = await call.stream("application/x-ndjson")
        async with request_group() as group:
            self._read_new(group, tasks, self._tail)
            while self._follow and is_live:
                await call.server.watch.changed(call.path("app"), version, _LOOK_AGAIN_S)
                try:
                    version, tasks, is_live = await call.read(self._find)
                except NotFound:
                    break
                self._read_new(group, tasks, None)
        return self._response

    def _find(self, state: State) -> tuple[int, list[Task], bool]:
        call = self._call
        services = apps.find_services(state, call.path("app"), call.request.query.getall("service", []))
        if task_id := call.text("task"):
            tasks = [views.find_task(state, task_id)]
            is_expected = False
        else:
            tasks = [task for service in services for task in state.tasks_of[service.id]]
            is_expected = any(s.intent is Intent.RUNNING and state.spec(s).schedule for s in services)
        is_live = is_expected or not all(task.finished for task in tasks)
        # An agent that has yet to report on a task may not have it either.
        begun = [
            task
            for task in tasks
            if task.status.state not in ("pending", "assigned") and task.node in state.nodes
        ]
        return call.server.writer.control.sequence, begun, is_live

    def _read_new(self, group: asyncio.TaskGroup, tasks: list[Task], tail: int | None) -> None:
        batches: dict[tuple[str, int | None, int], list[Task]] = {}
        for task in tasks:
            if task.id not in self._taken:
                self._taken.add(task.id)
                after_ns = self._reached_ns.get(task.id, self._since_ns)
                batches.setdefault((task.node, tail, after_ns), []).append(task)
        for (node, count, after_ns), batch in batches.items():
            errand = ReadLogs(tuple(task.id for task in batch), self._follow, count, after_ns)
            group.create_task(self._read(node, errand, {task.id: task for task in batch}))

    async def _read(self, node: str, errand: ReadLogs, tasks: dict[str, Task]) -> None:
        began_ns = time.time_ns()
        try:
            async with self._call.server.channels.open(node, errand) as channel:
                self._failing.discard(node)
                while (frame := await channel.receive())[0] == Frame.DATA:
                    entries = [entry for entry in _ENTRIES.decode(frame[1]) if entry.task in tasks]
                    self._reached_ns.update((entry.task, entry.time_ns) for entry in entries)
                    await self._write([_line(tasks[entry.task], entry) for entry in entries])
        except OrlopError as error:
            if node not in self._failing:
                self._failing.add(node)
                await self._write([LogLine(time.time(), "", 0, "", node, "notice", f"{error.message}\n")])
            for task_id in tasks if errand.tail is not None else ():
                self._reached_ns.setdefault(task_id, began_ns)
            self._taken.difference_update(tasks)

    async def _write(self, lines: list[LogLine]) -> None:
        if lines:
            await self._response.write(_LINES.encode_lines(lines))


def _line(task: Task, entry: LogEntry) -> LogLine:
    return LogLine(
        entry.time_ns / 1e9,
        task.service.partition("/")[2],
        task.slot,
        task.id,
        task.node,
        "stderr" if entry.stream == Frame.STDERR else "stdout",
        entry.data.decode(errors="replace"),
    )
