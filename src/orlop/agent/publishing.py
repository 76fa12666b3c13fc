"""The agent's side of the forwarder."""

import errno
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Network
from pathlib import Path

import msgspec
import psutil

from orlop.agent import forwarder
from orlop.model.network import Published, parse_address
from orlop.model.wire import Fence
from orlop.pki.trust import is_loopback

_OPENING_S = 10.0


class _Status(msgspec.Struct):
    open: set[Published] = set()
    problems: list[tuple[Published, str]] = []


class Publisher:
    """On the cluster's network the kernel takes over each port once the forwarder has it. So no port is taken
    from a program that listens on it, and none can begin to."""

    def __init__(self, directory: Path, node: str) -> None:
        self._directory = directory
        self._path = directory / f"{node}{forwarder.ROUTES_SUFFIX}"
        self._published: dict[Published, list[tuple[str, int]]] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._failure = ""
        self._opening_until = 0.0
        self.claimed: set[Published] = set()  # The ports that are ours on this node.
        self.is_opening = False  # The forwarder has yet to say whether it got a port.
        directory.mkdir(0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(directory / forwarder.WAKE, 0o600)

    def publish(
        self, ports: Mapping[Published, list[tuple[str, int]]], fence: Fence | None, only_on: tuple[str, ...]
    ) -> None:
        sockets = {port: _sockets(port, only_on) for port in ports}
        listeners = {each: ports[port] for port, found in sockets.items() for each in found}
        if listeners != self._published and fence:
            self._write(listeners, fence)
        status = self._status() if self._wake() else _Status()
        # What it once had stays claimed, so that traffic goes on if the forwarder dies.
        refused = {port for port, _ in status.problems}
        self.claimed = {
            port
            for port, found in sockets.items()
            if refused.isdisjoint(found) and (port in self.claimed or status.open.issuperset(found))
        }
        self.is_opening = (
            bool(listeners.keys() - status.open - refused) and time.monotonic() < self._opening_until
        )

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)
        self._wake()

    def problems(self) -> list[str]:
        found = [
            f"the published port {port.port}/{port.protocol} does not answer here: {cause}"
            for port, cause in self._status().problems
            if port in (self._published or ())
        ]
        return list(dict.fromkeys([*found, self._failure] if self._failure else found))

    def _write(self, listeners: dict[Published, list[tuple[str, int]]], fence: Fence) -> None:
        routes = {
            "incarnation": fence.incarnation,
            "order": (fence.epoch, fence.sequence),
            "listeners": list(listeners.items()),
        }
        try:
            self._path.with_suffix(".new").write_bytes(msgspec.json.encode(routes))
            self._path.with_suffix(".new").replace(self._path)
        except OSError as error:
            self._failure = f"its published ports are out of date: {error.strerror}"
            return
        self._published, self._failure = listeners, ""
        self._opening_until = time.monotonic() + _OPENING_S

    def _status(self) -> _Status:
        try:
            return msgspec.json.decode((self._directory / forwarder.STATUS).read_bytes(), type=_Status)
        except (OSError, msgspec.DecodeError):
            return _Status()

    def _wake(self) -> bool:
        """False if it is not running. It is then started, if it is needed."""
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
            return False
        with suppress(OSError):  # A full FIFO wakes it just as well.
            os.write(fifo, b".")
        os.close(fifo)
        return True


def _sockets(port: Published, only_on: tuple[str, ...]) -> list[Published]:
    """Where the forwarder must listen for a port. It cannot carry SCTP, which is the kernel's alone."""
    if port.protocol not in ("tcp", "udp"):
        return []
    if not only_on or (port.host_ip and is_loopback(port.host_ip)):
        return [port]
    own = (
        each.address
        for found in psutil.net_if_addrs().values()
        for each in found
        if each.family == socket.AF_INET
    )
    candidates = [port.host_ip] if port.host_ip else ["127.0.0.1", *own]
    ranges = [IPv4Network(text) for text in (*only_on, "127.0.0.1")]
    return [
        port._replace(host_ip=text)
        for text in dict.fromkeys(candidates)
        if (address := parse_address(text)) and any(address in each for each in ranges)
    ]
