"""The processes of the local cluster, which live in ORLOP_HOME/local."""

import fcntl
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil
from msgspec.structs import replace

from orlop.client import Client, Conflict, Invalid, OrlopError, TimedOut, Unavailable, home
from orlop.model.files import disk_error, write_private

if TYPE_CHECKING:
    from orlop.providers.local import LocalMachine

_START_S = 60.0
_STOP_S = 10.0
_LONGEST_LOG_BYTES = 2**22
_PORTS = range(20_000, 30_000)  # Below those that the kernel hands out, so that it is still free next time.


class _Settings(msgspec.Struct, frozen=True):
    port: int = 0
    nodes: int = 0
    cpus: float | None = None
    memory: float | None = None
    libvirt: str = ""
    vm_emulate: bool = False


class LocalCluster:
    def __init__(self) -> None:
        self._directory = home.local_directory().resolve()
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._settings().port}"

    @property
    def node_names(self) -> list[str]:
        return [f"node{number}" for number in range(1, self._settings().nodes + 1)]

    def bought(self) -> "list[LocalMachine]":
        """The agents that pools have got from the `local` provider."""
        if not (directory := self._directory / "server" / "providers").is_dir():
            return []
        from orlop.providers.local import local_machines

        return local_machines(directory)

    def log(self, name: str) -> Path:
        return self._directory / f"{name}.log"

    def pid(self, name: str) -> int | None:
        """The pid file alone proves nothing, since pids are used again."""
        with suppress(OSError, ValueError, psutil.Error):
            pid = int((self._directory / f"{name}.pid").read_text())
            if f"--dir={self._directory / name}" in psutil.Process(pid).cmdline():
                return pid
        return None

    def start(
        self,
        nodes: int | None = None,
        cpus: float | None = None,
        memory: float | None = None,
        libvirt: str | None = None,
        vm_emulate: bool | None = None,
    ) -> int:
        if sys.platform != "linux":
            raise Invalid(
                "nodes run Linux, so there can be no local cluster here", "Set ORLOP_SERVER and ORLOP_TOKEN."
            )
        with self._turn():
            before = self._settings()
            settings = _Settings(
                self._port(before),
                max(nodes or 1, before.nodes),
                before.cpus if cpus is None else cpus,
                before.memory if memory is None else memory,
                before.libvirt if libvirt is None else libvirt,
                before.vm_emulate if vm_emulate is None else vm_emulate,
            )
            if settings != before:
                write_private(self._directory / "settings.json", msgspec.json.encode(settings))
            if replace(settings, nodes=0) != replace(before, nodes=0):
                # They start again with the new settings, and their tasks carry on.
                self._end(self.node_names)
            # A running server looks after these itself, and may be in the midst of releasing one.
            for machine in () if self.pid("server") else self.bought():
                if not machine.pid():
                    machine.start(self.url)
            client = self._start_server(settings)
            self._start_agents(client, settings)
            return settings.nodes

    def stop(self) -> None:
        if not self.node_names:
            return
        import asyncio

        from orlop.agent.config import Config, VmSettings
        from orlop.agent.halt import halt

        async def halt_all() -> None:
            shared, settings = self._directory / "forwarder", self._settings()
            drivers = ("docker", "process", "vm") if settings.libvirt else ("docker", "process")
            vm = VmSettings(settings.libvirt, settings.vm_emulate)
            configs = [
                Config(self._directory / n, drivers=drivers, vm=vm, forwarder_directory=shared)
                for n in self.node_names
            ]
            bought = [asyncio.to_thread(machine.stop) for machine in self.bought()]
            for outcome in await asyncio.gather(*map(halt, configs), *bought, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

        with self._turn():
            # The server goes first, so that it does not see the nodes fall silent.
            self._end(["server"])
            self._end(self.node_names)
            asyncio.run(halt_all())

    def _settings(self) -> _Settings:
        path = self._directory / "settings.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=_Settings)
        except FileNotFoundError:
            return _Settings()
        except msgspec.DecodeError as error:
            raise Invalid(f"{path} is damaged: {error}", "Delete it, and give --nodes again.") from error

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            self._directory.mkdir(0o711, parents=True, exist_ok=True)
            lock = (self._directory / "lock").open("a")
        except OSError as error:
            raise disk_error(self._directory, error) from error
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _port(self, settings: _Settings) -> int:
        if self.pid("server"):
            return settings.port
        for port in filter(None, [settings.port, *random.sample(_PORTS, 100)]):
            with socket.socket() as probe, suppress(OSError):
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("127.0.0.1", port))
                return port
        raise Conflict(f"no port from {_PORTS.start} to {_PORTS.stop} seems to be free on 127.0.0.1")

    def _start_server(self, settings: _Settings) -> Client:
        if not self.pid("server"):
            self._spawn("server", "server", "--local", f"--listen=127.0.0.1:{settings.port}")

        def connect() -> Client:
            return Client(self.url, home.read_token(self._directory / "server"), timeout_s=10)

        self._wait_until(lambda: bool(connect().cluster()), "server")
        return connect()

    def _start_agents(self, client: Client, settings: _Settings) -> None:
        names, token_path = self.node_names, self._directory / "join.token"
        if set(names) - {node.name for node in client.nodes()} or not token_path.exists():
            write_private(token_path, client.join_token().encode())
        flags = [
            f"--{flag}={value:f}"
            for flag, value in (("cpus", settings.cpus), ("memory", settings.memory))
            if value is not None
        ]
        if settings.libvirt:
            (self._directory / "guests").mkdir(0o711, exist_ok=True)
            flags += ["--driver=vm", f"--libvirt={settings.libvirt}", *["--vm-emulate"] * settings.vm_emulate]
            flags.append(f"--vm-shared-dir={self._directory / 'guests'}")
        for name in (name for name in names if not self.pid(name)):
            self._spawn(
                name,
                "agent",
                f"--name={name}",
                f"--server={self.url}",
                f"--join-file={token_path}",
                f"--forwarder-dir={self._directory / 'forwarder'}",
                "--advertise=127.0.0.1",
                "--driver=process",
                *flags,
            )

        def are_ready() -> bool:
            return set(names) <= {
                node.name for node in client.nodes() if node.connected and node.state == "ready"
            }

        self._wait_until(are_ready, names[0])

    def _spawn(self, name: str, *arguments: str) -> None:
        log = self.log(name)
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ORLOP_")}
        try:
            with log.open(
                "wb" if log.exists() and log.stat().st_size > _LONGEST_LOG_BYTES else "ab"
            ) as output:
                self._started[name] = process = subprocess.Popen(
                    [sys.executable, "-m", "orlop", *arguments, f"--dir={self._directory / name}"],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            if error.filename == sys.executable:
                raise Unavailable(f"cannot run {sys.executable}: {error.strerror}") from error
            raise disk_error(log, error) from error
        try:
            write_private(self._directory / f"{name}.pid", b"%d" % process.pid)
        except Unavailable:
            process.kill()  # Nothing could find it again.
            raise

    def _wait_until(self, condition: Callable[[], bool], name: str) -> None:
        deadline = time.monotonic() + _START_S
        while time.monotonic() < deadline:
            with suppress(OrlopError):
                if condition():
                    return
            for other, process in self._started.items():
                if process.poll() is not None:
                    lines = self.log(other).read_text(errors="replace").splitlines() or ["it left no word"]
                    raise Unavailable(
                        f"the local cluster's {other} did not start: {lines[-1].removeprefix('error: ')}"
                    )
            time.sleep(0.03)
        raise TimedOut(f"the local cluster did not come up in {_START_S:g} s", f"See {self.log(name)}.")

    def _end(self, names: list[str]) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in filter(None, map(self.pid, names)):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                    os.kill(pid, signal.SIGCONT)
            deadline = time.monotonic() + _STOP_S
            while any(map(self.pid, names)) and time.monotonic() < deadline:
                time.sleep(0.02)
