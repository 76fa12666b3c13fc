"""The driver's calls. It lays out files and asks; the keeper holds the processes and the truth about them."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from orlop.agent.archive import delete, pack
from orlop.agent.drivers.base import Command, Engine, Exit, Found, Launch, Output, Session, Site, Started
from orlop.agent.drivers.process.keeper import RECORD, TASKS, Start, View
from orlop.agent.drivers.process.link import Link, error_in
from orlop.agent.drivers.process.logs import LogReader
from orlop.agent.drivers.process.request import build_request, find_user, signal_number
from orlop.agent.drivers.process.root import Root, check_reachable
from orlop.agent.drivers.process.session import ProcessSession
from orlop.agent.drivers.process.volumes import NAME, Volumes
from orlop.model.errors import Conflict, CouldNotStart, NotFound, OrlopError, Unavailable
from orlop.model.node import Endpoint, VolumeReport

_FOLLOW_INTERVAL_S = 0.05
_VOLUMES = "volumes"

_T = TypeVar("_T")


class ProcessDriver:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._directory = site.directory.resolve()
        self._link = Link(self._directory, site.warn)
        self._volumes = Volumes(self._directory / _VOLUMES)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._changes: set[asyncio.Task[Any]] = set()
        self._is_set_up = False

    async def open(self) -> Engine:
        if not self._is_set_up:  # A second time, work in progress would be taken for remains.
            with _disk_errors("set up the process driver"):
                await asyncio.to_thread(self._set_up)
            self._is_set_up = True
        await self._link.open()
        return Engine(data_directory=self._directory)

    async def close(self) -> None:
        await self._link.close()
        await asyncio.gather(*self._changes, return_exceptions=True)

    async def survey(self) -> list[Found]:
        await self._link.connect()
        return [_found(task_id, view) for task_id, view in self._link.views.items()]

    async def prepare(self, launch: Launch) -> None:
        with _disk_errors("check the task"):
            await asyncio.to_thread(self._plan, launch)

    async def start(self, launch: Launch) -> Started:
        return await self._to_the_end(self._start(launch))

    async def wait(self, task_id: str) -> Exit:
        view = await self._link.until_over(task_id, (await self._view(task_id))["run_id"])
        return (view and _exit(view)) or Exit(None)

    async def stop(self, task_id: str, signal: str, grace_s: float) -> None:
        async with self._lock(task_id):  # Behind a start that is under way.
            view = await self._view(task_id)
        await self._end(
            task_id, view, signal_number(signal) if signal else view["marks"]["stop_signal"], grace_s
        )

    async def pause(self, task_id: str) -> None:
        await self._set_paused(task_id, True)

    async def unpause(self, task_id: str) -> None:
        await self._set_paused(task_id, False)

    async def suspend(self, task_id: str) -> str:
        raise Conflict("only a guest can be suspended, and this is a process")

    async def remove(self, task_id: str) -> None:
        if NAME.fullmatch(task_id):
            await self._to_the_end(self._remove(task_id))

    async def logs(
        self, task_id: str, *, follow: bool, tail: int | None, after_ns: int
    ) -> AsyncGenerator[Output, None]:
        run_id = (await self._view(task_id))["run_id"]
        reader = LogReader(self._folder(task_id))
        if tail is not None:
            await asyncio.to_thread(reader.seek_tail, tail)
        while True:
            while (lines := await asyncio.to_thread(reader.read, after_ns)) is not None:
                for line in lines:
                    yield line
            if not follow:
                return
            await self._link.connect()
            with suppress(TimeoutError):
                async with asyncio.timeout(_FOLLOW_INTERVAL_S):
                    await self._link.until_over(task_id, run_id)
                follow = False  # One more pass, for the last lines.

    async def execute(self, task_id: str, command: Command) -> Session:
        await self._view(task_id)
        if not command.argv:
            raise CouldNotStart("there is no command to run")
        request: dict[str, Any] = {
            "task": task_id,
            "argv": command.argv,
            "environment": ({"TERM": "xterm"} if command.tty else {}) | dict(command.environment),
            "folder": command.working_dir and str(self._folder(task_id) / "root" / command.working_dir),
        }
        if command.user:
            request["user"], about_user = await asyncio.to_thread(find_user, command.user)
            request["environment"] = about_user | request["environment"]
        session = ProcessSession(command.tty)
        await session.open(self._directory, request, command.stdin)
        return session

    async def volumes(self) -> list[VolumeReport]:
        with _disk_errors("list the volumes"):
            return [VolumeReport(name) for name in self._volumes.names()]

    async def export_volume(self, name: str) -> AsyncGenerator[bytes, None]:
        chunks = pack(self._volumes.existing(name))
        with _disk_errors(f"read the volume {name}"):
            while chunk := await asyncio.to_thread(next, chunks, b""):
                yield chunk

    async def import_volume(self, name: str, tar: AsyncIterator[bytes]) -> None:
        await self._refuse_if_used(name, only_running=True)
        with _disk_errors(f"write the volume {name}"):
            await self._volumes.create_from(name, tar)

    async def remove_volume(self, name: str) -> None:
        await self._refuse_if_used(name, only_running=False)
        with _disk_errors(f"remove the volume {name}"):
            await asyncio.to_thread(self._volumes.remove, name)

    async def prune(self, images_in_use: Collection[str]) -> None:
        """Processes have neither images nor networks."""

    def _set_up(self) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        (self._directory / TASKS).mkdir(0o700, exist_ok=True)
        self._volumes.open()
        for folder in (self._directory / TASKS).iterdir():
            if not (folder / RECORD).exists():  # An agent died while it was starting or removing this one.
                delete(folder)

    def _plan(self, launch: Launch) -> tuple[Start, Root]:
        if not NAME.fullmatch(launch.task_id):
            raise CouldNotStart(f"{launch.task_id!r} cannot name a task")
        path = self._folder(launch.task_id) / "root"
        request = build_request(launch, path, self._site.bind_address)
        root = Root(path, launch, request["program"], self._volumes)
        root.check()
        if (user := request["program"]["user"]) and (launch.spec.mounts or launch.spec.files):
            check_reachable(self._directory, user)
        return request, root

    def _lay_out(self, launch: Launch) -> Start:
        request, root = self._plan(launch)
        if request["program"]["user"]:  # It may pass through, but neither list nor open what is not its own.
            for folder in (self._directory, self._directory / TASKS, self._directory / _VOLUMES):
                folder.chmod(0o711)
        try:
            root.build()
        except NotADirectoryError as error:
            raise CouldNotStart(
                f"{error.filename!r} is a link or a file, where a mount or a file needs a folder",
                "The task may have put it there. Deploy it again, or choose another path.",
            ) from error
        return request

    async def _start(self, launch: Launch) -> Started:
        task_id = launch.task_id
        async with self._lock(task_id):
            await self._link.connect()
            if (view := self._link.views.get(task_id)) and not view["ending"]:
                return _started(view)
            try:
                with _disk_errors("lay out the task's files"):
                    request = await asyncio.to_thread(self._lay_out, launch)
                reply = await self._link.ask("start", start=request)
                if error := error_in(reply):
                    await self._link.until_over(task_id, request["run_id"])
                    raise error
            except OrlopError:
                if NAME.fullmatch(task_id) and not os.path.exists(self._folder(task_id) / RECORD):
                    await self._delete_folder(task_id)
                raise
            return _started(reply["view"])

    async def _remove(self, task_id: str) -> None:
        async with self._lock(task_id):
            await self._link.connect()
            if view := self._link.views.get(task_id):
                await self._end(task_id, view, SIGKILL, 0)
                await self._link.tell("forget", task=task_id)
            await self._delete_folder(task_id)

    async def _end(self, task_id: str, view: View, signal: int, grace_s: float) -> None:
        while (
            (now := self._link.views.get(task_id)) and now["run_id"] == view["run_id"] and not now["ending"]
        ):
            await self._link.tell("stop", task=task_id, signal=signal, grace_s=grace_s)
            # A keeper that dies forgets the order, so it is repeated if the end is overdue.
            with suppress(TimeoutError):
                async with asyncio.timeout(grace_s + 1):
                    await self._link.until_over(task_id, view["run_id"])
            signal, grace_s = SIGKILL, 0

    async def _set_paused(self, task_id: str, paused: bool) -> None:
        await self._view(task_id)
        await self._link.tell("pause", task=task_id, paused=paused)

    async def _delete_folder(self, task_id: str) -> None:
        with _disk_errors("delete the task's files"):
            await asyncio.to_thread(delete, self._folder(task_id))

    async def _to_the_end(self, change: Coroutine[None, None, _T]) -> _T:
        """Carries on if the caller is cancelled. Its thread would anyway, and must keep the task's lock."""
        task = asyncio.create_task(change)
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)

    async def _view(self, task_id: str) -> View:
        await self._link.connect()
        if task_id not in self._link.views:
            raise NotFound(f"there is no process task {task_id} on this node")
        return self._link.views[task_id]

    async def _refuse_if_used(self, volume: str, *, only_running: bool) -> None:
        await self._link.connect()
        for task_id, view in self._link.views.items():
            if volume in view["marks"]["volumes"] and not (only_running and view["ending"]):
                raise Conflict(f"the volume {volume} is in use by task {task_id}", "Take its app down first.")

    def _lock(self, task_id: str) -> asyncio.Lock:
        return self._locks.setdefault(task_id, asyncio.Lock())

    def _folder(self, task_id: str) -> Path:
        return self._directory / TASKS / task_id


def _started(view: View) -> Started:
    marks = view["marks"]
    endpoints = tuple(
        Endpoint(target, protocol, view["ports"][wish], host_ip)
        for target, protocol, wish, host_ip in marks["endpoints"]
    )
    warning = "; ".join(filter(None, (view["warning"], marks["warning"])))
    return Started(view["run_id"], endpoints, view["pid"], warning=warning, paused=view["paused"])


def _exit(view: View) -> Exit | None:
    ending = view["ending"]
    return Exit(ending["code"], ending["out_of_memory"]) if ending else None


def _found(task_id: str, view: View) -> Found:
    cluster_id, incarnation, app, service = view["marks"]["identity"]
    return Found(task_id, cluster_id, incarnation, app, service, _started(view), _exit(view))


@contextmanager
def _disk_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise Unavailable(
            f"cannot {action}: {error.strerror or error}{where}", "Check the node's disk and its permissions."
        ) from error
