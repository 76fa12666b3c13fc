"""A guest's serial console, turned into a log.

QEMU appends to a file whether or not an agent is there, and so the guest never waits for a reader. Lines get
their times as they are collected from that file, which is late for what was said while the agent was away.
"""

import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path

from orlop.agent.drivers.base import STDOUT
from orlop.agent.drivers.process.keeper.logs import LogWriter

_LOG_FILE_BYTES = 4 * 2**20
_LOG_FILES = 3
_BLOCK_BYTES = 2**16
_RELEASED_BYTES = 2**20


class Console:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "console"
        self._bookmark = folder / "console-read"
        self._log = LogWriter(str(folder), _LOG_FILE_BYTES, _LOG_FILES)
        self._lock = threading.Lock()
        self._inode = self._offset = 0
        with suppress(OSError, ValueError):
            self._inode, self._offset = map(int, self._bookmark.read_text().split())

    def collect(self, *, to_the_end: bool = False) -> None:
        """A line that is not finished is left for later, unless the run is over."""
        with self._lock, suppress(OSError):  # A guest is not held up by a log that cannot be kept.
            before = (self._inode, self._offset)
            status = self.path.stat()
            if status.st_ino != self._inode:
                self._finish_rotated()
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._inode, self._offset = status.st_ino, 0
            if status.st_size > self._offset:
                self._read(self.path, to_the_end)
            if before != (self._inode, self._offset):
                self._bookmark.write_text(f"{self._inode} {self._offset}")
                self._release(before[1] if before[0] == self._inode else 0)

    def _finish_rotated(self) -> None:
        """libvirt's log daemon, where it is used, renames the file to console.0, then console.1 and so on."""
        is_unread = False
        for path in sorted(self.path.parent.glob("console.[0-9]"), reverse=True):
            if is_unread:
                self._offset = 0
            if is_unread := is_unread or path.stat().st_ino == self._inode:
                self._read(path, to_the_end=True)

    def _read(self, path: Path, to_the_end: bool) -> None:
        with path.open("rb") as file:
            while block := os.pread(file.fileno(), _BLOCK_BYTES, self._offset):
                used = block.rfind(b"\n") + 1
                if not used and not to_the_end and len(block) < _BLOCK_BYTES:
                    return
                self._offset += used or len(block)
                self._log.write(STDOUT, block[: used or None].replace(b"\r\n", b"\n"))
                self._log.flush(STDOUT)

    def _release(self, since: int) -> None:
        """Gives back the room of what has been read. To truncate would lose what is written meanwhile."""
        start, end = (offset - offset % _RELEASED_BYTES for offset in (since, self._offset))
        if start < end:
            with self.path.open("r+b") as file, mmap.mmap(file.fileno(), end - start, offset=start) as part:
                part.madvise(mmap.MADV_REMOVE)
