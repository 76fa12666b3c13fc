"""An agent's decisions. Orders, outcomes and the time go in, and instructions come out. It does no I/O.

Each task has one instruction under way at most, and a new one for it cancels the one before.
"""

from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any, NamedTuple

from msgspec.structs import replace

from orlop.agent import restarts
from orlop.agent.drivers.base import Exit, Found, Started
from orlop.agent.health import effective_check
from orlop.agent.memory import LocalTask, Memory
from orlop.agent.restarts import Ending
from orlop.model.errors import Conflict
from orlop.model.node import Stranger
from orlop.model.spec import ServiceSpec
from orlop.model.status import FINISHED, Desired, Freeze, Health, TaskState, TaskStatus
from orlop.model.units import format_duration
from orlop.model.wire import Assignment, Bundle, Fence, Orders, Report


class Action(Enum):
    START = "start"  # Ends in `started` or `could_not_start`.
    WATCH = "watch"  # Gives `health_changed`, and ends in `exited`.
    FREEZE = "freeze"  # Pauses, unpauses or suspends. Ends in `frozen` or `could_not_freeze`.
    STOP = "stop"  # Ends in `stopped`.
    REMOVE = "remove"  # Ends in `removed`.


class Instruction(NamedTuple):
    action: Action
    task_id: str


