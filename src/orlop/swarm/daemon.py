"""The loop, its log and its pid file."""

import asyncio
import fcntl
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import structlog

from orlop.model.errors import Conflict, OrlopError, Unavailable
from orlop.model.files import claim_folder, disk_error
from orlop.swarm.autoscaler import Autoscaler
from orlop.swarm.manager import Manager
from orlop.swarm.report import Report, make_report, task_lines
from orlop.swarm.settings import Settings

_REPORT_EVERY_S = 60
_REST = 4  # Times as long as a turn took, at least, so that a large Swarm's manager is not kept busy by us.
_IDLE_TURNS = 5  # In a row, before leaving. Whoever started us may be just about to make a service.

log = logging.getLogger("orlop.swarm")


class AlreadyRunning(Conflict):
    pass


async def dry_run(settings: Settings, directory: Path) -> Report:
    manager = Manager(settings.engines)
    try:
        autoscaler = Autoscaler(settings, directory, manager, await _greet(manager, settings))
        await autoscaler.look()
        return make_report(autoscaler.snapshot, autoscaler.books, autoscaler.decision)
    finally:
        await manager.close()


async def run(settings: Settings, directory: Path, interval_s: float, started: Callable[[], None]) -> None:
    """Until a signal. What is wrong at the start is an error, and what goes wrong later is waited out."""
    async with AsyncExitStack() as stack:
        stack.enter_context(_alone(directory, settings.pid_file or directory / "autoscaler.pid"))
        manager = Manager(settings.engines)
        stack.push_async_callback(manager.close)
        autoscaler = Autoscaler(settings, directory, manager, await _greet(manager, settings))
        stack.push_async_callback(autoscaler.close)
        _set_up_logging(settings)
        started()
        log.info("watching the Swarm %s, with its state in %s", autoscaler.books.swarm_id, directory)
        loop = asyncio.create_task(_keep_turning(autoscaler, settings, interval_s))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, loop.cancel)
        with suppress(asyncio.CancelledError):
            await loop


async def _greet(manager: Manager, settings: Settings) -> str:
    for _ in settings.engines[1:]:  # Each failure moves it on to the next.
        with suppress(Unavailable):
            return await manager.swarm_id()
    return await manager.swarm_id()


async def _keep_turning(autoscaler: Autoscaler, settings: Settings, interval_s: float) -> None:
    reported_at, last_failure, idle_turns = -math.inf, "", 0
    while not (settings.terminate_when_idle and idle_turns >= _IDLE_TURNS):
        start = time.monotonic()
        try:
            await autoscaler.turn()
        except Exception as error:  # Machines cost money while we are away, so not even a bug ends the loop.
            if str(error) != last_failure:
                log.error("%s", error, exc_info=not isinstance(error, OrlopError))
            last_failure, idle_turns = str(error), 0
        else:
            if last_failure:
                log.info("all is well again")
            last_failure, idle_turns = "", idle_turns + 1 if autoscaler.is_idle else 0
            if start >= reported_at + _REPORT_EVERY_S:
                reported_at = start
                _log_state(autoscaler, settings)
        await asyncio.sleep(max(interval_s, min(_REST * (time.monotonic() - start), 10)))
    log.info("there is nothing left to manage")


def _log_state(autoscaler: Autoscaler, settings: Settings) -> None:
    report = make_report(autoscaler.snapshot, autoscaler.books, autoscaler.decision)
    for line in (*report.lines(), *task_lines(autoscaler.snapshot, settings.log_variables)):
        log.info("%s", line)


@contextmanager
def _alone(directory: Path, pid_file: Path) -> Iterator[None]:
    """It is the locks that count, so a pid that a crash has left behind does no harm."""
    try:
        folder = claim_folder(directory, "autoscaler")
    except Conflict as error:
        raise AlreadyRunning(error.message, error.hint) from None
    with folder:
        try:
            pid_file.parent.mkdir(parents=True, exist_ok=True)
            file = pid_file.open("a")
        except OSError as error:
            raise disk_error(pid_file, error) from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise AlreadyRunning(f"another autoscaler holds {pid_file}") from None
            file.truncate(0)
            print(os.getpid(), file=file, flush=True)
            try:
                yield
            finally:
                file.truncate(0)


class _OneLine(logging.Formatter):
    """Names, labels and the output of commands are other people's text."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        record.message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.message)
        return super().formatMessage(record)


def _set_up_logging(settings: Settings) -> None:
    """The standard library's, in whose terms Galaxy's log_format and log_level are."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine(settings.log_format))
    log.addHandler(handler)
    log.setLevel(settings.log_level)
    structlog.configure(
        processors=[
            lambda _, __, event: ": ".join(str(event[key]) for key in ("event", "cause") if key in event)
        ],
        logger_factory=lambda *_: log,
    )
