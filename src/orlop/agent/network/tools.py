"""Running the system's network tools. No text of a user's goes through a shell."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from typing import Any

from orlop.model.errors import Unavailable

_TIMEOUT_S = 60


def find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


async def run(program: str, *arguments: object, input: str = "") -> str:
    path = find(program)
    if path is None:
        raise Unavailable(f"`{program}` is not installed")
    argv = [path, *map(str, arguments)]
    try:
        # In a thread, so that a cancelled caller leaves no change half made. Other people's comments and
        # names of links come back as they were written, in any encoding.
        done = await asyncio.to_thread(
            subprocess.run, argv, input=input, capture_output=True, errors="replace", timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"`{program}` failed: {error}") from error
    if done.returncode:
        cause = "; ".join(line.strip() for line in done.stderr.splitlines()[:2])[:400]
        raise Unavailable(f"`{' '.join([program, *argv[1:]])}` failed: {cause}")
    return done.stdout


async def attempt(program: str, *arguments: object, input: str = "") -> str | None:
    """For a command whose failure is an answer, such as that there is nothing to delete."""
    try:
        return await run(program, *arguments, input=input)
    except Unavailable:
        return None


async def batch(program: str, lines: list[str]) -> None:
    if lines:
        await run(program, "-batch", "-", input="".join(f"{line}\n" for line in lines))


async def try_each(program: str, lines: list[str]) -> None:
    """For changes to what may have gone meanwhile."""
    if lines:
        await attempt(program, "-force", "-batch", "-", input="".join(f"{line}\n" for line in lines))


def links() -> set[str]:
    return {name for _, name in socket.if_nameindex()}


async def ip_show(*arguments: object) -> list[dict[str, Any]]:
    """Empty if what it names does not exist."""
    found: list[dict[str, Any]] = json.loads(await attempt("ip", "-json", *arguments) or "[]")
    return found
