"""Named volumes, and the files in them.

The engine copies files only in and out of containers, but a container need not run for that. So a helper
container is made on an empty image, with the volume mounted, and is never started. That takes no registry,
and no access to the engine's folders.
"""

import os
import re
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from orlop.agent.drivers.base import Launch, Site
from orlop.agent.drivers.concurrency import InTurn, Shared
from orlop.agent.drivers.docker import marks, tars
from orlop.agent.drivers.docker.api import Api, Json, Refused, route
from orlop.agent.drivers.docker.failures import could_not
from orlop.model.errors import Conflict, CouldNotStart, Invalid, NotFound, OrlopError, Unavailable
from orlop.model.node import VolumeReport
from orlop.model.spec import Mount

EMPTY_IMAGE = "localhost/orlop-empty"

_MOUNTED_AT = "/volume"
_END_OF_TAR = bytes(1024)
_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*")
_ANONYMOUS = re.compile(r"[0-9a-f]{64}")
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "ceph", "glusterfs")


class Volumes:
    def __init__(self, api: Api, site: Site) -> None:
        self._api = api
        self._site = site
        self._imports: Shared[None] = Shared()
        self._turns = InTurn()
        self._helpers: set[str] = set()

    async def close(self) -> None:
        await self._turns.close()

    async def check(self, launch: Launch) -> None:
        for mount in launch.spec.mounts:
            if mount.kind == "volume" and mount.external and not await self.find(mount.source):
                raise CouldNotStart(
                    f"the external volume {mount.source} is not on the node",
                    "Make it there with `docker volume create`, or take `external` away",
                )

    async def provide(self, app: str, mount: Mount) -> None:
        # Compose takes a volume for its own only if it has these labels.
        labels = {
            "com.docker.compose.project": app,
            "com.docker.compose.volume": mount.source.removeprefix(f"{app}_"),
            **mount.labels,
        }
        try:
            await self.create(
                mount.source, Driver=mount.driver, DriverOpts=mount.driver_options, Labels=labels
            )
        except Refused as error:
            raise could_not(f"create the volume {mount.source}", error.reason) from error

    async def create(self, name: str, **settings: object) -> Json:
        """One that exists is left as it is."""
        try:
            created: Json = await self._api.call("POST", "volumes/create", {"Name": name, **settings})
        except Refused:
            if found := await self.find(name):
                return found
            raise
        return created

    async def find(self, name: str) -> Json | None:
        found = await self._api.find(route("volumes", name)) if _NAME.fullmatch(name) else None
        return found if found and found["Name"] == name else None  # Podman also matches by prefix.

    async def listed(self, **filters: list[str]) -> list[Json]:
        return (await self._api.call("GET", "volumes", filters=filters))["Volumes"] or []

    async def report(self) -> list[VolumeReport]:
        users = {
            mount.get("Name"): container["Names"][0].lstrip("/")
            for container in await self._api.containers(stopped_too=False)
            if marks.OWNER not in (container["Labels"] or ())
            for mount in container["Mounts"] or ()
        }
        names = sorted(volume["Name"] for volume in await self.listed() if _holds_local_data(volume))
        return [VolumeReport(name, users.get(name, "")) for name in names]

    async def remove(self, name: str) -> None:
        await self._require(name)
        users = await self._api.containers(stopped_too=True, volume=[name])
        if all(map(self._is_remains, users)):
            for user in users:
                await self._api.delete(route("containers", user["Id"]), v=True)
        try:
            await self._api.delete(route("volumes", name))
        except Refused as error:
            if error.status != 409:
                raise
            users = await self._api.containers(stopped_too=True, volume=[name])
            names = ", ".join(user["Names"][0].lstrip("/") for user in users) or "a container"
            raise Conflict(f"the volume {name} is in use by {names}", "Remove that first") from error

    async def export(self, name: str) -> AsyncGenerator[bytes, None]:
        volume = await self._require(name)
        if self._api.podman and _is_plain_folder(self._api, volume):
            tar = tars.read_folder(volume["Mountpoint"])
        else:
            if self._api.podman:
                self._site.warn(f"the export of {name} has no file owners: Podman tells them only to root")
            tar = self._download(name)
        async with aclosing(tar):
            async for chunk in tar:
                yield chunk

    async def restore(self, name: str, tar: AsyncIterator[bytes]) -> None:
        if not _NAME.fullmatch(name):
            raise Invalid(f"{name!r} is not a valid name for a volume", "Use letters, digits, _, . and -")
        existed = await self.find(name) is not None
        if existed and not await self._is_empty(name):
            raise Conflict(f"the volume {name} already holds data", "Remove it first, or choose another name")
        head = await tars.head(tar)
        if not (entries := tars.first_entries(head)) and (not head or any(head)):
            raise Invalid("that is not a tar archive", "If it is compressed, decompress it first")
        try:
            await self.create(name)
            async with self._helper(name) as archive:
                await self._unpack_whole(archive, tars.joined(head, tar))
                # Docker skips the entry for the top folder, whose owner an image's user depends on.
                if entries and tars.is_top(entries[0]):
                    entries[0].name, entries[0].pax_headers = _MOUNTED_AT.lstrip("/"), {}
                    await self._unpack(archive, "/", tars.pack([(entries[0], b"")]))
        except BaseException as error:
            if existed:  # Made again, it could lose its options, and containers may have it mounted.
                remains = f"The volume {name} may now hold a part of the data: remove it before trying again"
                if isinstance(error, OrlopError):
                    error.hint = ". ".join(filter(None, (error.hint.rstrip("."), remains)))
                self._site.warn(f"an import failed. {remains}")  # Its caller may have gone.
            else:
                with suppress(Unavailable):  # Half of the data must not pass for all of it.
                    await self._api.delete(route("volumes", name))
            raise

    async def write(self, name: str, tar: bytes) -> None:
        async with self._helper(name) as archive:
            await self._unpack(archive, _MOUNTED_AT, tar)

    async def remove_stray_helpers(self) -> None:
        """Those of an agent that died, which would keep their volumes in use."""
        label = f"{marks.HELPER}={self._site.owner}"
        for helper in await self._api.containers(stopped_too=True, label=[label]):
            if helper["Names"][0].lstrip("/") not in self._helpers:
                with suppress(Refused):  # Its removal has begun.
                    await self._api.delete(route("containers", helper["Id"]))

    def _is_remains(self, container: Json) -> bool:
        """Whether it is a finished task's, which is kept only for its logs."""
        labels = container["Labels"] or {}
        mark = marks.digest(self._site.owner, labels.get(marks.TASK, ""))
        return container["State"] in ("exited", "stopped") and container["Names"][0].endswith(mark)

    async def _require(self, name: str) -> Json:
        if volume := await self.find(name):
            return volume
        raise NotFound(f"there is no volume {name} on this node")

    async def _download(self, name: str) -> AsyncGenerator[bytes, None]:
        query = {"path": f"{_MOUNTED_AT}/."}
        async with self._helper(name) as archive, self._api.open("GET", archive, query) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    async def _is_empty(self, name: str) -> bool:
        async with aclosing(self._download(name)) as tar:
            return all(map(tars.is_top, tars.first_entries(await tars.head(tar))))

    async def _unpack_whole(self, archive: str, tar: AsyncIterator[bytes]) -> None:
        """An engine takes a tar that stops between two files, as from a broken pipe, for a whole one."""
        ending: bytes | None = None

        async def watched() -> AsyncIterator[bytes]:
            nonlocal ending
            last = b""
            async for chunk in tar:
                last = (last + chunk)[-len(_END_OF_TAR) :]
                yield chunk
            ending = last

        try:
            await self._unpack(archive, _MOUNTED_AT, watched())
            # The engine may answer as soon as it has seen the tar's end.
            is_cut_short = ending not in (None, _END_OF_TAR)
        except Refused as error:
            if not (is_cut_short := "unexpected EOF" in error.reason):
                raise
        if is_cut_short:
            raise Invalid("the tar is cut short", "Check that its export ran to the end")

    async def _unpack(self, archive: str, path: str, tar: bytes | AsyncIterator[bytes]) -> None:
        # Unless told not to, Podman gives every file to the container's user.
        await self._api.transfer("PUT", archive, {"path": path, "copyUIDGID": False}, tar)

    @asynccontextmanager
    async def _helper(self, volume: str) -> AsyncIterator[str]:
        """Gives the route to the files of a container that has the volume mounted."""
        await self._imports.run(EMPTY_IMAGE, self._make_empty_image)
        name = f"orlop-helper-{uuid.uuid4().hex[:12]}"
        mount = {"Type": "volume", "Source": volume, "Target": _MOUNTED_AT, "VolumeOptions": {"NoCopy": True}}
        body = {
            "Image": EMPTY_IMAGE,
            "Cmd": ["never-started"],
            "Labels": {marks.HELPER: self._site.owner},
            "HostConfig": {"NetworkMode": "none", "Mounts": [mount]},
        }
        self._helpers.add(name)
        try:
            await self._turns.run(name, lambda: self._api.call("POST", "containers/create", body, name=name))
            yield route("containers", name, "archive")
        finally:
            self._helpers.discard(name)
            with suppress(Unavailable):  # Then it is a stray, and is removed later.
                await self._turns.run(name, lambda: self._api.delete(route("containers", name), force=True))

    async def _make_empty_image(self) -> None:
        if not await self._api.find(route("images", EMPTY_IMAGE, "json")):
            query = {"fromSrc": "-", "repo": EMPTY_IMAGE, "tag": "latest"}
            await self._api.transfer(
                "POST", "images/create", query, tars.pack([(tars.folder("volume", 0o755), b"")])
            )


def _holds_local_data(volume: Json) -> bool:
    return not (
        _ANONYMOUS.fullmatch(volume["Name"])
        or marks.FILES in (volume.get("Labels") or ())
        or volume.get("Scope") == "global"
        or (volume.get("Options") or {}).get("type") in _NETWORK_FILE_SYSTEMS
    )


def _is_plain_folder(api: Api, volume: Json) -> bool:
    """Podman's API gives every file to root on the way out. Where we can, we read the folder instead."""
    is_plain = volume["Driver"] == "local" and not volume.get("Options")
    return is_plain and api.is_native and os.geteuid() == 0 and os.path.isdir(volume["Mountpoint"])
