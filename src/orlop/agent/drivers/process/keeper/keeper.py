"""Answering agents, and seeing each run through to its end."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

from . import PROTOCOL, RECORD, TASKS, Program, Refused, Start, cgroups, families, processes, record
from .loop import Connection, Loop, Message
from .processes import Table
from .run import Run
from .spawn import Child

# Nothing tells us when a process ends that is not our child, so while we wait for one, we look.
_LOOK_INTERVAL_S = 0.25
_MOST_PAUSE_ROUNDS = 50


class _Command(NamedTuple):
    """What `execute` started."""

    run: Run
    child: Child
    caller: Connection


class Keeper:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._boot_id = processes.boot_id()
        self._runs: dict[str, Run] = {}  # The latest of each task.
        self._active: dict[str, Run] = {}
        self._children: dict[int, Run] = {}
        self._commands: dict[int, _Command] = {}
        self._connections: set[Connection] = set()
        self._agents: set[Connection] = set()
        self._dead_cgroups: list[str] = []
        self._look_at: float | None = None
        for task in os.listdir(TASKS):
            self._load(task)

    def connect(self, peer: socket.socket) -> None:
        self._connections.add(Connection(self._loop, peer, self._answer, self._disconnect))

    def serve(self) -> None:
        """Returns when there is no agent, and nothing to keep for one."""
        while self._connections or self._active:
            try:
                self._turn()
            except OSError:  # Out of descriptors or memory. That may pass, and our exit would not help.
                time.sleep(_LOOK_INTERVAL_S)

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                code = code if code >= 0 else 128 - code
                if command := self._commands.pop(pid, None):
                    with suppress(OSError):  # The others must be reaped all the same.
                        self._command_ended(command, code)
                    continue
                if run := self._children.pop(pid, None):
                    run.command_ended(code)
                self._look_at = 0

    def _turn(self) -> None:
        self._loop.run_once(None if self._look_at is None else max(0, self._look_at - time.monotonic()))
        # Once for all that has happened, since listing the machine's processes is the costly part.
        if self._look_at is not None and time.monotonic() >= self._look_at:
            self._look()

    def _load(self, task: str) -> None:
        try:
            run = Run(*record.load(f"{TASKS}/{task}"), self._loop)
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError, LookupError, TypeError) as error:
            print(f"the record of task {task} is unreadable: {error!r}", file=sys.stderr)
            return
        self._runs[task] = run
        if run.ending:
            return
        if run.facts["boot_id"] == self._boot_id:
            run.adopt()
            self._active[task] = run
            self._look_at = 0
        else:
            run.finish()

    # Requests

    def _answer(self, caller: Connection, request: Message) -> None:
        try:
            match request["op"]:
                case "hello":
                    reply = self._hello(caller)
                case "start":
                    reply = self._start(caller, request)
                case "stop":
                    reply = self._stop(request)
                case "pause":
                    reply = self._pause(request)
                case "forget":
                    reply = self._forget(request["task"])
                case "execute":
                    reply = self._execute(caller, request)
                case unknown:
                    raise ValueError(f"there is no operation {unknown!r}")
        except Refused as refusal:
            reply = _refusal(*refusal.args)
        except Exception as error:  # One request must not cost every task its parent.
            reply = {"error": {"code": "unavailable", "message": f"the keeper could not do that: {error}"}}
        if reply is not None:
            caller.send({"id": request["id"], **reply})

    def _hello(self, caller: Connection) -> Message | None:
        if self._look_at is not None:
            self._look()
        self._agents.add(caller)
        views = {task: run.view() for task, run in self._runs.items()}
        return {"protocol": PROTOCOL, "pid": os.getpid(), "tasks": views}

    def _start(self, caller: Connection, request: Message) -> Message | None:
        start = cast(Start, request["start"])
        last = self._runs.get(start["task"])
        if last and (not last.ending or last.facts["request"]["run_id"] == start["run_id"]):
            return {"view": last.view()}
        run, child = Run.begin(start, last.facts["ports"] if last else [], self._boot_id, self._loop)
        self._runs[run.task] = self._active[run.task] = self._children[child.pid] = run
        self._announce(run.task)
        self._release(child, caller, {"id": request["id"], "view": run.view()})
        return None

    def _stop(self, request: Message) -> Message | None:
        if run := self._active.get(request["task"]):
            run.stop(request["signal"], request["grace_s"])
            self._look_at = 0
        return {}

    def _pause(self, request: Message) -> Message | None:
        run = self._active.get(request["task"])
        if run is None or run.command_over:
            return _conflict(f"task {request['task']} is not running")
        if not request["paused"]:
            run.unpause()
        elif not self._stop_family(run):
            run.unpause()
            return _conflict("some of its processes cannot be stopped, being another user's or too many")
        self._announce(run.task)
        return {}

    def _stop_family(self, run: Run) -> bool:
        """One may fork just before the signal reaches it, so this goes on until no new one turns up."""
        run.paused = True
        stopped: set[tuple[int, int]] = set()
        for _ in range(_MOST_PAUSE_ROUNDS):
            families.refresh(Table(processes.all_pids()), run)
            if not (new := [member for member in run.family.items() if member not in stopped]):
                return True
            if not all(processes.send(pid, start, signal.SIGSTOP) for pid, start in new):
                break
            stopped.update(new)
        return False

    def _forget(self, task: str) -> Message | None:
        if task in self._active:
            raise ValueError(f"task {task} still runs")
        if run := self._runs.get(task):
            with suppress(FileNotFoundError):
                os.unlink(f"{run.folder}/{RECORD}")
            del self._runs[task]
            self._announce(task)
        return {}

    def _execute(self, caller: Connection, request: Message) -> Message | None:
        run = self._active.get(request["task"])
        if run is None or run.command_over:
            return _conflict(f"task {request['task']} is not running")
        if run.paused:
            return _conflict(f"task {request['task']} is paused")
        own = run.facts["request"]["program"]
        program = Program(
            argv=request["argv"],
            environment=own["environment"] | request["environment"],
            folder=request["folder"] or own["folder"],
            user=request.get("user", own["user"]),
            ulimits=own["ulimits"],
        )
        child = Child(program, caller.descriptors, run.facts["cgroups"])
        caller.close_descriptors()
        run.family[child.pid] = child.start
        self._commands[child.pid] = _Command(run, child, caller)
        self._release(child, caller, {"id": request["id"]})
        return None

    def _release(self, child: Child, caller: Connection, reply: Message) -> None:
        self._loop.watch(child.gate.fileno(), partial(self._report_exec, child, caller, reply))
        with suppress(ConnectionError):  # It has died already, and the gate will say so.
            child.release()

    def _report_exec(self, child: Child, caller: Connection, reply: Message) -> None:
        self._loop.forget(child.gate.fileno())
        failure = child.failure()
        caller.send(reply | _refusal(failure) if failure else reply)

    def _announce(self, task: str) -> None:
        run = self._runs.get(task)
        for agent in self._agents:
            agent.send({"changed": task, "view": run and run.view()})

    def _disconnect(self, caller: Connection) -> None:
        self._connections.discard(caller)
        self._agents.discard(caller)
        for pid, command in self._commands.items():
            if command.caller is caller:
                processes.send(pid, command.child.start, signal.SIGSTOP)  # So that it starts no more.
                family = Table(processes.all_pids()).family({pid: command.child.start})
                for member, start in family.items():
                    processes.send(member, start, signal.SIGKILL)

    # Endings

    def _command_ended(self, command: _Command, code: int) -> None:
        run, child, caller = command
        caller.send({"code": code})
        run.family = {pid: start for pid, start in run.family.items() if processes.is_alive(pid, start)}
        if not run.ending:  # What it leaves in the background lasts as long as the task.
            families.claim_orphans(Table(processes.pids_since(child.pid)), self._active.values(), run)
        if run.kill_at is not None:
            self._look_at = 0

    def _look(self) -> None:
        adopted = [run for run in self._active.values() if run.adopted]
        for run in adopted:
            if not run.command_over and not run.is_alive():
                run.command_ended(None)
        ending = [run for run in self._active.values() if run.kill_at is not None]
        if ending:
            self._sweep(ending)
        self._dead_cgroups = [path for path in self._dead_cgroups if not cgroups.remove(path)]

        now = time.monotonic()
        waits_s = [_LOOK_INTERVAL_S] if adopted or self._dead_cgroups else []
        for run in ending:
            if not run.ending and run.kill_at is not None:
                waits_s.append(min(run.kill_at - now, _LOOK_INTERVAL_S) if run.kill_at > now else 0.05)
        self._look_at = now + min(waits_s) if waits_s else None

    def _sweep(self, ending: list[Run]) -> None:
        # A command that runs undisturbed cannot be of another task, and most processes are such commands.
        undisturbed = {pid for pid, run in self._children.items() if run.kill_at is None}
        table = Table(pid for pid in processes.all_pids() if pid not in undisturbed)
        # In doubt, a leftover gets the longest grace.
        bereft = [run for run in ending if run.command_over]
        heir = max(bereft, key=lambda run: run.kill_at or 0, default=None)
        families.claim_orphans(table, self._active.values(), heir)
        families.claim_strays(table, [run for run in ending if run.adopted])
        for run in ending:
            families.refresh(table, run)
            run.signal_family()
            if run.command_over and not run.family:
                run.finish()
                del self._active[run.task]
                self._dead_cgroups += [path for path in run.facts["cgroups"] if not cgroups.remove(path)]
                self._announce(run.task)


def _conflict(message: str) -> Message:
    return {"error": {"code": "conflict", "message": message}}


def _refusal(message: str, hint: str = "") -> Message:
    return {"error": {"code": "could_not_start", "message": message, "hint": hint}}
