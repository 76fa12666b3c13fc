"""Asking a task once whether it is well."""

import asyncio
import os
from collections.abc import Callable
from urllib.parse import quote

from orlop.agent.drivers.base import Command, Driver
from orlop.agent.memory import LocalTask
from orlop.model.errors import CouldNotStart
from orlop.model.spec import HealthCheck
from orlop.model.units import format_duration

Redact = Callable[[str], str]

_KEPT_OUTPUT_BYTES = 2**16
_SHOWN_CHARACTERS = 400


async def probe(
    driver: Driver, task: LocalTask, check: HealthCheck, timeout_s: float, address: str, redact: Redact
) -> str:
    """What is wrong, or nothing. An error of the driver's own is no verdict on the task, and is raised."""
    what = f"`{check.command[-1] if check.command[:2] == ('/bin/sh', '-c') else ' '.join(check.command)}`"
    try:
        async with asyncio.timeout(timeout_s):
            if check.kind == "command":
                code, output = await run_inside(driver, task.id, Command(check.command), redact)
                return f"{what} exited with {code}{f': {output}' if output else ''}" if code else ""
            what = f"GET {check.path}" if check.kind == "http" else "connecting"
            return await _dial(_find_port(task, check, address), check)
    except TimeoutError:
        return f"{what} took more than {format_duration(timeout_s)}"
    except CouldNotStart as error:
        return error.message
    except OSError as error:
        return f"{what} failed: {os.strerror(error.errno) if error.errno and error.errno > 0 else error}"


async def run_inside(driver: Driver, task_id: str, command: Command, redact: Redact) -> tuple[int, str]:
    """The exit code and, after a failure, the end of the output."""
    session = await driver.execute(task_id, command)
    try:
        output = b""
        while piece := await session.read():
            output = (output + piece[1])[-_KEPT_OUTPUT_BYTES:]
        code = await session.wait()
        return code, _ending(output, redact) if code else ""
    finally:
        await session.close()


def _ending(output: bytes, redact: Redact) -> str:
    """Secrets are found by their whole lines, so none may be cut or respaced before that."""
    if len(output) == _KEPT_OUTPUT_BYTES:
        output = output.partition(b"\n")[2]
    return " ".join(redact(output.decode(errors="replace")).split())[-_SHOWN_CHARACTERS:]


def _find_port(task: LocalTask, check: HealthCheck, address: str) -> list[tuple[str, int]]:
    """The task's own address comes first, since an engine's proxy accepts connections regardless."""
    status = task.status
    endpoint = next(
        (e for e in status.endpoints if e.protocol == "tcp" and check.port in (0, e.target)), None
    )
    target = endpoint.target if endpoint else check.port
    if not target:
        raise CouldNotStart("it has no TCP port to probe")
    published = [(endpoint.host_ip or address, endpoint.port)] if endpoint else []
    if status.ip:
        return [(status.ip, target), *published]
    return published or [(address, target)]


async def _dial(places: list[tuple[str, int]], check: HealthCheck) -> str:
    try:
        async with asyncio.timeout(1 if places[1:] else None):
            reader, writer = await asyncio.open_connection(*places[0])
    except ConnectionRefusedError:
        raise
    except OSError:
        if not places[1:]:
            raise
        return await _dial(places[1:], check)  # A rootless engine's addresses cannot be reached from here.
    try:
        if check.kind == "tcp":
            return ""
        path = quote(check.path, safe="/?&=%:+,;@")
        writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        answer = await reader.read(2**16)
        status = answer.split(None, 2)[1:2] if answer.startswith(b"HTTP/") else []
        if status and status[0][:1] in (b"2", b"3"):
            return ""
        return (
            f"GET {check.path} gave {status[0][:3].decode(errors='replace') if status else 'no HTTP answer'}"
        )
    finally:
        writer.close()
