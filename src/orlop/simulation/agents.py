"""A node that runs nothing. Its decisions are the real agent's; only the driver is made up."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from orlop.agent.drivers.base import Exit, Found, Started
from orlop.agent.memory import LocalTask, Memory
from orlop.agent.supervisor import Action, Instruction, Supervisor
from orlop.model.node import Endpoint, NodeFacts
from orlop.model.spec import HealthCheck, ServiceSpec
from orlop.model.status import Health
from orlop.model.validation import DRIVERS
from orlop.model.wire import Report


@dataclass(frozen=True)
class Behaviour:
    """How one attempt of a task turns out."""

    start_s: float = 0.5
    start_error: str = ""
    health_s: float = 1.0  # Until its health check, if it has one, gives its verdict.
    healthy: bool = True
    run_s: float | None = None  # None runs until it is stopped.
    exit_code: int = 0
    stop_s: float = 0.5
    image_has_check: bool = False


Script = Callable[[LocalTask, ServiceSpec], Behaviour]


@dataclass
class Run:
    found: Found
    behaviour: Behaviour
    ends_at: float
    exit: Exit


class FakeAgent:
    def __init__(self, name: str, facts: NodeFacts, script: Script) -> None:
        self.name = name
        self.facts = facts
        self.runs: dict[str, Run] = {}  # What the machine really has, whatever anybody believes.
        self._script = script
        self._numbers = count(1)
        self._due: list[tuple[float, int, str, Callable[[float], None]]] = []
        self._latest: dict[str, int] = {}  # Of each task's outcomes, those numbered below this are cancelled.
        self._boot_id = "0"
        self.supervisor = Supervisor(Memory(), {}, DRIVERS, self._boot_id)
        self.restart(0)

    def running(self, now: float) -> list[str]:
        return [task_id for task_id, run in self.runs.items() if run.ends_at > now]

    @property
    def next_due(self) -> float:
        alarm = self.supervisor.next_alarm
        return min(self._due[0][0] if self._due else float("inf"), float("inf") if alarm is None else alarm)

    def step(self, now: float) -> Report | None:
        self.supervisor.tick(now)
        while True:
            for instruction in self.supervisor.take_instructions():
                self._begin(instruction, now)
            if not (self._due and self._due[0][0] <= now):
                return self.supervisor.take_report()
            _, number, task_id, outcome = heapq.heappop(self._due)
            if number > self._latest.get(task_id, number):
                outcome(now)

    def kill(self, task_id: str, now: float, exit_code: int = 137) -> None:
        run = self.runs[task_id]
        run.ends_at, run.exit = now, Exit(exit_code)
        self._later(now, task_id, lambda time: self.supervisor.exited(task_id, run.exit, "", time))

    def power_off(self, now: float) -> None:
        self._boot_id = str(next(self._numbers))
        for task_id in self.running(now):
            self.runs[task_id].ends_at, self.runs[task_id].exit = now, Exit(None)

    def restart(self, now: float) -> None:
        """The agent starts again from what it had saved."""
        before = self.supervisor
        self.supervisor = Supervisor(before.memory, before.bundles, DRIVERS, self._boot_id)
        self._due.clear()
        for driver in DRIVERS:
            runs = [run for key, run in self.runs.items() if before.tasks[key].driver == driver]
            found = [replace(run.found, exit=None if run.ends_at > now else run.exit) for run in runs]
            self.supervisor.surveyed(driver, found, now)

    def _later(self, time: float, task_id: str, outcome: Callable[[float], None]) -> None:
        if time != float("inf"):
            heapq.heappush(self._due, (time, next(self._numbers), task_id, outcome))

    def _begin(self, instruction: Instruction, now: float) -> None:
        key, supervisor = instruction.task_id, self.supervisor
        task, run = supervisor.tasks[key], self.runs.get(key)
        self._latest[key] = next(self._numbers)
        if instruction.action is Action.START:
            behaviour = self._script(task, supervisor.bundles[task.revision].spec)
            self._later(now + behaviour.start_s, key, lambda time: self._start(task, behaviour, time))
        elif instruction.action is Action.WATCH:
            exit = run.exit if run else Exit(None)
            self._later(run.ends_at if run else now, key, lambda time: supervisor.exited(key, exit, "", time))
            if run and task.status.health == "starting":
                verdict: Health = "healthy" if run.behaviour.healthy else "unhealthy"
                due = now + run.behaviour.health_s
                self._later(
                    due, key, lambda time: supervisor.health_changed(key, verdict, "as scripted", time)
                )
        elif instruction.action is Action.STOP:
            if run and run.ends_at > now + run.behaviour.stop_s:
                run.ends_at, run.exit = now + run.behaviour.stop_s, Exit(143)
            self._later(run.ends_at if run else now, key, lambda time: supervisor.stopped(key, "", time))
        else:
            self.runs.pop(key, None)
            del self._latest[key]
            supervisor.removed(key)

    def _start(self, task: LocalTask, behaviour: Behaviour, now: float) -> None:
        if behaviour.start_error:
            self.supervisor.could_not_start(task.id, behaviour.start_error, now)
            return
        revision = self.supervisor.tasks[task.id].revision  # It may have changed since the start began.
        ports = self.supervisor.bundles[revision].spec.task.ports
        endpoints = tuple(
            Endpoint(
                port.target,
                port.protocol,
                port.published if port.fixed else 30_000 + next(self._numbers) % 30_000,
            )
            for port in ports
        )
        check = HealthCheck("command") if behaviour.image_has_check else None
        started = Started(str(next(self._numbers)), endpoints, image_health=check)
        found = Found(task.id, task.cluster, task.incarnation, task.app, task.service, started, None)
        ends_at = float("inf") if behaviour.run_s is None else now + behaviour.run_s
        self.runs[task.id] = Run(found, behaviour, ends_at, Exit(behaviour.exit_code))
        self.supervisor.started(task.id, started, now)
