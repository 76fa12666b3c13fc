"""What is wanted of a task, and what was observed of it."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from orlop.model.node import Endpoint


class Desired(StrEnum):
    RUN = "run"
    RETIRE = "retire"  # Runs on until its successor is ready. To its agent this is RUN.
    STOP = "stop"  # Its logs stay.
    REMOVE = "remove"


class TaskState(StrEnum):
    """In the order in which an attempt passes through them."""

    PENDING = "pending"
    ASSIGNED = "assigned"
    RESTARTING = "restarting"  # Waits out its back-off.
    PREPARING = "preparing"
    RUNNING = "running"
    STOPPING = "stopping"
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"
    SUSPENDED = "suspended"  # A guest whose memory is saved. Another task of its slot may resume it.


FINISHED = frozenset({TaskState.COMPLETED, TaskState.FAILED, TaskState.STOPPED, TaskState.SUSPENDED})
_RANK = {state: rank for rank, state in enumerate(TaskState)}

Health = Literal["", "starting", "healthy", "unhealthy"]  # Empty without a health check.
Failure = Literal["", "start", "exit", "unhealthy", "time-limit", "resume"]


class Freeze(Struct, frozen=True, array_like=True, gc=False):
    """The latest order to pause a task, to suspend it, or to let it run again."""

    kind: Literal["", "pause", "suspend"] = ""
    number: int = 0  # Tells one order from the next, so that the failure of one is not taken for another's.


class TaskStatus(Struct, frozen=True, omit_defaults=True, gc=False):
    state: TaskState = TaskState.PENDING
    attempt: int = 0
    serial: int = 0  # Orders the reports within one state.
    health: Health = ""
    pid: int = 0
    ip: str = ""
    endpoints: tuple[Endpoint, ...] = ()
    image_volumes: tuple[str, ...] = ()
    warning: str = ""
    paused: bool = False  # It counts as running all the same, and keeps its room.
    saved_in: str = ""  # The guest store that has its memory. Empty if only its own node does.
    failed_freeze: int = 0  # The number of the last that could not be carried out,
    freeze_error: str = ""  # and why.
    # How the last attempt ended. These carry over, so that a merged or missed report hides no failure.
    exit_code: int | None = None
    failure: Failure = ""
    failures: int = 0  # In a row, without a steady run between them.
    message: str = ""
    last_output: str = ""

    def follows(self, other: "TaskStatus") -> bool:
        """False for a late or repeated report, which is then harmless."""
        ours = (self.attempt, _RANK[self.state], self.serial)
        return ours > (other.attempt, _RANK[other.state], other.serial)
