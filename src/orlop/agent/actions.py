"""Carries out the supervisor's instructions through the drivers, and tells it how they ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from functools import partial
from typing import TypeVar

import structlog

from orlop.agent.drivers.base import Command, Driver, Exit, Started
from orlop.agent.faults import cause_of, surviving
from orlop.agent.health import Tracker, effective_check
from orlop.agent.launching import Launcher
from orlop.agent.memory import LocalTask
from orlop.agent.network.network import Network
from orlop.agent.probes import probe, run_inside
from orlop.agent.supervisor import Action, Instruction, Supervisor
from orlop.model.errors import CouldNotStart, NotFound, OrlopError, Unavailable
from orlop.model.spec import HealthCheck, Hook

T = TypeVar("T")

_RETRY_S = 2.0
_LAST_LINES = 10
_LAST_CHARACTERS = 2_000

log = structlog.get_logger()


class Actions:
    def __init__(
        self,
        supervisor: Supervisor,
        drivers: Mapping[str, Driver],
        launcher: Launcher,
        network: Network,
        address: str,
        most_at_once: int,
        changed: Callable[[], None],
    ) -> None:
        self._supervisor = supervisor
        self._drivers = drivers
        self._launcher = launcher
        self._network = network
        self._address = address
        self._permit: AbstractAsyncContextManager[object] = (
            asyncio.Semaphore(most_at_once) if most_at_once else nullcontext()
        )
        self._changed = changed
        self._running: dict[str, asyncio.Task[None]] = {}

    def begin(self, instruction: Instruction) -> None:
        before = self._running.get(instruction.task_id)
        if before:
            before.cancel()
        self._running[instruction.task_id] = asyncio.create_task(self._follow(instruction, before))

    async def close(self) -> None:
        running = list(self._running.values())
        for action in running:
            action.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _follow(self, instruction: Instruction, before: "asyncio.Task[None] | None") -> None:
        act = {
            Action.START: self._start,
            Action.WATCH: self._watch,
            Action.FREEZE: self._freeze,
            Action.STOP: self._stop,
            Action.REMOVE: self._remove,
        }
        try:
            if before:
                await asyncio.wait([before])
            with surviving("an action on a task failed"):
                await act[instruction.action](self._supervisor.tasks[instruction.task_id])
            self._changed()
        finally:
            if self._running.get(instruction.task_id) is asyncio.current_task():
                del self._running[instruction.task_id]

    async def _start(self, task: LocalTask) -> None:
        try:
            started = await self._launch(task)
        except Exception as error:
            cause, is_blameless = self._redact(task, cause_of(error)), isinstance(error, Unavailable)
            self._supervisor.could_not_start(task.id, cause, time.monotonic(), is_blameless=is_blameless)
        else:
            self._supervisor.started(task.id, started, time.monotonic())

    async def _launch(self, task: LocalTask) -> Started:
        if task.driver not in self._drivers:
            raise CouldNotStart(f"the {task.driver} driver is not enabled on this node")
        driver, bundle = self._drivers[task.driver], self._supervisor.bundles[task.revision]
        launch = await self._launcher.launch(task, bundle)
        async with self._permit:
            await driver.prepare(launch)
            launch = await self._network.admit(launch)
            started = await driver.start(launch)
        await self._network.started(launch)
        try:
            for hook in bundle.spec.task.post_start:
                await self._run_hook(task, "post_start", hook)
        except Exception:
            await driver.stop(task.id, "SIGKILL", 0)
            raise
        return started

    async def _watch(self, task: LocalTask) -> None:
        spec = self._supervisor.spec(task)
        check = (
            effective_check(spec.task.health, task.image_health) if spec and not task.status.paused else None
        )
        prober = (
            asyncio.create_task(self._probe(task, check)) if check and task.driver in self._drivers else None
        )
        try:
            exit = await self._insist(task, lambda driver: driver.wait(task.id)) or Exit(None)
        finally:
            if prober:
                prober.cancel()
        output = "" if exit.code == 0 else await self._last_output(task)
        self._supervisor.exited(task.id, exit, output, time.monotonic())

    async def _probe(self, task: LocalTask, check: HealthCheck) -> None:
        tracker = Tracker(check, task.status.health, task.started_at)
        redact = partial(self._redact, task)
        while tracker.health != "unhealthy":
            await asyncio.sleep(tracker.delay_s(time.monotonic()))
            fault = None
            # After an OrlopError the engine is away, or the task has just ended.
            with surviving("a task could not be probed"), suppress(OrlopError):
                driver = self._drivers[task.driver]
                fault = await probe(driver, task, check, tracker.timeout_s, self._address, redact)
            if fault is not None and tracker.observe(not fault, time.monotonic()):
                self._supervisor.health_changed(task.id, tracker.health, redact(fault), time.monotonic())
                self._changed()

    async def _freeze(self, task: LocalTask) -> None:
        freeze = task.freeze

        async def attempt(driver: Driver) -> str | OrlopError:
            try:
                async with self._permit:
                    if freeze.kind == "suspend":
                        return await driver.suspend(task.id)
                    await (driver.pause if freeze.kind else driver.unpause)(task.id)
            except Unavailable:
                raise  # It may or may not have been done, so it must be asked for again.
            except OrlopError as error:
                return error
            return ""

        if freeze.kind and (spec := self._supervisor.spec(task)):
            await self._network.leave_rotation(task.id, spec)
        outcome = await self._insist(task, attempt)
        if isinstance(outcome, str):
            self._supervisor.frozen(task.id, freeze, outcome, time.monotonic())
        else:
            cause = str(outcome or f"the {task.driver} driver is not enabled on this node")
            self._supervisor.could_not_freeze(task.id, freeze, cause, time.monotonic())

    async def _stop(self, task: LocalTask) -> None:
        spec = self._supervisor.spec(task)
        signal, grace_s = (spec.task.stop_signal, spec.task.stop_grace_s) if spec else ("", 10)
        if spec:
            await self._network.leave_rotation(task.id, spec)
        if spec and spec.task.pre_stop and task.status.paused and task.driver in self._drivers:
            with surviving("a task could not be unpaused"), suppress(OrlopError):
                await self._drivers[task.driver].unpause(task.id)
        for hook in spec.task.pre_stop if spec and task.run_id and task.driver in self._drivers else ():
            try:
                async with asyncio.timeout(grace_s):
                    await self._run_hook(task, "pre_stop", hook)
            except Exception as error:
                log.warning("a pre_stop hook failed", task=task.id, cause=self._redact(task, cause_of(error)))

        async def stop(driver: Driver) -> None:
            async with self._permit:
                await driver.stop(task.id, signal, grace_s)

        await self._insist(task, stop)
        self._supervisor.stopped(
            task.id, await self._last_output(task) if task.ending else "", time.monotonic()
        )

    async def _remove(self, task: LocalTask) -> None:
        async def remove(driver: Driver) -> None:
            async with self._permit:
                await driver.remove(task.id)

        await self._insist(task, remove)
        self._supervisor.removed(task.id)

    async def _insist(self, task: LocalTask, call: Callable[[Driver], Awaitable[T]]) -> T | None:
        """None if there is no such task. Any other failure proves nothing, so the call is repeated."""
        said = ""
        while task.driver in self._drivers:
            try:
                return await call(self._drivers[task.driver])
            except NotFound:
                return None
            except Exception as error:
                if said != (said := str(error)):
                    is_bug = not isinstance(error, OrlopError)
                    log.warning(
                        "a driver's call failed, and is repeated", task=task.id, cause=said, exc_info=is_bug
                    )
                await asyncio.sleep(_RETRY_S)
        return None

    async def _last_output(self, task: LocalTask) -> str:
        lines = []
        if driver := self._drivers.get(task.driver):
            with surviving("the last output of a task could not be read"), suppress(OrlopError, TimeoutError):
                async with asyncio.timeout(2):
                    async with aclosing(
                        driver.logs(task.id, follow=False, tail=_LAST_LINES, after_ns=0)
                    ) as outputs:
                        lines = [output.data async for output in outputs]
        return self._redact(task, b"".join(lines).decode(errors="replace"))[-_LAST_CHARACTERS:].rstrip()

    def _redact(self, task: LocalTask, text: str) -> str:
        """A status is stored in the clear, and a failing program may well print what it was given."""
        bundle = self._supervisor.bundles.get(self._supervisor.tasks.get(task.id, task).revision)
        if not (bundle and text):
            return text
        secrets = (bundle.contents.get(file.content, b"") for file in bundle.spec.task.files if file.secret)
        lines = [line.strip() for secret in secrets for line in secret.decode(errors="replace").splitlines()]
        for line in sorted(lines, key=len, reverse=True):  # One may be a part of another.
            if len(line) >= 4:
                text = text.replace(line, "[secret]")
        return text

    async def _run_hook(self, task: LocalTask, name: str, hook: Hook) -> None:
        command = Command(
            hook.command,
            user=hook.user,
            working_dir=hook.working_dir,
            environment=hook.environment,
            privileged=hook.privileged,
        )
        driver = self._drivers[task.driver]
        code, output = await run_inside(driver, task.id, command, partial(self._redact, task))
        if code:
            raise CouldNotStart(f"its {name} hook exited with {code}{f': {output}' if output else ''}")
