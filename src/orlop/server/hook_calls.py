"""Makes one call of a hook. A failure is an `OrlopError`, whose hint is the last of the hook's output."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec

from orlop.control.hook_queue import OVERRUN_S
from orlop.model.errors import Invalid, OrlopError
from orlop.model.hooks import HookCall, HookSpec
from orlop.model.units import format_duration

_KEPT_OUTPUT_BYTES = 4096
_LOAD_TIMEOUT_S = 30
# A process of its own, so that a Python hook can be timed out, and can neither block nor crash the server.
_PYTHON = (sys.executable, "-P", str(Path(__file__).with_name("hook_process.py")))


async def make(spec: HookSpec, call: HookCall) -> None:
    body = msgspec.json.encode(call)
    if spec.url:
        await _post(spec, call.key, body)
    else:
        await _run(spec.command or (*_PYTHON, spec.python), body, _variables(call), spec.timeout_s)


async def check_callable(spec: HookSpec) -> None:
    """A hook that cannot even be loaded would hold up every new task, so it is refused when it is set."""
    if spec.python:
        try:
            await _run((*_PYTHON, spec.python, "--check"), b"", {}, _LOAD_TIMEOUT_S)
        except OrlopError as error:
            raise Invalid(f"the server cannot load {spec.python}: {error.message}") from None
    elif spec.command:
        program = spec.command[0]
        if "/" in program and not os.path.isabs(program):
            raise Invalid(f"{program} is a relative path", "Hooks run on the server: give its path there.")
        if not shutil.which(program):
            raise Invalid(
                f"the server has no program {program!r} that it may run", "Hooks run on the server."
            )


def _variables(call: HookCall) -> dict[str, str]:
    task = call.task
    return {
        "ORLOP_EVENT": call.event,
        "ORLOP_KEY": call.key,
        "ORLOP_TASK": task.id,
        "ORLOP_APP": task.app,
        "ORLOP_SERVICE": task.service,
        "ORLOP_SLOT": str(task.slot),
        "ORLOP_NODE": task.node,
        "ORLOP_IP": task.ip,
    }


def _timed_out(timeout_s: float, output: str = "") -> OrlopError:
    return OrlopError(f"it timed out after {format_duration(timeout_s)}", output)


async def _post(spec: HookSpec, key: str, body: bytes) -> None:
    headers = spec.headers | {"Content-Type": "application/json", "Idempotency-Key": key}
    try:
        async with (
            asyncio.timeout(spec.timeout_s),
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            # A redirect would take the headers and settings to where no admin sent them.
            session.post(spec.url, data=body, headers=headers, allow_redirects=False) as response,
        ):
            if not 200 <= response.status < 300:
                text = (await response.content.read(_KEPT_OUTPUT_BYTES)).decode(errors="replace")
                raise OrlopError(
                    f"it answered {response.status}: {' '.join(text.split())}".rstrip(": "), text
                )
    except TimeoutError:
        raise _timed_out(spec.timeout_s) from None
    except aiohttp.ClientConnectorError as error:
        raise OrlopError(f"it cannot be reached: {error}") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        # These name the whole URL, and the cause is shown to the task's owner, who may not know that.
        raise OrlopError(f"the request failed ({type(error).__name__})", str(error)) from None


class _Listener(asyncio.SubprocessProtocol):
    """Unlike `Process.wait`, it tells of the exit even while something left behind holds the pipes open."""

    def __init__(self) -> None:
        self.exited, self.drained = asyncio.Event(), asyncio.Event()
        self.output = b""

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output = (self.output + data)[-_KEPT_OUTPUT_BYTES:]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def _run(command: Sequence[str], body: bytes, variables: dict[str, str], timeout_s: float) -> None:
    # Should the server die, nothing else would end the command, which might then act after its destroy call.
    guard = ("timeout", "-s", "KILL", f"{timeout_s + OVERRUN_S:.3f}") if shutil.which("timeout") else ()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ORLOP_")}
    try:
        process, listener = await asyncio.get_running_loop().subprocess_exec(
            _Listener,
            *guard,
            *command,
            stderr=asyncio.subprocess.STDOUT,
            env=inherited | variables,
            cwd="/",
            start_new_session=True,
        )
    except OSError as error:
        raise OrlopError(f"it could not be started: {error.strerror}") from None
    try:
        pipe = process.get_pipe_transport(0)
        assert isinstance(pipe, asyncio.WriteTransport)
        pipe.write(body + b"\n")
        pipe.close()
        is_in_time = await _happens(listener.exited, timeout_s)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.get_pid(), signal.SIGKILL)
        await _happens(listener.drained, OVERRUN_S)
        process.close()
    output, code = listener.output.decode(errors="replace").strip(), process.get_returncode() or 0
    if not is_in_time:
        raise _timed_out(timeout_s, output)
    if code:
        ending = f"it exited with {code}" if code > 0 else f"it was killed by signal {-code}"
        raise OrlopError(f"{ending}: {output.splitlines()[-1]}" if output else ending, output)


async def _happens(event: asyncio.Event, within_s: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await event.wait()
    return event.is_set()
