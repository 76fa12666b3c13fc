"""Processes as /proc shows them. A pid is reused, so a process is known by its pid and its start time."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_FEW = 500


class Process(NamedTuple):
    pid: int
    start: int  # In clock ticks since the boot.
    parent: int
    session: int
    alive: bool
    stopped: bool


def boot_id() -> str:
    """Differs after each boot of this machine."""
    return _read("/proc/sys/kernel/random/boot_id").decode().strip()


def look_up(pid: int) -> Process | None:
    # The name comes before these fields, and may itself hold spaces and brackets.
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(maxsplit=20)
    if not fields:
        return None
    # A process whose first thread has ended looks like a zombie, though its other threads run.
    alive = fields[0] not in b"ZX" or int(fields[17]) > 1
    return Process(pid, int(fields[19]), int(fields[1]), int(fields[3]), alive, fields[0] == b"T")


def is_alive(pid: int, start: int) -> bool:
    process = look_up(pid)
    return process is not None and process.start == start and process.alive


def is_stopped(pid: int, start: int) -> bool:
    process = look_up(pid)
    return process is not None and process.start == start and process.stopped


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def pids_since(pid: int) -> Iterable[int]:
    """At least the pids given out after `pid`. That is far fewer than all if it is recent."""
    latest = int(_read("/proc/loadavg").rpartition(b" ")[2] or 0)
    return range(pid + 1, latest + 1) if pid <= latest < pid + _FEW else all_pids()


def variable(pid: int, name: str) -> str:
    """Its value when the process began, or empty if that cannot be read."""
    environment = b"\0" + _read(f"/proc/{pid}/environ", 2**21)
    return os.fsdecode(environment.partition(f"\0{name}=".encode())[2].partition(b"\0")[0])


def send(pid: int, start: int, number: int) -> bool:
    """Signals that very process, if it is still there. False if we may not."""
    handle = None
    # A pidfd goes on naming the process that we then check. Without one (before Linux 5.3), the pid would
    # have to be reused between the check and the next line.
    with suppress(OSError, AttributeError):
        handle = os.pidfd_open(pid)
    try:
        if not is_alive(pid, start):
            return True
        if handle is None:
            os.kill(pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    finally:
        if handle is not None:
            os.close(handle)
    return True


class Table:
    """The living among some pids, at about one moment."""

    def __init__(self, pids: Iterable[int]) -> None:
        self.processes = {found.pid: found for pid in pids if (found := look_up(pid)) and found.alive}
        self.children: dict[int, list[Process]] = {}
        for process in self.processes.values():
            self.children.setdefault(process.parent, []).append(process)

    def family(self, known: dict[int, int]) -> dict[int, int]:
        """Those of `known` that live, then their descendants. Both map pids to start times."""
        family = {
            pid: start
            for pid, start in known.items()
            if pid in self.processes and self.processes[pid].start == start
        }
        unvisited = list(family)
        while unvisited:
            for child in self.children.get(unvisited.pop(), ()):
                if child.pid not in family:
                    family[child.pid] = child.start
                    unvisited.append(child.pid)
        return family


def _read(path: str, size: int = 4096) -> bytes:
    # Several times quicker than open(), which counts when a thousand processes are listed.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
