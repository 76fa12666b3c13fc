"""What is kept on disk about a task's latest run: one line for its start, and one for its end."""

import json
import os
from typing import TypedDict

from . import RECORD, Ending, Start

# Room for the end is taken at the start, so that an exit code can be kept on a disk that has filled up since.
_ENDING_BYTES = 64


class Record(TypedDict):
    request: Start
    boot_id: str
    pid: int
    start: int
    ports: list[int]
    cgroups: list[str]
    warning: str


def save(folder: str, record: Record) -> None:
    with open(f"{folder}/{RECORD}.new", "wb") as file:
        file.write(json.dumps(record).encode() + b"\n" + b"null".ljust(_ENDING_BYTES))
    os.replace(f"{folder}/{RECORD}.new", f"{folder}/{RECORD}")


def save_ending(folder: str, ending: Ending) -> None:
    with open(f"{folder}/{RECORD}", "r+b", buffering=0) as file:
        file.seek(-_ENDING_BYTES, os.SEEK_END)
        file.write(json.dumps(ending).encode().ljust(_ENDING_BYTES))


def load(folder: str) -> tuple[Record, Ending | None]:
    with open(f"{folder}/{RECORD}", "rb") as file:
        return json.loads(file.readline()), json.loads(file.readline())
