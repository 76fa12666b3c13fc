"""The picture's file."""

import asyncio
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog

from orlop.agent.network.picture import Picture
from orlop.model.errors import Unavailable
from orlop.model.files import write_private

_PAUSE_S = 0.2  # The picture of a busy cluster changes more often than is worth writing.

log = structlog.get_logger()


class PictureFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "picture"
        self._is_stale = asyncio.Event()
        self._turn = asyncio.Lock()

    def load(self) -> Picture:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=Picture)
        except FileNotFoundError:
            return Picture()
        except msgspec.DecodeError as error:
            log.warning("a damaged file is ignored", path=str(self._path), cause=str(error))
            return Picture()

    def touch(self) -> None:
        self._is_stale.set()

    async def save(self, picture: Picture) -> None:
        async with self._turn:
            await asyncio.to_thread(self._write, msgspec.msgpack.encode(picture))

    def save_last(self, picture: Picture) -> None:
        if self._is_stale.is_set():
            with suppress(OSError, Unavailable):
                self._write(msgspec.msgpack.encode(picture))

    async def keep_saving(self, picture: Picture) -> None:
        while await self._is_stale.wait():
            self._is_stale.clear()
            try:
                await self.save(picture)
            except (OSError, Unavailable):
                self._is_stale.set()  # The node reports its full disk, and the network works on from memory.
            await asyncio.sleep(_PAUSE_S)

    def _write(self, data: bytes) -> None:
        self._path.parent.mkdir(0o711, exist_ok=True)
        write_private(self._path, data)
