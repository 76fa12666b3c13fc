"""Making, starting and removing the container of each task."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from orlop.agent.drivers.base import Launch, Site, Started
from orlop.agent.drivers.concurrency import InTurn
from orlop.agent.drivers.docker import config, marks, mounts, ports
from orlop.agent.drivers.docker.api import CALL_TIMEOUT_S, Api, Refused, route
from orlop.agent.drivers.docker.container import Container
from orlop.agent.drivers.docker.failures import could_not_start, is_taken_port
from orlop.agent.drivers.docker.files import Files
from orlop.agent.drivers.docker.images import Images
from orlop.agent.drivers.docker.networks import Attachment, Networks, own_names
from orlop.agent.drivers.docker.peers import Peer, find_peers
from orlop.agent.drivers.docker.volumes import Volumes
from orlop.model.errors import CouldNotStart, NotFound, Unavailable

_PAUSES_S = (0, 0.1, 0.5, 1)


class Tasks:
    def __init__(self, api: Api, site: Site, images: Images, networks: Networks, volumes: Volumes) -> None:
        self._api = api
        self._site = site
        self._images = images
        self._networks = networks
        self._volumes = volumes
        self._files = Files(api, volumes, site.owner)
        self._turns = InTurn()
        # An entry outlives a container that was removed behind our back, to tell it from an unknown task.
        self._container_ids: dict[str, str] = {}

    async def close(self) -> None:
        await self._turns.close()

    async def adopt(self, *labels: str) -> list[str]:
        """Learns of our containers from the engine, and returns their ids."""
        owner = self._site.owner
        found = []
        for listed in await self._api.containers(stopped_too=True, label=[f"{marks.OWNER}={owner}", *labels]):
            task_id = listed["Labels"].get(marks.TASK, "")
            # `docker commit` copies our labels into an image, and so into containers that are not ours.
            if any(name.endswith(marks.digest(owner, task_id)) for name in listed["Names"]):
                found.append(listed["Id"])
                # What we have done ourselves may be newer than the listing.
                if not self._turns.is_busy(task_id):
                    self._container_ids.setdefault(task_id, listed["Id"])
        return found

    async def container_id(self, task_id: str) -> str:
        await self._turns.settled(task_id)
        if task_id not in self._container_ids:
            raise NotFound(f"there is no container for the task {task_id}")
        return self._container_ids[task_id]

    async def prepare(self, launch: Launch) -> None:
        await self._check(launch)
        # A restart needs no image, and so no registry. If it does need a new container, `start` gets one.
        if launch.task_id not in self._container_ids:
            await self._images.get(launch, refresh=launch.spec.pull == "always")

    async def start(self, launch: Launch) -> Started:
        return await self._turns.run(launch.task_id, lambda: self._start(launch))

    async def remove(self, task_id: str) -> None:
        await self._turns.run(task_id, lambda: self._remove(task_id))

    async def remove_stray_files(self) -> None:
        for task_id in await self._files.task_ids():
            await self._turns.run(task_id, partial(self._remove_files_if_stray, task_id))

    async def _check(self, launch: Launch) -> None:
        if not launch.spec.image:
            raise CouldNotStart("the service has no image", "Give it `image` or `build`")
        mounts.check(self._api, launch.spec)
        await self._volumes.check(launch)
        await self._networks.check(launch)

    async def _start(self, launch: Launch) -> Started:
        old = await self._inspect(launch.task_id)
        if old and old.running:
            return old.started()
        await self._check(launch)
        try:
            with self._networks.holding(launch):
                return await self._start_despite_races(launch, old)
        except CouldNotStart:
            with suppress(Unavailable):
                await self._remove_files_if_stray(launch.task_id)
                await self._networks.release(own_names(launch))
            raise

    async def _start_despite_races(self, launch: Launch, old: Container | None) -> Started:
        pauses_s = list(_PAUSES_S)
        while True:
            attachments = await self._networks.provide(launch)
            try:
                return await self._start_once(launch, old, attachments)
            except Refused as error:
                if not pauses_s or not await self._lost_a_race(launch, attachments, error):
                    raise could_not_start(launch.spec.ports, error.reason) from error
                if self._api.podman and is_taken_port(error.reason):
                    launch = replace(launch, fresh=True)  # Its containers keep their first ports for life.
            await asyncio.sleep(pauses_s.pop(0))
            old = await self._inspect(launch.task_id, ask=True)

    async def _lost_a_race(self, launch: Launch, attachments: list[Attachment], error: Refused) -> bool:
        """Whether the start failed only because something changed under it."""
        if is_taken_port(error.reason):
            return not any(port.fixed for port in launch.spec.ports)
        # 404: the image, a network or the container was removed. 409: an earlier creation got through.
        return error.status in (404, 409) or await self._networks.provide(launch) != attachments

    async def _start_once(
        self, launch: Launch, old: Container | None, attachments: list[Attachment]
    ) -> Started:
        if old and old.running:
            return old.started()
        peers = await find_peers(self._api, launch)
        if old and _can_restart(old, launch, _ties(attachments, peers)):
            await self._files.renew(launch)
            return await self._run(old.id)
        if old:
            await self._delete(old.id)
        return await self._create_and_run(launch, attachments, peers)

    async def _create_and_run(
        self, launch: Launch, attachments: list[Attachment], peers: dict[str, Peer]
    ) -> Started:
        parts = await self._gather(launch, attachments, peers)
        dialect = config.Dialect(self._api.version, self._api.podman, self._api.info.get("NCPU", 0))
        created = await self._api.call(
            "POST",
            "containers/create",
            config.creation(self._site.owner, launch, parts, dialect),
            name=marks.container_name(self._site.owner, launch),
            platform=launch.spec.platform,
        )
        container_id = self._container_ids[launch.task_id] = created["Id"]
        try:
            if not dialect.has_several_networks:
                for attachment in attachments[1:]:
                    await self._networks.connect(container_id, attachment)
            return await self._run(container_id, tuple(created.get("Warnings") or ()))
        except Refused:
            await self._delete(container_id)
            del self._container_ids[launch.task_id]
            raise

    async def _gather(
        self, launch: Launch, attachments: list[Attachment], peers: dict[str, Peer]
    ) -> config.Parts:
        image = await self._images.get(launch)
        image_volumes = mounts.for_image(launch, image, peers)
        for mount in (*launch.spec.mounts, *image_volumes):
            if mount.kind == "volume" and mount.source and not mount.external:
                await self._volumes.provide(launch.app, mount)
        return config.Parts(
            image=image,
            attachments=attachments,
            peers=peers,
            ties=_ties(attachments, peers),
            ports=await ports.requests(self._api, launch.spec.ports, self._site.bind_address),
            image_volumes=image_volumes,
            files=await self._files.provide(launch),
        )

    async def _run(self, container_id: str, warnings: tuple[str, ...] = ()) -> Started:
        await self._api.call("POST", route("containers", container_id, "start"))
        container = await Container.inspect(self._api, container_id)
        if container is None:
            raise Refused(404, "the container was removed as it started")
        return container.started(warnings)

    async def _remove(self, task_id: str) -> None:
        container = await self._inspect(task_id, ask=True)
        if container:
            await self._delete(container.id)
        await self._files.remove(task_id)
        self._container_ids.pop(task_id, None)
        if container:
            await self._networks.release(container.record.networks)

    async def _remove_files_if_stray(self, task_id: str) -> None:
        if not await self._inspect(task_id, ask=True):
            await self._files.remove(task_id)

    async def _delete(self, container_id: str) -> None:
        if self._api.podman:  # Even with force, it would stop the container gently.
            with suppress(Refused):
                await self._api.call("POST", route("containers", container_id, "kill"))
        deadline = asyncio.get_running_loop().time() + CALL_TIMEOUT_S
        while True:
            try:
                await self._api.delete(route("containers", container_id), force=True, v=True)
                return
            except Refused as error:
                if "in progress" not in error.reason or asyncio.get_running_loop().time() > deadline:
                    raise
                await asyncio.sleep(0.1)

    async def _inspect(self, task_id: str, *, ask: bool = False) -> Container | None:
        """With `ask` it also finds a container whose creation we never heard the end of."""
        container_id = self._container_ids.get(task_id)
        container = await Container.inspect(self._api, container_id) if container_id else None
        if container is None and ask:
            for container_id in await self.adopt(f"{marks.TASK}={task_id}"):
                self._container_ids[task_id] = container_id
                container = await Container.inspect(self._api, container_id)
        return container


def _ties(attachments: list[Attachment], peers: dict[str, Peer]) -> tuple[str, ...]:
    return (*(attachment.id for attachment in attachments), *(peer.id for peer in peers.values()))


def _can_restart(container: Container, launch: Launch, ties: tuple[str, ...]) -> bool:
    # One that never ran may be half made, since an agent can die between creating and connecting it.
    return container.has_run and not container.doomed and not launch.fresh and container.record.ties == ties
