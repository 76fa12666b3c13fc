"""What an agent keeps on disk, so that it can carry on after a restart or a reboot with no server."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
from msgspec import Struct

from orlop.model.errors import Invalid, Unavailable
from orlop.model.files import sync_folder, write_private
from orlop.model.spec import HealthCheck
from orlop.model.status import FINISHED, Desired, Failure, Freeze, TaskStatus
from orlop.model.wire import Bundle, Fence

T = TypeVar("T")

FORMAT = 1

log = structlog.get_logger()


class LocalTask(Struct, frozen=True, omit_defaults=True):
    id: str
    driver: str
    cluster: str
    incarnation: str
    app: str
    service: str
    status: TaskStatus
    revision: str = ""  # Empty for one that a driver found and no order has named.
    slot: int = 0
    devices: tuple[int, ...] = ()
    desired: Desired = Desired.RUN
    freeze: Freeze = Freeze()
    resumes: str = ""
    is_stranger: bool = False
    run_id: str = ""  # Of its latest start. `started_at` is on the monotonic clock of that boot.
    boot_id: str = ""
    started_at: float = 0
    restarts_used: int = 0
    fresh: bool = False
    ending: Failure = ""  # The failure for which it is being stopped.
    image_health: HealthCheck | None = None
    address: str = ""  # On the cluster's network. It keeps it through all its attempts.

    @property
    def finished(self) -> bool:
        return self.status.state in FINISHED

    @property
    def awaits_freeze(self) -> bool:
        """One that was never paused by order is left as it is found."""
        kind = self.freeze.kind
        is_due = kind == "suspend" or (kind == "pause") != self.status.paused
        return is_due and self.freeze.number > self.status.failed_freeze


class Memory(Struct, omit_defaults=True):
    fence: Fence | None = None
    tasks: dict[str, LocalTask] = {}


class _Header(Struct):
    format: int
    content: msgspec.Raw


class MemoryFiles:
    """Bundles have a file of their own, since they can be large and seldom change."""

    def __init__(self, directory: Path) -> None:
        self._tasks = directory / "tasks"
        self._bundles = directory / "bundles"
        self._saved: dict[Path, object] = {}

    def load(self) -> tuple[Memory, dict[str, Bundle]]:
        return self._read(self._tasks, Memory) or Memory(), self._read(self._bundles, dict[str, Bundle]) or {}

    def unsaved(self, memory: Memory, bundles: dict[str, Bundle]) -> dict[Path, object]:
        """Copies of what has changed, which another thread may then `save`."""
        # Bundles first: one that no task needs is harmless, and a task without its bundle cannot restart.
        copies = {
            self._bundles: dict(bundles),
            self._tasks: Memory(memory.fence, dict(memory.tasks)),
        }
        return {path: copy for path, copy in copies.items() if copy != self._saved.get(path)}

    def save(self, copies: dict[Path, object]) -> None:
        """If it fails, the older record goes. After a reboot that would bring back tasks that have since been
        stopped and replaced, while with no record the agent waits for the server's word."""
        for path, copy in copies.items():
            content = msgspec.Raw(msgspec.msgpack.encode(copy))
            try:
                write_private(path, msgspec.msgpack.encode(_Header(FORMAT, content)))
            except Unavailable:
                self._saved.pop(self._tasks, None)
                with suppress(OSError):
                    self._tasks.unlink()
                    sync_folder(self._tasks.parent)
                raise
            self._saved[path] = copy

    def forget(self) -> None:
        for path in (self._tasks, self._bundles):
            path.unlink(missing_ok=True)

    def _read(self, path: Path, kind: type[T]) -> T | None:
        try:
            header = msgspec.msgpack.decode(path.read_bytes(), type=_Header)
            if header.format > FORMAT:
                raise Invalid(
                    f"{path} was written by a newer version of Orlop", "Upgrade Orlop on this node."
                )
            return msgspec.msgpack.decode(header.content, type=kind)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            # The drivers know what runs, and the server what should, so nothing here is beyond recovery.
            log.warning("a damaged file is ignored", path=str(path), cause=str(error))
            return None
