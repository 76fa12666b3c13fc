"""The driver's face to the agent."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, suppress
from pathlib import Path

from orlop.agent.drivers.base import Command, Engine, Exit, Found, Launch, Output, Session, Site, Started
from orlop.agent.drivers.docker import marks
from orlop.agent.drivers.docker.api import Api, Refused, route
from orlop.agent.drivers.docker.bridge import Bridge
from orlop.agent.drivers.docker.container import Container
from orlop.agent.drivers.docker.discovery import Address, find_engine
from orlop.agent.drivers.docker.images import Images
from orlop.agent.drivers.docker.logs import read_logs
from orlop.agent.drivers.docker.networks import Networks
from orlop.agent.drivers.docker.session import ExecSession
from orlop.agent.drivers.docker.tasks import Tasks
from orlop.agent.drivers.docker.volumes import Volumes
from orlop.agent.drivers.docker.watcher import Watcher
from orlop.model.errors import Conflict, NotFound, Unavailable
from orlop.model.node import VolumeReport

_RETRY_S = 1
_KILL_TIMEOUT_S = 60


class _Connection:
    """All that exists only while the driver is open."""

    def __init__(self, api: Api, site: Site) -> None:
        self.api = api
        self.images = Images(api, site)
        self.networks = Networks(api, site.owner)
        self.volumes = Volumes(api, site)
        self.tasks = Tasks(api, site, self.images, self.networks, self.volumes)
        self.watcher = Watcher(api, site.owner)

    async def close(self) -> None:
        for part in (self.watcher, self.tasks, self.networks, self.volumes, self.api):
            await part.close()


class DockerDriver:
    """With no `url`, it uses the engine that the user's `docker` command would."""

    def __init__(self, site: Site, url: str | None = None) -> None:
        self._site = site
        self._url = url
        self._connection: _Connection | None = None

    async def open(self) -> Engine:
        if self._connection is None:
            api = await Api.connect(Address(self._url) if self._url else find_engine())
            connection = _Connection(api, self._site)
            try:
                await connection.tasks.adopt()
                await connection.volumes.remove_stray_helpers()
            except BaseException:
                await connection.close()
                raise
            self._connection = connection
        else:
            await self._connection.tasks.adopt()  # Shows that the engine still answers.
        return _describe(self._connection.api)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def survey(self) -> list[Found]:
        containers = [
            await Container.inspect(self._open.api, each) for each in await self._open.tasks.adopt()
        ]
        return [container.found() for container in containers if container]

    async def prepare(self, launch: Launch) -> None:
        await self._open.tasks.prepare(launch)

    async def start(self, launch: Launch) -> Started:
        return await self._open.tasks.start(launch)

    async def wait(self, task_id: str) -> Exit:
        return await self._wait(await self._open.tasks.container_id(task_id))

    async def stop(self, task_id: str, signal: str, grace_s: float) -> None:
        # The engine's own stop takes only whole seconds, and before Docker 23 no signal.
        container = await Container.inspect(self._open.api, await self._open.tasks.container_id(task_id))
        if container is None or not container.running:
            return
        if container.paused:
            with suppress(Conflict):
                await self.unpause(task_id)
        if await self._end(container.id, signal or container.stop_signal, grace_s):
            return
        if not await self._end(container.id, "SIGKILL", _KILL_TIMEOUT_S):
            raise Unavailable(
                f"the container {container.id[:12]} still runs after SIGKILL",
                "It may be stuck on a disk or a device; see the engine's log and the kernel's",
            )

    async def pause(self, task_id: str) -> None:
        await self._set_paused(task_id, True)

    async def unpause(self, task_id: str) -> None:
        await self._set_paused(task_id, False)

    async def suspend(self, task_id: str) -> str:
        raise Conflict("only a guest can be suspended, and this is a container")

    async def remove(self, task_id: str) -> None:
        await self._open.tasks.remove(task_id)

    async def logs(
        self, task_id: str, *, follow: bool, tail: int | None, after_ns: int
    ) -> AsyncGenerator[Output, None]:
        container = await self._existing(task_id)
        lines = read_logs(self._open.api, container, follow=follow, tail=tail, after_ns=after_ns)
        async with aclosing(lines):
            async for line in lines:
                yield line

    async def execute(self, task_id: str, command: Command) -> Session:
        try:
            return await ExecSession.begin(
                self._open.api, await self._open.tasks.container_id(task_id), command
            )
        except Refused as error:
            container = await self._existing(task_id)
            if container.paused or not container.running:
                raise Conflict(
                    f"the task {task_id} is {'paused' if container.paused else 'not running'}"
                ) from error
            raise

    async def counters(self, task_id: str) -> tuple[float, int] | None:
        """Seconds of CPU so far, and bytes of memory now, less the cache that the kernel can drop at once."""
        path = route("containers", await self._open.tasks.container_id(task_id), "stats")
        stats = await self._open.api.call("GET", path, None, stream="false", **{"one-shot": "true"})
        if not stats:
            return None  # For a container that goes meanwhile, the engine answers with no body.
        memory = stats.get("memory_stats") or {}
        if not (cpu_ns := stats.get("cpu_stats", {}).get("cpu_usage", {}).get("total_usage")):
            return None  # It has stopped, or the engine has no cgroups to count in.
        parts = memory.get("stats") or {}
        cache = parts.get("total_inactive_file", parts.get("inactive_file", 0))
        return cpu_ns / 1e9, max(0, memory.get("usage", 0) - cache)

    async def volumes(self) -> list[VolumeReport]:
        return await self._open.volumes.report()

    def export_volume(self, name: str) -> AsyncGenerator[bytes, None]:
        return self._open.volumes.export(name)

    async def import_volume(self, name: str, tar: AsyncIterator[bytes]) -> None:
        await self._open.volumes.restore(name, tar)

    async def remove_volume(self, name: str) -> None:
        await self._open.volumes.remove(name)

    async def prune(self, images_in_use: Collection[str]) -> None:
        await self._open.volumes.remove_stray_helpers()
        await self._open.tasks.remove_stray_files()
        await self._open.networks.prune()
        await self._open.images.prune(images_in_use)

    async def pid(self, task_id: str) -> int:
        """Of its first process, or 0 if it is not running."""
        return (await self._existing(task_id)).pid

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @property
    def bridge(self) -> Bridge:
        return Bridge(self._open.api, self._open.networks, self._site.owner)

    @property
    def _open(self) -> _Connection:
        if self._connection is None:
            raise Unavailable("the docker driver is not connected to an engine")
        return self._connection

    async def _existing(self, task_id: str) -> Container:
        container = await Container.inspect(self._open.api, await self._open.tasks.container_id(task_id))
        if container is None:
            raise NotFound(f"the container of the task {task_id} has been removed")
        return container

    async def _set_paused(self, task_id: str, paused: bool) -> None:
        container = await self._existing(task_id)
        if not container.running:
            raise Conflict(f"the task {task_id} is not running")
        try:
            if container.paused != paused:
                await self._open.api.call(
                    "POST", route("containers", container.id, "pause" if paused else "unpause")
                )
        except Refused as error:  # As by a rootless engine on cgroup v1, which has no freezer.
            raise Conflict(error.message) from error

    async def _wait(self, container_id: str) -> Exit:
        connection = self._open
        while True:
            with connection.watcher.watching(container_id) as hint:
                try:
                    container = await Container.inspect(connection.api, container_id)
                except Unavailable:
                    await asyncio.sleep(_RETRY_S)
                    continue
                if container is None:
                    return Exit(None)
                if not container.running:
                    return container.exit()
                del container  # It is large, and the wait may last for months.
                await hint.wait()

    async def _end(self, container_id: str, signal: str, patience_s: float) -> bool:
        with suppress(Refused):  # It has just ended. If the signal is at fault, SIGKILL follows.
            await self._open.api.call("POST", route("containers", container_id, "kill"), signal=signal)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wait(container_id), patience_s)
            return True
        return False


def _describe(api: Api) -> Engine:
    info = api.info
    root = info.get("DockerRootDir") or ""
    return Engine(
        # Podman makes up a new id each time that it is asked.
        id=marks.digest(info["Name"], root) if api.podman else info["ID"],
        labels={key: value for key, _, value in (label.partition("=") for label in info.get("Labels") or ())},
        data_directory=Path(root) if root and api.address.socket else None,
    )
