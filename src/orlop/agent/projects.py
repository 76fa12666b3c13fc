"""Parts of a project that were shipped to this node.

What is only read is unpacked once for each content, so tasks of two revisions each see their own. What is
written has one lasting folder, and later shipments are merged into that.
"""

import asyncio
import hashlib
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orlop.agent import archive
from orlop.agent.merging import merge
from orlop.model.errors import Conflict, CouldNotStart, Invalid, NotFound, Unavailable
from orlop.model.files import disk_error, write_private
from orlop.model.node import VolumeReport
from orlop.model.spec import Mount

_ROOT = "root"
_LABEL = "name"
_INCOMING = "incoming-"
_UNUSED_FOR_S = 3600


class Projects:
    def __init__(self, directory: Path, fetch_blob: Callable[[str], AsyncIterator[bytes]]) -> None:
        self._shipped = directory / "shipped"
        self._written = directory / "written"
        self._fetch_blob = fetch_blob
        self._locks = defaultdict[Path, asyncio.Lock](asyncio.Lock)
        for folder in (self._shipped, self._written):
            folder.mkdir(0o711, exist_ok=True)
            for unfinished in folder.glob(f"{_INCOMING}*"):  # An agent died while it received this.
                with suppress(OSError):
                    archive.delete(unfinished)

    async def path_of(self, app: str, mount: Mount, *, is_trial: bool) -> Path:
        if mount.local_path:
            return _made(Path(mount.local_path), is_trial)
        with _disk_errors(self._shipped):
            folder = await self._unpacked(mount.blob)
            if (mount.live or not mount.read_only) and not is_trial:
                name = f"{app}:{mount.source}"
                shipment, folder = folder, self._folder(name)
                async with self._locks[folder]:
                    await asyncio.to_thread(merge, shipment, folder)
                    await asyncio.to_thread(_label, folder, name)
        # Beside the root lie the label and the manifest, which no task may write.
        root = folder.resolve() / _ROOT
        path = Path(os.path.realpath(root / mount.subpath))
        if not path.is_relative_to(root):
            raise CouldNotStart(
                f"{mount.source}/{mount.subpath} is a link that leads out of the project's folder"
            )
        return _made(path, is_trial)

    def report(self) -> tuple[VolumeReport, ...]:
        """The written folders, which are data like any volume."""
        names = []
        for label in self._written.glob(f"*/{_LABEL}"):
            with suppress(FileNotFoundError):  # It is being removed.
                names.append(label.read_bytes().decode())
        return tuple(map(VolumeReport, sorted(names)))

    async def export(self, name: str) -> AsyncGenerator[bytes, None]:
        root = self._existing(name) / _ROOT
        if not root.is_dir():
            raise Invalid(
                f"{name} is a single file, and only a folder can be exported", f"It is {root} on its node."
            )
        chunks = archive.pack(root)
        with _disk_errors(root):
            while chunk := await asyncio.to_thread(next, chunks, b""):
                yield chunk

    async def import_from(self, name: str, tar: AsyncIterator[bytes]) -> None:
        folder = self._folder(name)
        if folder.exists():
            raise Conflict(f"this node already has {name}", "Remove it first, with `orlop volume rm`.")
        with _disk_errors(folder):
            await _unpack(tar, folder, _ROOT)
            await asyncio.to_thread(_label, folder, name)

    async def remove(self, name: str) -> None:
        with _disk_errors(self._written):
            await asyncio.to_thread(archive.delete, self._existing(name))

    def prune(self, blobs_in_use: Collection[str]) -> None:
        for path in self._shipped.iterdir():
            if path.name not in blobs_in_use and path.stat().st_mtime < time.time() - _UNUSED_FOR_S:
                archive.delete(path)

    def _folder(self, name: str) -> Path:
        return self._written / hashlib.sha256(name.encode()).hexdigest()[:32]

    def _existing(self, name: str) -> Path:
        if not self._folder(name).exists():
            raise NotFound(f"this node keeps no project folder {name}")
        return self._folder(name)

    async def _unpacked(self, blob: str) -> Path:
        folder = self._shipped / blob
        async with self._locks[folder]:
            if not folder.exists():
                await _unpack(_verified(self._fetch_blob(blob), blob), folder, "")
            os.utime(folder)
        if (folder / _ROOT).is_symlink() or not (folder / _ROOT).exists():
            raise CouldNotStart(f"the blob {blob} holds no shipped file or folder")
        return folder


def _label(folder: Path, name: str) -> None:
    if not (folder / _LABEL).exists():
        write_private(folder / _LABEL, name.encode())


def _made(path: Path, is_trial: bool) -> Path:
    """As under Compose, a missing project folder is made."""
    if is_trial:
        return next(parent for parent in (path, *path.parents) if parent.exists())
    if not path.exists():
        with _disk_errors(path):
            path.mkdir(parents=True, exist_ok=True)
    return path


async def _verified(chunks: AsyncIterator[bytes], blob: str) -> AsyncIterator[bytes]:
    digest = hashlib.sha256()
    async for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != blob:
        raise Unavailable(f"the blob {blob} arrived damaged")


async def _unpack(chunks: AsyncIterator[bytes], folder: Path, below: str) -> None:
    """The folder appears whole or not at all."""
    scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix=_INCOMING))
    try:
        with (scratch / "tar").open("wb") as file:
            async for chunk in chunks:
                file.write(chunk)
        await asyncio.to_thread(archive.unpack, scratch / "tar", scratch / "out" / below)
        if not below:
            await asyncio.to_thread(_stamp, scratch / "out")
        (scratch / "out").rename(folder)
    finally:
        await asyncio.to_thread(archive.delete, scratch)


def _stamp(folder: Path) -> None:
    """A shipment carries no times, so that equal content has one hash. But web servers cache by them."""
    for parent, _, names in os.walk(folder):
        for name in (".", *names):
            os.utime(os.path.join(parent, name), follow_symlinks=False)


@contextmanager
def _disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(path, error) from error
