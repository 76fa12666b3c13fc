"""Brings a folder that tasks write up to date with a shipment, without overwriting what they wrote.

A manifest remembers each file as it was shipped. One that still matches is ours to replace or delete. One
that differs, or has gone, was changed by a task and is left as it is. No link is followed, since a task
may have put one anywhere.
"""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path, PurePath

from orlop.agent.archive import folder_beneath
from orlop.model.files import write_private

_FOLDER = "folder"
_OTHER = "other"


def merge(shipment: Path, folder: Path) -> None:
    folder.mkdir(0o711, exist_ok=True)
    manifest_path = folder / "manifest.json"
    manifest = json.loads(manifest_path.read_bytes()) if manifest_path.exists() else {}
    if manifest.get("shipment") == shipment.name:
        return
    before: dict[str, str] = manifest.get("files", {})
    shipped = {str(path.relative_to(shipment)): _identify(str(path)) for path in _walk(shipment)}
    names = [*sorted(before.keys() - shipped.keys(), reverse=True), *shipped]
    changed = (name for name in names if before.get(name) != shipped.get(name))
    for parts, siblings in groupby(changed, lambda name: PurePath(name).parts[:-1]):
        # A task has put a file or a link where a folder was. What is below it is then its affair too.
        with suppress(NotADirectoryError), folder_beneath(folder, parts) as parent:
            for name in siblings:
                if _identify(PurePath(name).name, parent) == before.get(name):
                    _replace(parent, shipment / name, before.get(name), shipped.get(name))
            os.fsync(parent)  # Were the manifest ahead after a power cut, old files would pass for a task's.
    write_private(manifest_path, json.dumps({"shipment": shipment.name, "files": shipped}).encode())


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)


def _identify(name: str, parent: int | None = None) -> str | None:
    try:
        mode = os.lstat(name, dir_fd=parent).st_mode
        if stat.S_ISDIR(mode):
            return _FOLDER
        if stat.S_ISLNK(mode):
            return f"link {os.readlink(name, dir_fd=parent)}"
        if not stat.S_ISREG(mode):
            return _OTHER
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb") as file:
            return f"{stat.S_IMODE(mode):o} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    except FileNotFoundError:
        return None
    except PermissionError:
        return _OTHER


def _replace(parent: int, source: Path, old: str | None, new: str | None) -> None:
    name = source.name
    if old == _FOLDER:
        try:
            os.rmdir(name, dir_fd=parent)
        except OSError:
            return  # It holds something of a task's.
    elif old and new in (None, _FOLDER):
        os.unlink(name, dir_fd=parent)
    if new == _FOLDER:
        os.mkdir(name, dir_fd=parent)
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            _copy_attributes(source, descriptor)
        finally:
            os.close(descriptor)
    elif new and new != _OTHER:
        _place(parent, source)


def _place(parent: int, source: Path) -> None:
    """By way of a rename, so that a crash cannot leave half a file, which would pass for a task's work."""
    temporary = f".orlop-{os.urandom(8).hex()}"
    if source.is_symlink():
        os.symlink(os.readlink(source), temporary, dir_fd=parent)
    else:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(descriptor, "wb") as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy)
            copy.flush()
            _copy_attributes(source, descriptor)
            os.fsync(descriptor)
    os.rename(temporary, source.name, src_dir_fd=parent, dst_dir_fd=parent)


def _copy_attributes(source: Path, descriptor: int) -> None:
    status = source.stat()
    if not os.geteuid():
        with suppress(OSError):  # The root of a user namespace has only some ids.
            os.fchown(descriptor, status.st_uid, status.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
