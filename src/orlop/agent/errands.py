"""What the server may ask of an agent over a channel."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import assert_never

import aiohttp
import msgspec

from orlop.agent.drivers.base import Command, Driver, Session
from orlop.agent.faults import cause_of
from orlop.agent.launching import Launcher
from orlop.agent.memory import LocalTask
from orlop.agent.network.network import Network
from orlop.agent.supervisor import Supervisor
from orlop.agent.uplink import Socket
from orlop.model import wire
from orlop.model.errors import Conflict, CouldNotStart, NotFound, OrlopError, Unavailable
from orlop.model.node import VolumeReport
from orlop.model.status import TaskStatus
from orlop.model.volumes import is_folder
from orlop.model.wire import Frame

_CHUNK_BYTES = 2**18
_LOG_BACKLOG = 256


class Channel:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._input = asyncio.Queue[tuple[int, bytes]](4)

    async def send(self, kind: int, data: bytes) -> None:
        for start in range(0, len(data), wire.MAX_FRAME_BYTES):
            await self._socket.send_bytes(bytes([kind]) + data[start : start + wire.MAX_FRAME_BYTES])

    async def receive(self) -> tuple[int, bytes]:
        return await self._input.get()

    async def listen(self) -> None:
        """Returns when the server hangs up."""
        while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
            await self._input.put((message.data[0], message.data[1:]))


class Errands:
    def __init__(
        self,
        supervisor: Supervisor,
        drivers: Mapping[str, Driver],
        launcher: Launcher,
        network: Network,
        list_volumes: Callable[[], Awaitable[tuple[VolumeReport, ...]]],
        changed: Callable[[], None],
        next_change: Callable[[], Awaitable[object]],
    ) -> None:
        self._supervisor = supervisor
        self._drivers = drivers  # Those that are open.
        self._launcher = launcher
        self._network = network
        self._list_volumes = list_volumes
        self._changed = changed
        self._next_change = next_change

    async def run(self, errand: wire.Errand, socket: Socket) -> None:
        channel = Channel(socket)
        work = asyncio.create_task(self._answer(errand, channel))
        try:
            await channel.listen()
        finally:
            work.cancel()
            await asyncio.wait([work])

    async def _answer(self, errand: wire.Errand, channel: Channel) -> None:
        try:
            kind, result = Frame.DONE, await self._do(errand, channel)
        except Exception as raised:
            error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
            if not isinstance(error, OrlopError):
                error = OrlopError(cause_of(error))
            kind, result = Frame.ERROR, wire.Refusal(error.code, error.message, error.hint)
        with suppress(ConnectionError):
            await channel.send(kind, msgspec.json.encode(result))
        while True:  # Input that nobody took would keep the channel from hearing the server hang up.
            await channel.receive()

    async def _do(self, errand: wire.Errand, channel: Channel) -> object:
        match errand:
            case wire.ReadLogs():
                await self._read_logs(errand, channel)
            case wire.Execute():
                return await self._execute(errand, channel)
            case wire.Trial():
                await self._try(errand)
            case wire.TryPorts(ports):
                for port in ports:
                    with suppress(CouldNotStart):  # One agent without root must not bar the port to all.
                        _check_port(*port)
            case wire.ListVolumes():
                return await self._list_volumes()
            case wire.ExportVolume(name):
                source = (
                    self._launcher.projects.export
                    if is_folder(name)
                    else (await self._holder(name)).export_volume
                )
                async with aclosing(source(name)) as chunks:
                    async for chunk in chunks:
                        await channel.send(Frame.DATA, chunk)
            case wire.ImportVolume(name, driver):
                driver = driver or next(iter(sorted(self._drivers)), "docker")
                sink = (
                    self._launcher.projects.import_from
                    if is_folder(name)
                    else self._driver(driver).import_volume
                )
                await sink(name, _input(channel))
            case wire.RemoveVolume(name):
                await (
                    self._launcher.projects.remove
                    if is_folder(name)
                    else (await self._holder(name)).remove_volume
                )(name)
            case wire.RemoveStrangers():
                self._supervisor.remove_strangers(time.monotonic())
                self._network.forget_strangers()
                self._changed()
                while any(task.is_stranger for task in self._supervisor.tasks.values()):
                    await self._next_change()
            case wire.Examine():
                return await self._network.examine()
            case _:
                assert_never(errand)
        return None

    def _driver(self, name: str) -> Driver:
        if name not in self._drivers:
            raise Unavailable(f"the {name} driver is not available on node {self._launcher.node}")
        return self._drivers[name]

    async def _holder(self, volume: str) -> Driver:
        for driver in list(self._drivers.values()):
            if any(report.name == volume for report in await driver.volumes()):
                return driver
        raise NotFound(f"node {self._launcher.node} has no volume {volume}")

    async def _try(self, trial: wire.Trial) -> None:
        for host, port, protocol in trial.ports:
            _check_port(host, port, protocol)
        bundle, fence = trial.bundle, self._supervisor.memory.fence
        assert fence
        name = bundle.spec.task.driver
        task = LocalTask(
            "trial",
            name,
            fence.cluster,
            fence.incarnation,
            bundle.app,
            bundle.spec.name,
            TaskStatus(),
            slot=1,
        )
        await self._driver(name).prepare(await self._launcher.launch(task, bundle, is_trial=True))

    async def _read_logs(self, errand: wire.ReadLogs, channel: Channel) -> None:
        backlog = asyncio.Queue[wire.LogEntry](_LOG_BACKLOG)
        async with asyncio.TaskGroup() as group:
            sender = group.create_task(_send_entries(backlog, channel))
            await asyncio.wait(
                [group.create_task(self._read_log(key, errand, backlog)) for key in errand.tasks]
            )
            await backlog.join()
            sender.cancel()

    async def _read_log(
        self, task_id: str, errand: wire.ReadLogs, backlog: asyncio.Queue[wire.LogEntry]
    ) -> None:
        """A driver follows one run. This carries on through the task's restarts."""
        tail, after_ns, run_id = errand.tail, errand.after_ns, ""
        while task := self._supervisor.tasks.get(task_id):
            if task.run_id != run_id:
                run_id, began_ns = task.run_id, time.time_ns()
                outputs = self._driver(task.driver).logs(
                    task_id, follow=errand.follow, tail=tail, after_ns=after_ns
                )
                with suppress(NotFound):
                    async with aclosing(outputs):
                        async for output in outputs:
                            after_ns = output.time_ns
                            await backlog.put(
                                wire.LogEntry(task_id, output.time_ns, output.stream, output.data)
                            )
                after_ns, tail = after_ns if tail != 0 else max(after_ns, began_ns), None
            elif errand.follow and not task.finished:
                await self._next_change()
            else:
                return
            if not errand.follow:
                return

    async def _execute(self, errand: wire.Execute, channel: Channel) -> int:
        task, request = self._supervisor.tasks.get(errand.task), errand.request
        if task is None:
            raise NotFound(f"node {self._launcher.node} has no task {errand.task}")
        command = Command(
            request.command,
            request.tty,
            request.stdin,
            request.user,
            request.working_dir,
            request.environment,
        )
        session = await self._driver(task.driver).execute(task.id, command)
        feeder = asyncio.create_task(_feed(session, channel, request.size if request.tty else None))
        try:
            while piece := await session.read():
                await channel.send(*piece)
            return await session.wait()
        finally:
            feeder.cancel()
            await session.close()


