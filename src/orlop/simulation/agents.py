"""A node that runs nothing. Its decisions are the real agent's; only the driver is made up."""

import heapq
from collections.abc import Callable
from itertools import count

from orlop.agent.drivers.base import Exit, Found
from orlop.agent.memory import LocalTask, Memory
from orlop.agent.supervisor import Action, Instruction, Supervisor
from orlop.model.errors import CouldNotStart, OrlopError
from orlop.model.node import NodeFacts
from orlop.model.spec import ServiceSpec
from orlop.model.status import Health
from orlop.model.validation import DRIVERS
from orlop.model.wire import Report
from orlop.simulation.driver import NEVER, Behaviour, FakeDriver

__all__ = ["Behaviour", "FakeAgent", "Script"]

Script = Callable[[LocalTask, ServiceSpec], Behaviour]


class FakeAgent:
    def __init__(self, name: str, facts: NodeFacts, script: Script) -> None:
        self.name = name
        self.facts = facts
        self.driver = FakeDriver()
        self.runs = self.driver.runs
        self._script = script
        self._numbers = count(1)
        self._due: list[tuple[float, int, str, Callable[[float], None]]] = []
        self._latest: dict[str, int] = {}  # Of each task's outcomes, those numbered below this are cancelled.
        self._boot_id = "0"
        self.supervisor = Supervisor(Memory(), {}, DRIVERS, self._boot_id)
        self.restart(0)

    def running(self, now: float) -> list[str]:
        return self.driver.running(now)

    @property
    def next_due(self) -> float:
        alarm = self.supervisor.next_alarm
        return min(self._due[0][0] if self._due else NEVER, NEVER if alarm is None else alarm)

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
        self.driver.end(task_id, Exit(exit_code), now)
        self._later(now, task_id, lambda time: self.supervisor.exited(task_id, Exit(exit_code), "", time))

    def power_off(self, now: float) -> None:
        self._boot_id = str(next(self._numbers))
        for task_id in self.running(now):
            self.driver.end(task_id, Exit(None), now)

    def restart(self, now: float) -> None:
        """The agent starts again from what it had saved."""
        before = self.supervisor
        self.supervisor = Supervisor(before.memory, before.bundles, DRIVERS, self._boot_id)
        self._due.clear()
        for driver in DRIVERS:
            self.supervisor.surveyed(driver, self.driver.survey(now, driver), now)

    def _later(self, time: float, task_id: str, outcome: Callable[[float], None]) -> None:
        if time != NEVER:
            heapq.heappush(self._due, (time, next(self._numbers), task_id, outcome))

    def _begin(self, instruction: Instruction, now: float) -> None:
        key, supervisor = instruction.task_id, self.supervisor
        task, run = supervisor.tasks[key], self.runs.get(key)
        self._latest[key] = next(self._numbers)
        if instruction.action is Action.START:
            behaviour = self._script(task, supervisor.bundles[task.revision].spec)
            self._later(now + behaviour.start_s, key, lambda time: self._start(task, behaviour, time))
        elif instruction.action is Action.WATCH:
            self._watch(task, now)
        elif instruction.action is Action.FREEZE:
            self._later(
                now + (run.behaviour.freeze_s if run else 0), key, lambda time: self._freeze(task, time)
            )
        elif instruction.action is Action.STOP:
            spec = supervisor.spec(task)
            over_at = self.driver.stop(key, spec.task.stop_grace_s if spec else 10, now) if run else now
            self._later(over_at, key, lambda time: supervisor.stopped(key, "", time))
        else:
            self.driver.remove(key)
            del self._latest[key]
            supervisor.removed(key)

    def _start(self, task: LocalTask, behaviour: Behaviour, now: float) -> None:
        revision = self.supervisor.tasks[task.id].revision  # It may have changed since the start began.
        marks = Found(task.id, task.cluster, task.incarnation, task.app, task.service, None, None)
        try:
            spec = self.supervisor.bundles[revision].spec.task
            started = self.driver.start(marks, spec, behaviour, now, task.resumes)
        except CouldNotStart as error:
            self.supervisor.could_not_start(task.id, str(error), now)
        else:
            self.supervisor.started(task.id, started, now)

    def _watch(self, task: LocalTask, now: float) -> None:
        key, supervisor, run = task.id, self.supervisor, self.runs.get(task.id)
        exit = run.exit if run else Exit(None)
        self._later(run.ends_at if run else now, key, lambda time: supervisor.exited(key, exit, "", time))
        if run and task.status.health == "starting" and not task.status.paused:
            verdict: Health = "healthy" if run.behaviour.healthy else "unhealthy"
            due = now + run.behaviour.health_s
            self._later(due, key, lambda time: supervisor.health_changed(key, verdict, "as scripted", time))

    def _freeze(self, task: LocalTask, now: float) -> None:
        saved_in = ""
        try:
            if task.freeze.kind == "suspend":
                saved_in = self.driver.suspend(task.id, now)
            else:
                self.driver.pause(task.id, task.freeze.kind == "pause", now)
        except OrlopError as error:
            self.supervisor.could_not_freeze(task.id, task.freeze, str(error), now)
        else:
            self.supervisor.frozen(task.id, task.freeze, saved_in, now)
