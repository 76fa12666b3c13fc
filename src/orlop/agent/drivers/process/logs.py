"""Reading the log that the keeper writes."""

import os
import re
from contextlib import suppress
from pathlib import Path

from orlop.agent.drivers.base import Output
from orlop.agent.drivers.process.keeper.logs import file_path, numbers

_ENTRY = re.compile(rb"^(\d+) ([12]) ([FP]) (.*)\n", re.MULTILINE)
_BLOCK_BYTES = 2**18  # More than the longest entry.


class LogReader:
    """A place in a log. It holds no file open, and skips ahead if its file is rotated away."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._number = 0
        self._offset = 0

    def seek_tail(self, count: int) -> None:
        """Goes to the start of the last `count` lines, reading no more than those."""
        for number in reversed(numbers(self._folder)):
            with suppress(FileNotFoundError), open(file_path(self._folder, number), "rb") as file:
                end = file.seek(0, os.SEEK_END)
                while end:
                    start = file.seek(max(0, end - _BLOCK_BYTES))
                    block = file.read(end - start)
                    if (here := block.count(b"\n")) > count:
                        before = block.rsplit(b"\n", count + 1)[0]
                        self._number, self._offset = number, start + len(before) + 1
                        return
                    count -= here
                    end = start

    def read(self, after_ns: int) -> list[Output] | None:
        """The next lines that are late enough, which may be none. None at the present end of the log."""
        # Listed first: once a later file exists, ours is complete.
        later = [number for number in numbers(self._folder) if number > self._number]
        block = b""
        with suppress(FileNotFoundError), open(file_path(self._folder, self._number), "rb") as file:
            file.seek(self._offset)
            block = file.read(_BLOCK_BYTES)
        # A whole block with no line feed can only be damage, as after a power cut.
        if used := block.rfind(b"\n") + 1 or (len(block) if len(block) == _BLOCK_BYTES else 0):
            self._offset += used
            return [
                Output(int(time_ns), int(stream), text + b"\n" if ending == b"F" else text)
                for time_ns, stream, ending, text in _ENTRY.findall(block)
                if int(time_ns) > after_ns
            ]
        if not later:
            return None
        self._number, self._offset = later[0], 0
        return []
