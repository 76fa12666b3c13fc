"""What the agent asks of a driver.

A driver decides nothing: when to start, restart, probe or stop is the supervisor's affair. It marks all
that it creates with its `owner`, and never touches what lacks that mark. Every call may be repeated, or
cancelled at any point, without harm. Failures are `CouldNotStart` where the task is at fault, `NotFound` for
an unknown task or volume, and `Unavailable` where the machinery is, each with the cause and what to try.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from orlop.model.node import Endpoint, VolumeReport
from orlop.model.spec import HealthCheck, RegistryLogin, TaskSpec

STDOUT = 1
STDERR = 2


@dataclass(frozen=True)
class Site:
    """Where a driver works."""

    owner: str  # Unique to this agent, and the same after each of its restarts.
    directory: Path  # The driver's own, and private to this user.
    bind_address: str  # Where ports that the node chooses listen, unless a port names an address.
    fetch_blob: Callable[[str], AsyncIterator[bytes]]  # By SHA-256.
    warn: Callable[[str], None]


@dataclass(frozen=True)
class GuestLink:
    """A guest's way onto the cluster's network. All but the MTU and `search` is the same on every node."""

    tap: str  # It exists and is routed. The agent removes it when the task has ended.
    mac: str
    address: str
    prefix: int
    gateway: str  # Also the DNS server.
    mtu: int
    search: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    """A task, ready to run.

    In `spec`, templates are expanded, anonymous volumes have names, project mounts have become binds, and
    the environment has the ORLOP_ variables.
    """

    task_id: str
    cluster_id: str
    incarnation: str
    app: str
    service: str
    slot: int
    spec: TaskSpec
    gpus: tuple[str, ...] = ()  # Device indices or UUIDs, as CUDA_VISIBLE_DEVICES takes them.
    contents: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # By File.content.
    login: RegistryLogin | None = field(default=None, repr=False)
    fresh: bool = False  # Discard what earlier attempts changed outside their mounts.
    resumes: str = ""  # Its first start carries on the guest that this task was when it was suspended.
    paused: bool = False  # It is to be paused once started, so a driver that can may start it so.
    # These are given to `start`, and only for a task that is on the cluster's network.
    address: str = ""  # A container's.
    guest: GuestLink | None = None


@dataclass(frozen=True)
class Started:
    run_id: str  # Differs for each start of the task, and is the same whenever that start is looked at.
    endpoints: tuple[Endpoint, ...] = ()  # In the order of spec.ports.
    pid: int = 0  # Of a process task's command.
    ip: str = ""  # The task's own address, where it has one that the agent can reach.
    image_health: HealthCheck | None = None  # The image's own check, which the agent runs.
    warning: str = ""  # What could not be honoured, such as a limit.
    image_volumes: tuple[str, ...] = ()  # Named volumes made for the VOLUMEs that the image declares.
    paused: bool = False


@dataclass(frozen=True)
class Exit:
    code: int | None  # 128 + N for signal N. None where it vanished and nobody saw how.
    out_of_memory: bool = False


@dataclass(frozen=True)
class Found:
    """A task of ours that exists. It runs if it has `started` and no `exit`."""

    task_id: str
    cluster_id: str
    incarnation: str
    app: str
    service: str
    started: Started | None
    exit: Exit | None


@dataclass(frozen=True)
class Output:
    """A line of a task's log with its line feed, or a part of one that was too long or never finished."""

    time_ns: int
    stream: int
    data: bytes


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    tty: bool = False
    stdin: bool = False
    user: str = ""
    working_dir: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    privileged: bool = False


class Session(Protocol):
    """A command that runs inside a task."""

    async def read(self) -> tuple[int, bytes] | None:
        """The next output and its stream, or None at the end."""

    async def write(self, data: bytes) -> None: ...

    async def close_input(self) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...

    async def wait(self) -> int:
        """The exit code, once `read` has come to the end."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Engine:
    id: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    data_directory: Path | None = None  # Its disk is watched for space.
    guest_store: str = ""  # Equal for drivers that can resume what each other has suspended.


class Driver(Protocol):
    async def open(self) -> Engine:
        """Connects. After `Unavailable` it may be called again."""

    async def close(self) -> None:
        """Lets go, and leaves the tasks running."""

    async def survey(self) -> list[Found]: ...

    async def prepare(self, launch: Launch) -> None:
        """Gets the image and checks what can be checked, such as the program and bind sources.

        It creates no task, so it also serves to try a spec before anything is changed.
        """

    async def start(self, launch: Launch) -> Started:
        """Starts a prepared task, or starts it again after an exit. One that runs is left running."""

    async def wait(self, task_id: str) -> Exit:
        """Returns when the task is not running. It rides out restarts of the engine."""

    async def stop(self, task_id: str, signal: str, grace_s: float) -> None:
        """Signals (empty: the usual signal), kills all of it after the grace, and returns once it is over."""

    async def pause(self, task_id: str) -> None:
        """Freezes all of it. It still counts as running, and `stop` wakes it. A refusal is a `Conflict`."""

    async def unpause(self, task_id: str) -> None: ...

    async def suspend(self, task_id: str) -> str:
        """Saves a guest's memory and ends its run. After a `Conflict` it runs on as it was.

        Returns the `guest_store` that has the memory, or nothing if only this driver does. It is good for one
        resume, and `remove` deletes it.
        """

    async def remove(self, task_id: str) -> None:
        """Kills it and deletes its remains, logs included. Volumes stay."""

    def logs(
        self, task_id: str, *, follow: bool, tail: int | None, after_ns: int
    ) -> AsyncGenerator[Output, None]:
        """Output later than `after_ns`. Following ends with the last line of the current run."""

    async def execute(self, task_id: str, command: Command) -> Session: ...

    async def volumes(self) -> list[VolumeReport]:
        """The named volumes that are local to this machine, whoever made them."""

    def export_volume(self, name: str) -> AsyncGenerator[bytes, None]:
        """Its files as a tar, with paths relative to the volume's root."""

    async def import_volume(self, name: str, tar: AsyncIterator[bytes]) -> None:
        """Creates it from such a tar. One that exists and is not empty is a `Conflict`."""

    async def remove_volume(self, name: str) -> None:
        """One that is in use is a `Conflict`."""

    async def prune(self, images_in_use: Collection[str]) -> None:
        """Removes networks that we made, and images that we fetched, once nothing uses them."""