async def _feed(session: Session, channel: Channel, size: tuple[int, int] | None) -> None:
    kind, data = (Frame.RESIZE, msgspec.json.encode(size)) if size else await channel.receive()
    while True:
        # The command may have ended or closed its input, and its output must still get through.
        with suppress(OrlopError, OSError, msgspec.DecodeError):
            if kind == Frame.RESIZE:
                await session.resize(*msgspec.json.decode(data, type=tuple[int, int]))
            else:
                await (session.write(data) if data else session.close_input())
        kind, data = await channel.receive()


async def _input(channel: Channel) -> AsyncIterator[bytes]:
    while data := (await channel.receive())[1]:
        yield data


async def _send_entries(backlog: asyncio.Queue[wire.LogEntry], channel: Channel) -> None:
    while True:
        entries = [await backlog.get()]
        size = len(entries[0].data)
        while not backlog.empty() and size < _CHUNK_BYTES:
            entries.append(backlog.get_nowait())
            size += len(entries[-1].data)
        await channel.send(Frame.DATA, msgspec.msgpack.encode(entries))
        for _ in entries:
            backlog.task_done()


def _check_port(host: str, port: int, protocol: str) -> None:
    if protocol == "sctp":
        return
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as probe:
            if protocol == "tcp":
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except PermissionError:
        raise CouldNotStart(
            f"port {port}/{protocol} needs root, and the agent runs without", "Publish a port above 1023."
        ) from None
    except OSError as error:
        raise Conflict(
            f"port {port}/{protocol} cannot be had: {error.strerror}",
            "Stop the program that has it, or publish another port.",
        ) from error
