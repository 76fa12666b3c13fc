"""Small files that must never be seen half written."""

import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from orlop.model.errors import Conflict, Unavailable


def write_private(path: Path, data: bytes) -> None:
    """Replaces the file durably, in one step, readable by this user alone."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise disk_error(path, error) from error


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def disk_error(path: Path, error: OSError) -> Unavailable:
    return Unavailable(
        f"cannot write {path}: {error.strerror}", "Check that its disk has room and that you may write there."
    )


def claim_folder(directory: Path, user: str) -> IO[str]:
    """Makes a private folder and locks it, for as long as the returned file is open."""
    import fcntl

    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (directory / "lock").open("a")
    except OSError as error:
        raise disk_error(directory, error) from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise Conflict(f"another {user} is using {directory}", "Stop it, or choose another --dir.") from None
    return lock
