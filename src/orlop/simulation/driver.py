"""The driver of a node that runs nothing. It is told the time, and passes the real drivers' contract."""

from dataclasses import dataclass, field, replace
from itertools import count

from orlop.agent.drivers.base import Exit, Found, Started
from orlop.model.errors import Conflict, CouldNotStart, NotFound
from orlop.model.node import Endpoint
from orlop.model.spec import HealthCheck, TaskSpec

NEVER = float("inf")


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
    stop_code: int = 143
    image_has_check: bool = False
    freeze_s: float = 0.5  # To pause, to unpause or to suspend.
    freeze_error: str = ""


@dataclass
class Run:
    found: Found
    driver: str  # The one that it stands in for.
    behaviour: Behaviour
    ends_at: float
    exit: Exit
    memory: str  # Names the boot, and so stays the same through a suspend and a resume.
    left_s: float | None = None  # Of its run, while it is paused.


@dataclass
class Store:
    """Suspended guests' runs, by task. Drivers that are given the same one can resume each other's."""

    id: str = ""
    memories: dict[str, Run] = field(default_factory=dict)


class FakeDriver:
    def __init__(self, store: Store | None = None) -> None:
        self.runs: dict[str, Run] = {}  # What the machine really has, whatever anybody believes.
        self.store = store or Store()
        self._numbers = count(1)

    def running(self, now: float) -> list[str]:
        return [task_id for task_id, run in self.runs.items() if run.ends_at > now]

    def survey(self, now: float, driver: str = "docker") -> list[Found]:
        runs = (run for run in self.runs.values() if run.driver == driver)
        return [replace(run.found, exit=None if run.ends_at > now else run.exit) for run in runs]

    def start(
        self, task: Found, spec: TaskSpec, behaviour: Behaviour, now: float, resumes: str = ""
    ) -> Started:
        last = self.runs.get(task.task_id)
        if last and last.found.started and last.ends_at > now:
            return last.found.started
        if behaviour.start_error:
            raise CouldNotStart(behaviour.start_error)
        run_id = str(next(self._numbers))
        ends_at = NEVER if behaviour.run_s is None else now + behaviour.run_s
        run = Run(
            task, spec.driver, behaviour, ends_at, Exit(behaviour.exit_code), f"{task.task_id}/{run_id}"
        )
        if resumes and not last:
            if resumes not in self.store.memories:
                raise CouldNotStart("its saved memory is gone")
            run = self.store.memories.pop(resumes)
            self._set_paused(run, False, now)
        endpoints = tuple(
            Endpoint(
                port.target,
                port.protocol,
                port.published if port.fixed else 30_000 + next(self._numbers) % 30_000,
            )
            for port in spec.ports
        )
        check = HealthCheck("command") if behaviour.image_has_check else None
        started = Started(run_id, endpoints, image_health=check)
        self.runs[task.task_id] = replace(run, found=replace(task, started=started))
        return started

    def stop(self, task_id: str, grace_s: float, now: float) -> float:
        """Returns when it will be over."""
        run = self.find(task_id)
        self._set_paused(run, False, now)
        wait_s = min(run.behaviour.stop_s, grace_s)
        if run.ends_at > now + wait_s:
            run.ends_at = now + wait_s
            run.exit = Exit(run.behaviour.stop_code if run.behaviour.stop_s <= grace_s else 128 + 9)
        return run.ends_at

    def end(self, task_id: str, exit: Exit, now: float) -> None:
        run = self.find(task_id)
        self._set_paused(run, False, now)
        run.ends_at, run.exit = now, exit

    def pause(self, task_id: str, paused: bool, now: float) -> None:
        self._set_paused(self._willing(task_id, now), paused, now)

    def suspend(self, task_id: str, now: float) -> str:
        if task_id not in self.store.memories:
            self.pause(task_id, True, now)
            self.store.memories[task_id] = replace(self.runs[task_id])
            self.end(task_id, Exit(None), now)
        return self.store.id

    def remove(self, task_id: str) -> None:
        if self.runs.pop(task_id, None):
            self.store.memories.pop(task_id, None)

    def find(self, task_id: str) -> Run:
        if task_id not in self.runs:
            raise NotFound(f"there is no task {task_id}")
        return self.runs[task_id]

    def _willing(self, task_id: str, now: float) -> Run:
        run = self.find(task_id)
        if run.ends_at <= now:
            raise Conflict(f"the task {task_id} is not running")
        if run.behaviour.freeze_error:
            raise Conflict(run.behaviour.freeze_error)
        return run

    def _set_paused(self, run: Run, paused: bool, now: float) -> None:
        if paused == (run.left_s is not None):
            return
        if run.left_s is None:
            run.left_s, run.ends_at = run.ends_at - now, NEVER
        else:
            run.ends_at, run.left_s = now + run.left_s, None
        assert run.found.started
        run.found = replace(run.found, started=replace(run.found.started, paused=paused))
