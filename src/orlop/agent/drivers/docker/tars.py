"""Tar archives, the form in which an engine takes and gives files."""

import asyncio
import io
import posixpath
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from orlop.model.errors import Unavailable

_CHUNK_BYTES = 2**16


def folder(name: str, mode: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode = tarfile.DIRTYPE, mode
    return entry


def pack(entries: Iterable[tuple[tarfile.TarInfo, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for entry, data in entries:
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


async def head(tar: AsyncIterator[bytes]) -> bytes:
    """Takes enough of a tar to hold its first entries."""
    taken = b""
    async for chunk in tar:
        taken += chunk
        if len(taken) >= _CHUNK_BYTES:
            break
    return taken


async def joined(head: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield head
    async for chunk in rest:
        yield chunk


def first_entries(head: bytes) -> list[tarfile.TarInfo]:
    entries = []
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(head), mode="r|") as tar:
        for entry in tar:
            entries.append(entry)
    return entries


def is_top(entry: tarfile.TarInfo) -> bool:
    return entry.isdir() and posixpath.normpath(entry.name) in (".", "/")


async def read_folder(path: str) -> AsyncGenerator[bytes, None]:
    argv = ["tar", "--create", "--numeric-owner", "--directory", path, "."]
    try:
        tar = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
    except OSError as error:
        raise Unavailable(f"cannot run tar: {error.strerror}", "Install it on the node") from error
    try:
        while tar.stdout and (chunk := await tar.stdout.read(_CHUNK_BYTES)):
            yield chunk
        if await tar.wait() not in (0, 1):  # 1 is a file that changed as it was read.
            raise Unavailable(f"tar could not read all of {path}")
    finally:
        with suppress(ProcessLookupError):
            tar.kill()
        await tar.communicate()
