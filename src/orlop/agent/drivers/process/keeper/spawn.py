"""From fork to exec."""

import ctypes
import fcntl
import os
import resource
import signal
import socket
import termios
from collections.abc import Sequence
from typing import NoReturn

from . import Program, cgroups, processes

_PR_SET_CHILD_SUBREAPER = 36
_GATE = 3
_prctl = ctypes.CDLL(None).prctl


def become_subreaper() -> None:
    """Makes orphans among our descendants our children, instead of init's. It lasts across exec."""
    _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


class Child:
    """A process that runs its program only once released, and exits if the keeper dies before that.

    The pause lets its pid be recorded first, so that no task ever runs unknown to the next keeper.
    """

    def __init__(
        self, program: Program, stdio: Sequence[int], cgroup_paths: list[str], *, durable: Sequence[str] = ()
    ) -> None:
        self.gate, theirs = socket.socketpair()
        with theirs:
            self.pid = os.fork()
            if not self.pid:
                _become(program, [*stdio, theirs.fileno()], cgroup_paths, durable)
        process = processes.look_up(self.pid)
        assert process, "a child stays in /proc until we reap it"
        self.start = process.start

    def release(self) -> None:
        self.gate.send(b"!")

    def failure(self) -> str:
        """Why it could not run its program, or empty if it does. Known once `gate` is readable."""
        with self.gate:
            try:
                return self.gate.recv(4096).decode(errors="replace")
            except ConnectionError:
                return "it was killed before it began"


def _become(
    program: Program, descriptors: list[int], cgroup_paths: list[str], durable: Sequence[str]
) -> NoReturn:
    step = "set up its process"
    try:
        _detach(descriptors)
        if not os.read(_GATE, 1):
            os._exit(127)
        step = "record its start"
        for path in durable:  # Here the waits for the disk overlap, and hold up no other task.
            os.fsync(os.open(path, os.O_RDONLY))
        step = "join its cgroup"
        for path in cgroup_paths:
            cgroups.join(path)
        step = f"enter {program['folder']}"
        os.chdir(program["folder"])
        for name, amounts in program["ulimits"].items():
            step = f"set the ulimit {name.removeprefix('RLIMIT_').lower()}"
            resource.setrlimit(getattr(resource, name), amounts)
        if user := program["user"]:
            step = f"become user {user['uid']}"
            os.setgroups(user["groups"])
            os.setgid(user["gid"])
            os.setuid(user["uid"])
        step = f"run {program['argv'][0]}"
        _exec(program["argv"], program["environment"])
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        os.write(_GATE, f"cannot {step}: {reason}".encode(errors="replace"))
    finally:
        os._exit(127)


def _detach(descriptors: list[int]) -> None:
    signal.set_wakeup_fd(-1)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number, inheritable=number != _GATE)
    # Exec would close these too, but until then they would keep the keeper's lock and port claims alive.
    os.closerange(_GATE + 1, os.sysconf("SC_OPEN_MAX"))
    os.setsid()
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    os.umask(0o022)
    become_subreaper()


def _exec(argv: list[str], environment: dict[str, str]) -> None:
    # Not os.execvpe: it imports a module, and copies the environment again for each folder that it tries.
    folders = [] if "/" in argv[0] else environment.get("PATH", os.defpath).split(":")
    candidates = (f"{folder or '.'}/{argv[0]}" for folder in folders)
    found = (path for path in candidates if os.access(path, os.X_OK) and not os.path.isdir(path))
    path = next(found, None) if folders else argv[0]
    if path is None:
        raise LookupError("it is not on the task's PATH")
    os.execve(path, argv, environment)
