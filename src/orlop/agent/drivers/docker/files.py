"""A task's configs and secrets.

Copying them into the container fails under `read_only`, is hidden by a tmpfs, and would leave a secret in
any volume mounted above it. Binding them from the agent's own folder takes root to set their owners. So the
engine unpacks them into a volume of the task's own, and each is bound from there.
"""

import tarfile
import time

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.docker import marks, tars
from orlop.agent.drivers.docker.api import Api, route
from orlop.agent.drivers.docker.volumes import Volumes
from orlop.model.errors import CouldNotStart
from orlop.model.spec import Mount

_FOLDER = "files"


class Files:
    def __init__(self, api: Api, volumes: Volumes, owner: str) -> None:
        self._api = api
        self._volumes = volumes
        self._owner = owner

    async def provide(self, launch: Launch) -> list[Mount]:
        if not launch.spec.files:
            return []
        tar = _archive(launch)
        name = self._volume(launch.task_id)
        volume = await self._volumes.create(
            name, Labels={marks.OWNER: self._owner, marks.FILES: launch.task_id}
        )
        await self._volumes.write(name, tar)
        return [
            Mount("bind", file.target, f"{volume['Mountpoint']}/{_FOLDER}/{number}", read_only=True)
            for number, file in enumerate(launch.spec.files)
        ]

    async def renew(self, launch: Launch) -> None:
        """To the engine the volume looks unused, so `docker volume prune` may have taken it."""
        if launch.spec.files and not await self._volumes.find(self._volume(launch.task_id)):
            await self.provide(launch)

    async def remove(self, task_id: str) -> None:
        await self._api.delete(route("volumes", self._volume(task_id)))

    async def task_ids(self) -> list[str]:
        ours = await self._volumes.listed(label=[f"{marks.OWNER}={self._owner}"])
        return [volume["Labels"][marks.FILES] for volume in ours if marks.FILES in volume["Labels"]]

    def _volume(self, task_id: str) -> str:
        return f"orlop-files-{marks.digest(self._owner, task_id)}"


def _archive(launch: Launch) -> bytes:
    # The folder shuts out the node's other users, whatever the modes of the files in it.
    entries = [(tars.folder(_FOLDER, 0o700), b"")]
    for number, file in enumerate(launch.spec.files):
        if file.content not in launch.contents:
            raise CouldNotStart(f"the content of {file.name} did not reach the node", "Deploy the app again")
        entry = tarfile.TarInfo(f"{_FOLDER}/{number}")
        entry.uid, entry.gid, entry.mode, entry.mtime = file.uid, file.gid, file.mode, int(time.time())
        entries.append((entry, launch.contents[file.content]))
    return tars.pack(entries)