class Supervisor:
    def __init__(
        self, memory: Memory, bundles: dict[str, Bundle], drivers: Collection[str], boot_id: str
    ) -> None:
        self.memory = memory
        self.tasks = memory.tasks
        self.bundles = bundles
        self._drivers = drivers
        self._boot_id = boot_id
        self._surveyed: set[str] = set()  # Until its driver has said what exists, a task is left alone.
        self._has_whole = False
        self._doing: dict[str, Action] = {}
        self._alarms: dict[str, float] = {}
        self._instructions: list[Instruction] = []
        self._unreported: dict[str, None] = {}
        self._removed: list[str] = []
        self._reported_strangers: tuple[Stranger, ...] | None = None

    def spec(self, task: LocalTask) -> ServiceSpec | None:
        bundle = self.bundles.get(task.revision)
        return bundle.spec if bundle else None

    @property
    def next_alarm(self) -> float | None:
        return min(self._alarms.values(), default=None)

    def take_instructions(self) -> list[Instruction]:
        instructions, self._instructions = self._instructions, []
        return instructions

    def take_report(self) -> Report | None:
        strangers = tuple(Stranger(t.id, t.app, t.service) for t in self.tasks.values() if t.is_stranger)
        is_news = self._has_whole and strangers != self._reported_strangers
        statuses = {key: self.tasks[key].status for key in self._unreported if key in self.tasks}
        if not (statuses or self._removed or is_news):
            return None
        report = Report(statuses, tuple(self._removed), strangers=strangers if is_news else None)
        self._unreported, self._removed = {}, []
        if is_news:
            self._reported_strangers = strangers
        return report

    def obey(self, orders: Orders, now: float) -> None:
        fence, seen = orders.fence, self.memory.fence
        if (
            seen
            and _same_incarnation(seen, fence)
            and (fence.epoch, fence.sequence) < (seen.epoch, seen.sequence)
        ):
            raise Conflict("the server's orders are older than some that this agent has obeyed")
        self.memory.fence = fence
        self.bundles.update(orders.bundles)
        for assignment in orders.tasks:
            self._assign(assignment, fence, now)
        for task_id in orders.dropped:
            if task_id in self.tasks:
                self._update(task_id, now, desired=Desired.REMOVE)
        if orders.whole:
            self._has_whole, self._reported_strangers = True, None
            assigned = {assignment.id for assignment in orders.tasks}
            for task_id in [task_id for task_id in self.tasks if task_id not in assigned]:
                self._judge_absent(task_id, now)
        self._drop_unused_bundles()

    def surveyed(self, driver: str, found: Iterable[Found], now: float) -> None:
        """The first survey adopts what survived. Later ones only turn up what has leaked."""
        by_id = {item.task_id: item for item in found}
        for item in by_id.values():
            if item.task_id not in self.tasks:
                self._take_in(driver, item, now)
        if driver not in self._surveyed:
            self._surveyed.add(driver)
            for task in [task for task in self.tasks.values() if task.driver == driver]:
                self._adopt(task, by_id.get(task.id), now)

    def remove_strangers(self, now: float) -> None:
        for task in [task for task in self.tasks.values() if task.is_stranger]:
            self._update(task.id, now, desired=Desired.REMOVE)

    def tick(self, now: float) -> None:
        for task_id in [task_id for task_id, time in self._alarms.items() if time <= now]:
            del self._alarms[task_id]
            self._advance(task_id, now)

    def addressed(self, task_id: str, address: str) -> None:
        if self._doing.get(task_id) is Action.START:
            self.tasks[task_id] = replace(self.tasks[task_id], address=address)
            self._report(task_id, ip=address)

    def started(self, task_id: str, started: Started, now: float) -> None:
        if self._finish(task_id, Action.START):
            self._note_start(self.tasks[task_id], started, now)
            self._advance(task_id, now)

    def could_not_start(self, task_id: str, message: str, now: float, *, is_blameless: bool = False) -> None:
        if not self._finish(task_id, Action.START):
            return
        task = self.tasks[task_id]
        if task.resumes and not task.run_id:
            ending = Ending("resume", message)
        else:
            ending = Ending("start", f"it could not start: {message}", is_blameless=is_blameless)
        self._end(task_id, ending, now)

    def frozen(self, task_id: str, freeze: Freeze, saved_in: str, now: float) -> None:
        if not self._finish(task_id, Action.FREEZE):
            return
        if freeze.kind == "suspend":
            task = self.tasks[task_id]
            status = TaskStatus(
                TaskState.SUSPENDED, task.status.attempt, task.status.serial, saved_in=saved_in
            )
            self.tasks[task_id] = replace(task, status=status)
            self._report(task_id)
        else:
            self._report(task_id, paused=freeze.kind == "pause")
        self._advance(task_id, now)

    def could_not_freeze(self, task_id: str, freeze: Freeze, message: str, now: float) -> None:
        if self._finish(task_id, Action.FREEZE):
            self._report(task_id, failed_freeze=freeze.number, freeze_error=message)
            self._advance(task_id, now)

    def exited(self, task_id: str, exit: Exit, output: str, now: float) -> None:
        if self._finish(task_id, Action.WATCH):
            self._end(task_id, restarts.ending_of(exit, output), now)

    def health_changed(self, task_id: str, health: Health, detail: str, now: float) -> None:
        if self._doing.get(task_id) is not Action.WATCH:
            return
        if health == "unhealthy":
            self._report(task_id, health=health, message=f"its health check failed: {detail}")
            self._update(task_id, now, ending="unhealthy")
        else:
            self._report(task_id, health=health)
            self._advance(task_id, now)

    def stopped(self, task_id: str, output: str, now: float) -> None:
        if not self._finish(task_id, Action.STOP):
            return
        task = self.tasks[task_id]
        if task.desired is Desired.RUN:
            self._end(task_id, Ending(task.ending, task.status.message, output=output), now)
        else:
            self._report(
                task_id, state=TaskState.STOPPED, health="", pid=0, ip="", endpoints=(), paused=False
            )
            self._advance(task_id, now)

    def removed(self, task_id: str) -> None:
        if self._finish(task_id, Action.REMOVE):
            del self.tasks[task_id]
            self._alarms.pop(task_id, None)
            self._removed.append(task_id)
            self._drop_unused_bundles()

    def _assign(self, order: Assignment, fence: Fence, now: float) -> None:
        task, bundle = self.tasks.get(order.id), self.bundles.get(order.revision)
        told = order.status or TaskStatus(TaskState.ASSIGNED)
        if task is None:
            app, service = (bundle.app, bundle.spec.name) if bundle else ("", "")
            task = LocalTask(order.id, order.driver, "", "", app, service, told, boot_id=self._boot_id)
        elif told.follows(task.status):
            # This agent has lost or failed to save its record. What it sees now must count as the later news.
            attempt = told.attempt + (told.state is not task.status.state)
            ahead = replace(task.status, attempt=attempt, serial=told.serial + 1)
            task = replace(task, status=told if told.state in FINISHED else ahead)
        if not task.revision and self._doing.get(task.id) is Action.WATCH:
            del self._doing[task.id]  # It is to be watched again, now that its health check is known.
        self.tasks[order.id] = task
        if task.status.follows(told):
            self._unreported[order.id] = None
        self._update(
            order.id,
            now,
            cluster=fence.cluster,
            incarnation=fence.incarnation,
            revision=order.revision if bundle else task.revision,
            slot=order.slot,
            devices=order.devices,
            freeze=order.freeze,
            resumes=order.resumes,
            desired=Desired.REMOVE if task.desired is Desired.REMOVE else order.desired,
            is_stranger=False,
        )

    def _judge_absent(self, task_id: str, now: float) -> None:
        """Absence is an order to stop only from the incarnation that made the task."""
        task, fence = self.tasks[task_id], self.memory.fence
        if fence and _same_incarnation(task, fence):
            self._update(task_id, now, desired=Desired.REMOVE)
        else:
            self._update(task_id, now, is_stranger=True)

    def _take_in(self, driver: str, item: Found, now: float) -> None:
        status = TaskStatus(TaskState.ASSIGNED)
        task = LocalTask(
            item.task_id, driver, item.cluster_id, item.incarnation, item.app, item.service, status
        )
        self.tasks[task.id] = task
        if item.started:
            self._note_start(task, item.started, now)
        if self._has_whole:
            self._judge_absent(task.id, now)
        else:
            self._advance(task.id, now)

    def _adopt(self, task: LocalTask, found: Found | None, now: float) -> None:
        spec, started = self.spec(task), found.started if found else None
        is_running = bool(found and started and not found.exit)
        was_up = task.status.state in (TaskState.RUNNING, TaskState.STOPPING)
        # One that was being suspended may have been saved, and must then not be booted afresh.
        if task.finished or task.desired is not Desired.RUN or (was_up and task.freeze.kind == "suspend"):
            pass
        elif not is_running and task.boot_id != self._boot_id and spec and not spec.mode.is_job:
            # However it seemed to end, it was the node going down that ended it.
            if was_up:
                status = TaskStatus(TaskState.RESTARTING, task.status.attempt + 1, task.status.serial)
                self.tasks[task.id] = replace(task, status=status, ending="")
                self._report(task.id)
        elif started and started.run_id != task.run_id and not task.ending:
            self._note_start(task, started, now)
        self._advance(task.id, now)

    def _note_start(self, task: LocalTask, started: Started, now: float) -> None:
        spec = self.spec(task)
        self.tasks[task.id] = replace(
            task,
            run_id=started.run_id,
            boot_id=self._boot_id,
            started_at=now,
            fresh=False,
            image_health=started.image_health,
        )
        self._report(
            task.id,
            state=TaskState.RUNNING,
            health="starting" if spec and effective_check(spec.task.health, started.image_health) else "",
            pid=started.pid,
            ip=started.ip,
            endpoints=started.endpoints,
            image_volumes=started.image_volumes,
            warning=started.warning,
            paused=started.paused,
        )

    def _end(self, task_id: str, ending: Ending, now: float) -> None:
        task = self.tasks[task_id]
        ran_s = 0 if ending.failure == "start" else now - task.started_at
        self.tasks[task_id], wait_s = restarts.after(task, self.spec(task), ending, ran_s)
        self._report(task_id)
        self._alarms.pop(task_id, None)
        if wait_s:
            self._alarms[task_id] = now + wait_s
        self._advance(task_id, now)

    def _advance(self, task_id: str, now: float) -> None:
        """Gives the instruction that the task's present state calls for, unless it is already under way."""
        task = self.tasks[task_id]
        state = task.status.state
        if task.driver not in self._surveyed and task.driver in self._drivers:
            return
        if task.finished:
            self._alarms.pop(task_id, None)
            if task.desired is Desired.REMOVE:
                self._instruct(Action.REMOVE, task_id)
        elif task.desired is not Desired.RUN or task.ending:
            self._alarms.pop(task_id, None)
            if state is not TaskState.STOPPING:
                self._report(task_id, state=TaskState.STOPPING)
            self._instruct(Action.STOP, task_id)
        elif state is TaskState.RUNNING and (self._doing.get(task_id) is Action.FREEZE or task.awaits_freeze):
            self._alarms.pop(task_id, None)
            self._instruct(Action.FREEZE, task_id)
        elif state in (TaskState.RUNNING, TaskState.STOPPING):
            self._instruct(Action.WATCH, task_id)
            self._mind_the_time(task, now)
        elif task_id not in self._alarms and self.spec(task):
            if state is not TaskState.PREPARING:
                self._report(task_id, state=TaskState.PREPARING)
            self._instruct(Action.START, task_id)

    def _mind_the_time(self, task: LocalTask, now: float) -> None:
        spec, alarms = self.spec(task), []
        if spec and spec.time_limit_s:
            alarms.append(task.started_at + spec.time_limit_s)
            if alarms[-1] <= now:
                self._report(
                    task.id, message=f"it passed its time limit of {format_duration(spec.time_limit_s)}"
                )
                self._update(task.id, now, ending="time-limit")
                return
        if task.status.failures and task.status.health != "starting":
            alarms.append(task.started_at + restarts.STEADY_AFTER_S)
            if alarms[-1] <= now:
                alarms.pop()
                self._report(task.id, failures=0, failure="", message="", last_output="", exit_code=None)
        if alarms:
            self._alarms[task.id] = min(alarms)

    def _instruct(self, action: Action, task_id: str) -> None:
        if self._doing.get(task_id) is not action:
            self._doing[task_id] = action
            self._instructions.append(Instruction(action, task_id))

    def _finish(self, task_id: str, action: Action) -> bool:
        """False for the outcome of an instruction that has since been overtaken."""
        if self._doing.get(task_id) is not action:
            return False
        del self._doing[task_id]
        return True

    def _update(self, task_id: str, now: float, **changes: Any) -> None:
        self.tasks[task_id] = replace(self.tasks[task_id], **changes)
        self._advance(task_id, now)

    def _report(self, task_id: str, **changes: Any) -> None:
        task = self.tasks[task_id]
        status = replace(task.status, serial=task.status.serial + 1, **changes)
        self.tasks[task_id] = replace(task, status=status)
        self._unreported[task_id] = None

    def _drop_unused_bundles(self) -> None:
        for revision in self.bundles.keys() - {task.revision for task in self.tasks.values()}:
            del self.bundles[revision]


def _same_incarnation(a: Fence | LocalTask, b: Fence) -> bool:
    return (a.cluster, a.incarnation) == (b.cluster, b.incarnation)
