"""Runs of commands, each in a folder that keeps its outcome for whoever comes to ask."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from orlop.model.errors import Unavailable
from orlop.model.files import disk_error
from orlop.providers.command import runner
from orlop.providers.command.template import Command, arguments, variable

_POLL_S = 0.05


class Outcome(msgspec.Struct, frozen=True):
    code: int | None  # None if it timed out.
    output: str = ""
    errors: str = ""
    is_cut: bool = False


def read_outcome(folder: Path) -> Outcome | None:
    path = folder / runner.OUTCOME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Outcome)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise Unavailable(f"cannot read {path}: {error}") from error


class Run:
    def __init__(self, folder: Path, lock: int) -> None:
        self.folder, self._lock = folder, lock

    async def execute(self, command: Command, values: Mapping[str, str], timeout_s: float) -> Outcome:
        """If the caller is cancelled, the command carries on, and its folder stays locked until it ends."""
        (self.folder / runner.OUTCOME).unlink(missing_ok=True)
        argv = [sys.executable, "-I", "-S", runner.__file__, str(self.folder), str(timeout_s)]
        try:
            process = subprocess.Popen(
                [*argv, *arguments(command, values)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {variable(name): value for name, value in values.items()},
                pass_fds=[self._lock],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:  # A value is too long, or has a null character.
            return Outcome(126, errors=str(error))
        while process.poll() is None:
            await asyncio.sleep(_POLL_S)
        return read_outcome(self.folder) or Outcome(
            126, errors=f"its outcome was not written to {self.folder}"
        )

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@asynccontextmanager
async def turn(folder: Path) -> AsyncIterator[Run]:
    """Waits until no command is running in the folder, whichever process began it."""
    try:
        while (lock := _try_lock(folder)) is None:
            await asyncio.sleep(_POLL_S)
        try:
            yield Run(folder, lock)
        finally:
            os.close(lock)
    except OSError as error:
        raise disk_error(folder, error) from error


def _try_lock(folder: Path) -> int | None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), folder.stat()):  # Its last holder may have removed it.
            return lock
    os.close(lock)
    return None
