"""One run of a task, and what it holds while it lasts: pipes, ports and cgroups."""

import fcntl
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress
from functools import partial

from . import RECORD, ROOT_VARIABLE, TASKS, Ending, Start, User, View, cgroups, ports, processes, record
from .logs import LogWriter
from .loop import Loop
from .processes import Table
from .record import Record
from .spawn import Child

_FIFOS = {1: "stdout", 2: "stderr"}


class Run:
    def __init__(self, facts: Record, ending: Ending | None, loop: Loop) -> None:
        self.facts = facts
        self.ending = ending
        self.task = facts["request"]["task"]
        self.folder = f"{TASKS}/{self.task}"
        self.root = facts["request"]["program"]["environment"][ROOT_VARIABLE]
        self.pid = facts["pid"]
        self.family = {self.pid: facts["start"]}  # The processes known to be its own, with their start times.
        self.session: int | None = self.pid  # None if that number may since have gone to a stranger.
        self.adopted = False  # It is not our child, so we hear of neither its exit nor its orphans.
        self.paused = False
        self.command_over = False
        self.code: int | None = None
        self.kill_at: float | None = None
        self._stop_signal = 0
        self._signal_sent = 0
        self._loop = loop
        self._claims: list[socket.socket] = []
        self._pipes: dict[int, int] = {}
        self._log: LogWriter | None = None

    @classmethod
    def begin(cls, request: Start, old_ports: list[int], boot_id: str, loop: Loop) -> tuple["Run", Child]:
        """Forks and records the run. If that fails, nothing is left of it."""
        folder, program = f"{TASKS}/{request['task']}", request["program"]
        with ExitStack() as always, ExitStack() as on_failure:
            allotted, claims = [], []
            for index, wish in enumerate(request["ports"]):
                port, claim = ports.allot(wish, old_ports[index] if index < len(old_ports) else 0)
                allotted.append(port)
                claims.append(on_failure.enter_context(claim))
                program["environment"].update(dict.fromkeys(wish["variables"], str(port)))
            paths, warning = _create_cgroups(request)
            for path in paths:
                on_failure.callback(cgroups.remove, path)
            stdio = [always.enter_context(open(os.devnull, "rb", buffering=0)).fileno()]
            for name in _FIFOS.values():
                stdio.append(_make_fifo(f"{folder}/{name}", program["user"]))
                always.callback(os.close, stdio[-1])
            child = Child(program, stdio, paths, durable=(f"{folder}/{RECORD}", folder))
            on_failure.enter_context(child.gate)
            facts = Record(
                request=request,
                boot_id=boot_id,
                pid=child.pid,
                start=child.start,
                ports=allotted,
                cgroups=paths,
                warning=warning,
            )
            run = cls(facts, None, loop)
            run._claims = claims
            on_failure.callback(run._close_pipes)
            run._open_pipes()
            record.save(folder, facts)
            on_failure.pop_all()
        return run, child

    def adopt(self) -> None:
        """Takes over from a keeper that died."""
        self.adopted = True
        if not self.is_alive():
            self.session = None
        self.paused = processes.is_stopped(self.pid, self.facts["start"])
        for wish, port in zip(self.facts["request"]["ports"], self.facts["ports"], strict=True):
            if claim := ports.claim(wish["protocol"], port):
                self._claims.append(claim)
        with suppress(FileNotFoundError):
            self._open_pipes()

    def view(self) -> View:
        request = self.facts["request"]
        return View(
            run_id=request["run_id"],
            pid=self.pid,
            ports=self.facts["ports"],
            warning=self.facts["warning"],
            marks=request["marks"],
            ending=self.ending,
            paused=self.paused and not self.ending,
        )

    def is_alive(self) -> bool:
        return processes.is_alive(self.pid, self.facts["start"])

    def stop(self, number: int, grace_s: float) -> None:
        """A repeated request may shorten the grace, but not lengthen it."""
        deadline = time.monotonic() + grace_s
        self.kill_at = deadline if self.kill_at is None else min(self.kill_at, deadline)
        self._stop_signal = number

    def unpause(self) -> None:
        self.paused = False
        for pid, start in Table(processes.all_pids()).family(self.family).items():
            processes.send(pid, start, signal.SIGCONT)

    def command_ended(self, code: int | None) -> None:
        self.command_over, self.code = True, code
        # In a stop, the rest keep their grace: the command may have been only a shell around the real work.
        if self.kill_at is None:
            self.kill_at = time.monotonic()

    def signal_family(self) -> None:
        """Sends the stop signal once, and SIGKILL whenever it is called after the grace."""
        assert self.kill_at is not None
        if self._stop_signal != self._signal_sent:
            self._signal_sent = self._stop_signal
            for pid, start in self.family.items():
                processes.send(pid, start, self._stop_signal)
            if self.paused:
                self.unpause()
        if time.monotonic() >= self.kill_at:
            for pid, start in list(self.family.items()):
                if not processes.send(pid, start, signal.SIGKILL):
                    del self.family[pid]  # Another user's by now, through sudo, say. Waiting would not end.

    def finish(self) -> None:
        """Called once no process of it is left."""
        self._close_pipes()
        for claim in self._claims:
            claim.close()
        killed = self.code != 0 and any(map(cgroups.ran_out_of_memory, self.facts["cgroups"]))
        self.ending = Ending(code=self.code, out_of_memory=killed)
        with suppress(OSError):  # An agent that is there still hears of it.
            record.save_ending(self.folder, self.ending)

    def _open_pipes(self) -> None:
        request = self.facts["request"]
        self._log = LogWriter(self.folder, request["log_bytes"], request["log_files"])
        for stream, name in _FIFOS.items():
            # Open for writing too, it never reports an end, which we would have to stop watching for.
            self._pipes[stream] = os.open(f"{self.folder}/{name}", os.O_RDWR | os.O_NONBLOCK)
            self._loop.watch(self._pipes[stream], partial(self._collect, stream))

    def _collect(self, stream: int, size: int = 2**16) -> None:
        assert self._log
        with suppress(BlockingIOError):
            self._log.write(stream, os.read(self._pipes[stream], size))

    def _close_pipes(self) -> None:
        for stream, pipe in self._pipes.items():
            assert self._log
            self._collect(stream, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
            self._log.flush(stream)
            self._loop.forget(pipe)
            os.close(pipe)
        self._pipes.clear()


def _create_cgroups(request: Start) -> tuple[list[str], str]:
    if not request["limits"]:
        return [], ""
    name = f"orlop-{request['task']}-{request['run_id']}"
    return cgroups.create(name, request["limits"], cgroups.own_cgroups())


def _make_fifo(path: str, user: User | None) -> int:
    """The task's end of a named pipe.

    It is open for reading too, so the task never gets SIGPIPE. If the keeper dies, output waits in the pipe
    for the next one, which can open it by name.
    """
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    if user:  # Or else it could not open /dev/stdout.
        os.chown(path, user["uid"], user["gid"])
    return os.open(path, os.O_RDWR)
