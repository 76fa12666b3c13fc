"""Runs one command to its end or its time-out, and writes down how it went.

It is a process of its own, so that a command outlives the server that asked for it, and the next server finds
the answer. It inherits the lock on the run's folder, and so holds it until the outcome is there to be read.
It is run as a plain script, so it may import only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import IO

OUTCOME = "outcome.json"
MOST_OUTPUT_BYTES = 2**20
_ERROR_BYTES = 2000
_GRACE_S = 5


def run(argv: list[str], timeout_s: float, output: IO[bytes], errors: IO[bytes]) -> int | None:
    """The exit code, or None if the time ran out."""
    try:
        process = subprocess.Popen(argv, stdout=output, stderr=errors, start_new_session=True)
    except OSError as error:
        os.write(errors.fileno(), f"{argv[0]}: {error.strerror}".encode(errors="replace"))
        return 127
    with suppress(subprocess.TimeoutExpired):
        return process.wait(timeout_s)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_S)
    return None


def main(folder: str, timeout_s: str, *argv: str) -> None:
    # Files and not pipes, since a daemon that the command leaves behind would keep a pipe open.
    with tempfile.TemporaryFile(dir=folder) as output, tempfile.TemporaryFile(dir=folder) as errors:
        code = run(list(argv), float(timeout_s), output, errors)
        tail = max(0, os.fstat(errors.fileno()).st_size - _ERROR_BYTES)
        outcome = {
            "code": code,
            "output": os.pread(output.fileno(), MOST_OUTPUT_BYTES, 0).decode("utf-8-sig", "replace"),
            "errors": os.pread(errors.fileno(), _ERROR_BYTES, tail).decode(errors="replace"),
            "is_cut": os.fstat(output.fileno()).st_size > MOST_OUTPUT_BYTES,
        }
    path = os.path.join(folder, OUTCOME)
    with open(f"{path}.new", "w") as file:
        json.dump(outcome, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.new", path)


if __name__ == "__main__":
    main(*sys.argv[1:])
