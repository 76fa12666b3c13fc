"""Packing, unpacking and deleting folders whose content is not to be trusted. No link is ever followed."""

import io
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from orlop.model.errors import Invalid

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_CHUNK_BYTES = 2**18


def unpack(tar_path: Path, destination: Path) -> None:
    """Unpacks a tar, compressed or not, and writes nothing outside `destination`.

    `Invalid` is raised for a broken tar, a device, and a path that is absolute, climbs with `..` or goes
    through a link. A link that leads outside is made, since a volume may well link to /usr/bin/python3.
    Setuid and setgid bits of files are dropped, and owners are kept only by root. After a failure a part may
    have been unpacked, so unpack beside the final place and rename.
    """
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(tar_path) as tar:
            for entry in tar:
                _unpack_entry(tar, entry, destination)
            # Last and from the inside out, since a folder may be read-only, and filling it changes its time.
            for entry in sorted(filter(tarfile.TarInfo.isdir, tar), key=lambda it: _parts(it.name))[::-1]:
                with folder_beneath(destination, _parts(entry.name)) as folder:
                    _set_attributes(folder, entry)
    except Invalid:
        raise
    except (tarfile.TarError, EOFError, zlib.error, ValueError, OverflowError) as error:
        raise Invalid("the archive is not a tar, or is damaged or cut short") from error


def pack(folder: Path) -> Iterator[bytes]:
    """A tar of the folder, made as it is read, with paths relative to it. Sockets are left out."""
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as describer:
        for path in _walk(folder):
            with suppress(FileNotFoundError):  # The folder may be in use.
                if entry := describer.gettarinfo(path, str(path.relative_to(folder))):
                    yield from _pack_entry(entry, path)
    yield bytes(2 * tarfile.BLOCKSIZE)


@contextmanager
def folder_beneath(root: Path, parts: Sequence[str], owner: tuple[int, int] | None = None) -> Iterator[int]:
    """Opens a folder below `root`, making what is missing. A link on the way is a NotADirectoryError."""
    folder = os.open(root, _FOLDER)
    try:
        for name in parts:
            with suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=folder)
                if owner:
                    os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
            above, folder = folder, os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
            os.close(above)
        yield folder
    finally:
        os.close(folder)


def delete(path: Path | str, dir_fd: int | None = None) -> None:
    """Deletes a file, a link or a whole folder, if it is there, read-only folders included."""
    try:
        os.unlink(path, dir_fd=dir_fd)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        try:
            shutil.rmtree(path, dir_fd=dir_fd)
        except PermissionError:
            os.chmod(path, 0o700, dir_fd=dir_fd)
            for _, names, _, folder in os.fwalk(path, dir_fd=dir_fd):
                for name in names:
                    if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                        os.chmod(name, 0o700, dir_fd=folder)
            shutil.rmtree(path, dir_fd=dir_fd)


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise Invalid(f"the archive names {name!r}, which is outside it", "Pack it with relative paths.")
    return path.parts


def _unpack_entry(tar: tarfile.TarFile, entry: tarfile.TarInfo, destination: Path) -> None:
    parts = _parts(entry.name)
    if entry.ischr() or entry.isblk() or not (parts or entry.isdir()):
        raise Invalid(f"the archive's {entry.name!r} is not a file, a folder or a link that can be made")
    try:
        with folder_beneath(destination, parts if entry.isdir() else parts[:-1]) as folder:
            if not entry.isdir():
                with suppress(FileNotFoundError):
                    os.unlink(parts[-1], dir_fd=folder)
                _create(tar, entry, destination, folder, parts[-1])
    except (NotADirectoryError, IsADirectoryError) as error:
        raise Invalid(f"the archive's {entry.name!r} goes through a link, or clashes with another") from error


def _create(tar: tarfile.TarFile, entry: tarfile.TarInfo, destination: Path, folder: int, name: str) -> None:
    if entry.issym():
        os.symlink(entry.linkname, name, dir_fd=folder)
        if not os.geteuid():
            with suppress(OSError):
                os.chown(name, entry.uid, entry.gid, dir_fd=folder, follow_symlinks=False)
    elif entry.islnk():
        *above, original = _parts(entry.linkname)
        with folder_beneath(destination, above) as source:
            try:
                os.link(original, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
            except (FileNotFoundError, PermissionError) as error:
                raise Invalid(f"the archive's {entry.name!r} is a link to no file in it") from error
    elif entry.isfifo():
        os.mkfifo(name, entry.mode & 0o777, dir_fd=folder)
    elif content := tar.extractfile(entry):
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            _set_attributes(file.fileno(), entry)


def _set_attributes(descriptor: int, entry: tarfile.TarInfo) -> None:
    if not os.geteuid():
        with suppress(OSError):  # The root of a user namespace has only some ids.
            os.fchown(descriptor, entry.uid, entry.gid)
    os.fchmod(descriptor, entry.mode & (0o3777 if entry.isdir() else 0o777))
    os.utime(descriptor, (entry.mtime, entry.mtime))


def _walk(folder: Path) -> Iterator[Path]:
    unvisited = [folder]
    while unvisited:
        yield (path := unvisited.pop())
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(path.lstat().st_mode):
                unvisited += sorted(path.iterdir(), reverse=True)


def _pack_entry(entry: tarfile.TarInfo, path: Path) -> Iterator[bytes]:
    if not entry.isreg():
        yield entry.tobuf()
        return
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        yield entry.tobuf()
        for at in range(0, entry.size, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, entry.size - at)
            # Padding fills the last block, and makes up for a file that has shrunk since we gave its size.
            yield file.read(size).ljust(size + -size % tarfile.BLOCKSIZE, b"\0")
