"""The process driver's volumes, which are folders. It shares none with a container engine."""

import asyncio
import errno
import os
import re
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path, PurePosixPath

from orlop.agent.archive import delete, folder_beneath, unpack
from orlop.model.errors import Conflict, CouldNotStart, Invalid, NotFound
from orlop.model.spec import Mount

# Work in progress has a name that starts with a dot, so it is never taken for a volume.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,200}")


class Volumes:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def open(self) -> None:
        self._directory.mkdir(0o700, exist_ok=True)
        for unfinished in self._directory.glob(".*"):
            delete(unfinished)

    def names(self) -> list[str]:
        return sorted(name for name in os.listdir(self._directory) if NAME.fullmatch(name))

    def existing(self, name: str) -> Path:
        if not NAME.fullmatch(name) or not (self._directory / name).is_dir():
            raise NotFound(f"there is no volume {name} for process tasks on this node")
        return self._directory / name

    def check(self, mount: Mount) -> None:
        name, subpath = mount.source, PurePosixPath(mount.subpath)
        if not NAME.fullmatch(name):
            raise CouldNotStart(f"{name!r} cannot name a volume", "Use letters, digits, '_', '.' and '-'.")
        if mount.driver not in ("", "local") or mount.driver_options:
            raise CouldNotStart(
                f"the volume {name} has a driver or options, which need a container engine",
                "Mount that storage on the node, and use a bind.",
            )
        if mount.external and not (self._directory / name).is_dir():
            raise CouldNotStart(f"the external volume {name} does not exist on this node", "Import it first.")
        if subpath.is_absolute() or ".." in subpath.parts:
            raise CouldNotStart(f"the subpath {subpath} leads out of the volume {name}")

    def provide(self, mount: Mount, owner: tuple[int, int] | None) -> Path:
        """Creates what is missing. An empty volume goes to the user who first needs it."""
        path = self._directory / mount.source
        path.mkdir(0o700, exist_ok=True)
        if owner and not any(path.iterdir()):
            os.chown(path, *owner)
        with folder_beneath(path, PurePosixPath(mount.subpath).parts, owner):
            return path / mount.subpath

    async def create_from(self, name: str, tar: AsyncIterator[bytes]) -> None:
        """The volume appears whole or not at all."""
        if not NAME.fullmatch(name):
            raise Invalid(f"{name!r} cannot name a volume", "Use letters, digits, '_', '.' and '-'.")
        path = self._directory / name
        occupied = Conflict(
            f"the volume {name} already holds data", "Remove it first, or choose another name."
        )
        if path.is_dir() and any(path.iterdir()):
            raise occupied
        work = Path(tempfile.mkdtemp(prefix=".import-", dir=self._directory))
        try:
            with open(work / "tar", "wb") as file:
                async for chunk in tar:
                    await asyncio.to_thread(file.write, chunk)
        except BaseException:
            delete(work)
            raise
        try:
            await asyncio.to_thread(_install, work, path)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise occupied from None
            raise

    def remove(self, name: str) -> None:
        doomed = self._directory / f".remove-{os.urandom(8).hex()}"
        self.existing(name).rename(doomed)
        delete(doomed)


def _install(work: Path, path: Path) -> None:
    try:
        unpack(work / "tar", work / "files")
        (work / "files").chmod(0o700)
        (work / "files").rename(path)
    finally:
        delete(work)
