"""The duty that makes the hook calls that control has committed to, and stores how each went."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from orlop.control.core import Plan
from orlop.control.hook_queue import Call, HookQueue
from orlop.control.hook_runs import note_outcome
from orlop.model.errors import OrlopError, Unavailable
from orlop.model.hooks import HookCall, HookSpec
from orlop.model.records import TaskHook
from orlop.pki.sealing import Sealer
from orlop.server import hook_calls
from orlop.server.context import Context

_RETRY_S = 1.0
_LONGEST_ERROR = 300

log = structlog.get_logger()


def seal_hook(sealer: Sealer, name: str, spec: HookSpec) -> TaskHook:
    names = replace(spec, settings=dict.fromkeys(spec.settings, ""), headers=dict.fromkeys(spec.headers, ""))
    return TaskHook(name, names, sealer.seal(f"hook:{name}", msgspec.json.encode(spec)))


async def call_hooks(server: Context) -> None:
    writer, clock, awake = server.writer, asyncio.get_running_loop().time, asyncio.Event()
    queue = HookQueue(writer.control.state, clock())

    def committed(plan: Plan) -> None:
        if queue.notice(plan.changes):
            awake.set()

    def reloaded() -> None:
        queue.take_over(writer.control.state, clock())
        awake.set()

    async def see_through(call: Call) -> None:
        error = await _make(server.sealer, call)
        while True:
            try:
                await writer.write(partial(note_outcome, step=call.step, error=error))
                break
            except Unavailable:
                await asyncio.sleep(_RETRY_S)
        queue.finished(call, error, clock())
        awake.set()

    writer.on_commit.append(committed)
    writer.on_reload.append(reloaded)
    async with asyncio.TaskGroup() as group:
        while True:
            awake.clear()
            try:
                calls = await writer.read(lambda state: queue.take(state, clock()))
            except Unavailable:
                await asyncio.sleep(_RETRY_S)
                continue
            for call in calls:
                group.create_task(see_through(call))
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(queue.next_due, clock() + 3600)):
                    await awake.wait()


async def _make(sealer: Sealer, call: Call) -> str:
    """Returns what went wrong, if anything did."""
    step = call.step
    try:
        spec = msgspec.json.decode(sealer.open(call.hook.sealed), type=HookSpec)
        told = HookCall(step.event, step.hook, step.key, step.run, call.run.task, spec.settings)
        await hook_calls.make(spec, told)
    except OrlopError as error:
        log.warning("a hook failed", call=step.key, cause=error.message, output=error.hint)
        return error.message[:_LONGEST_ERROR]
    except Exception:
        log.exception("a bug was met; please report it", call=step.key)
        return "the server met a bug, which is in its log"
    return ""
