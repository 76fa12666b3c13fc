"""What becomes of a task whose attempt has ended."""

import signal
from typing import NamedTuple

from msgspec.structs import replace

from orlop.agent.drivers.base import Exit
from orlop.agent.memory import LocalTask
from orlop.model.spec import ServiceSpec
from orlop.model.status import Failure, TaskState, TaskStatus
from orlop.model.units import plural

STEADY_AFTER_S = 10.0  # A run this long ends a string of failures.
_FIRST_BACK_OFF_S = 0.25
_LONGEST_BACK_OFF_S = 30.0


class Ending(NamedTuple):
    failure: Failure  # Empty for exit 0.
    message: str
    exit_code: int | None = None
    output: str = ""
    is_blameless: bool = False  # The node was at fault, so the task's policy has no say.


def ending_of(exit: Exit, output: str) -> Ending:
    if exit.code is None:
        message = "it vanished, leaving no exit code"
    elif exit.out_of_memory:
        message = f"it ran out of memory (exit {exit.code})"
    elif 0 < exit.code - 128 < signal.SIGRTMIN:
        message = f"it was killed by signal {exit.code - 128} (exit {exit.code})"
    else:
        message = f"it exited with {exit.code}"
    return Ending("" if exit.code == 0 else "exit", message, exit.code, output)


def after(task: LocalTask, spec: ServiceSpec | None, ending: Ending, ran_s: float) -> tuple[LocalTask, float]:
    """The task as it is next, and how long it must wait if that is another attempt."""
    was = task.status
    task = replace(task, ending="", fresh=ending.failure == "unhealthy")
    status = TaskStatus(
        TaskState.FAILED,
        was.attempt,
        was.serial,
        exit_code=ending.exit_code,
        failure=ending.failure or "exit",
        failures=was.failures + 1,
        message=ending.message,
        last_output=ending.output,
    )
    policy = spec.restart if spec else None
    if not ending.failure and not (spec and spec.restart.condition == "any" and not spec.mode.is_job):
        return replace(task, status=TaskStatus(TaskState.COMPLETED, was.attempt, was.serial, exit_code=0)), 0
    if (
        policy is None
        or ending.failure in ("time-limit", "resume")
        or (policy.condition == "no" and not ending.is_blameless)
    ):
        return replace(task, status=status), 0
    used = 0 if 0 < policy.window_s <= ran_s else task.restarts_used
    if not ending.is_blameless:
        if policy.max_attempts is not None and used >= policy.max_attempts:
            message = (
                f"{ending.message}, and its allowance of {plural(policy.max_attempts, 'restart')} is used up"
            )
            return replace(task, status=replace(status, message=message)), 0
        used += 1
    if not ending.failure:
        status = replace(status, message=f"{ending.message}; to let it finish, set `restart: on-failure`")
    status = replace(status, state=TaskState.RESTARTING, attempt=was.attempt + 1)
    return replace(task, status=status, restarts_used=used), max(policy.delay_s, back_off_s(status.failures))


def back_off_s(failures: int) -> float:
    """The first restart is immediate, since most deaths are one of a kind."""
    return 0 if failures < 2 else min(_FIRST_BACK_OFF_S * 2.0 ** min(failures - 2, 20), _LONGEST_BACK_OFF_S)
