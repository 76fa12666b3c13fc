"""Writing a task's log, as files log.1, log.2 and so on, of which the oldest are deleted.

No file is ever renamed, so a reader cannot lose its place. Each line is `TIME_NS STREAM F|P TEXT`, where P
marks a part that had no line feed of its own. Times rise strictly, so that a reader can resume after one.
"""

import os
import time
from contextlib import suppress

_LONGEST_LINE = 16 * 1024
_STDERR = 2


def numbers(folder: str) -> list[int]:
    """Those of the log's files, oldest first."""
    try:
        return sorted(
            int(name[4:]) for name in os.listdir(folder) if name[:4] == "log." and name[4:].isdigit()
        )
    except FileNotFoundError:
        return []


def file_path(folder: str, number: int) -> str:
    return f"{folder}/log.{number}"


class LogWriter:
    """Never fails and never waits for room: what the disk will not take is counted and dropped."""

    def __init__(self, folder: str, file_bytes: int, files: int) -> None:
        self._folder = folder
        self._file_bytes = file_bytes
        self._files = files
        self._number = max(numbers(folder), default=1)
        self._size = 0
        with suppress(FileNotFoundError):
            self._size = os.path.getsize(file_path(folder, self._number))
        self._unfinished: dict[int, bytes] = {}
        self._time_ns = 0
        self._dropped = 0

    def write(self, stream: int, data: bytes) -> None:
        *lines, rest = (self._unfinished.pop(stream, b"") + data).split(b"\n")
        if lines:
            self._store(self._stamp(stream, b"F", lines))
        self._unfinished[stream] = rest
        if len(rest) >= _LONGEST_LINE:
            self.flush(stream)

    def flush(self, stream: int) -> None:
        if rest := self._unfinished.pop(stream, b""):
            self._store(self._stamp(stream, b"P", [rest]))

    def _stamp(self, stream: int, ending: bytes, lines: list[bytes]) -> bytes:
        if self._dropped:
            dropped, self._dropped = self._dropped, 0
            note = b"orlop: %d lines of output were dropped, because the disk would not take them" % dropped
            if self._append(self._stamp(_STDERR, b"F", [note])):
                self._dropped = dropped
        first_ns = max(time.time_ns(), self._time_ns + 1)
        self._time_ns = first_ns + len(lines) - 1
        form = b"%%d %d %b %%b\n" % (stream, ending)
        return b"".join([form % timed for timed in enumerate(lines, first_ns)])

    def _store(self, entries: bytes) -> None:
        while entries:
            fitting = entries.rfind(b"\n", 0, max(0, self._file_bytes - self._size)) + 1
            if not fitting and self._size:
                self._number, self._size = self._number + 1, 0
                continue
            end = fitting or entries.index(b"\n") + 1
            self._dropped += self._append(entries[:end])
            entries = entries[end:]

    def _append(self, entries: bytes) -> int:
        """Returns how many lines were lost."""
        kept = 0
        with suppress(OSError):
            if not self._size:
                self._delete_oldest()
            # Opened for each write, which costs microseconds and saves a descriptor for each task.
            with open(file_path(self._folder, self._number), "ab", buffering=0) as file:
                written = file.write(entries)
                kept = entries.rfind(b"\n", 0, written) + 1
                self._size += kept
                if kept < written:
                    file.truncate(self._size)
        return entries.count(b"\n", kept)

    def _delete_oldest(self) -> None:
        for number in numbers(self._folder):
            if number <= self._number - self._files:
                os.unlink(file_path(self._folder, number))
