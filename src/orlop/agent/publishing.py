"""The agent's side of the forwarder."""

import errno
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from orlop.agent import forwarder
from orlop.agent.memory import Memory
from orlop.model.wire import Listener


class Publisher:
    def __init__(self, directory: Path, node: str) -> None:
        self._directory = directory
        self._path = directory / f"{node}{forwarder.ROUTES_SUFFIX}"
        self._published: list[Listener] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._failure = ""
        directory.mkdir(0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(directory / forwarder.WAKE, 0o600)

    def publish(self, memory: Memory) -> None:
        listeners = [listener for route in memory.routes.values() for listener in route]
        if listeners == self._published or memory.fence is None:
            return
        fence = memory.fence
        routes = {
            "incarnation": fence.incarnation,
            "order": (fence.epoch, fence.sequence),
            "listeners": listeners,
        }
        try:
            self._path.with_suffix(".new").write_bytes(msgspec.json.encode(routes))
            self._path.with_suffix(".new").replace(self._path)
        except OSError as error:
            self._failure = f"its published ports are out of date: {error.strerror}"
            return
        self._published, self._failure = listeners, ""
        self.wake()

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)
        self.wake()

    def wake(self) -> None:
        """Also starts the forwarder, if it is needed and not running."""
        is_starting = self._process is not None and self._process.poll() is None
        try:
            fifo = os.open(self._directory / forwarder.WAKE, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO and self._published and not is_starting:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", forwarder.__file__, str(self._directory)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            return
        with suppress(OSError):  # A full FIFO wakes it just as well.
            os.write(fifo, b".")
        os.close(fifo)

    def problems(self) -> list[str]:
        try:
            found = (self._directory / forwarder.PROBLEMS).read_text().splitlines() if self._published else []
        except OSError:
            found = []
        return [*found, self._failure] if self._failure else found
