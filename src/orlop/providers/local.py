"""Machines that are agents on this one, for trying autoscaling out.

Each has a folder with its order, its token, its log and its agent's state. The folder is the machine: it is
made before the agent starts, and removed only once the agent and its tasks have ended.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from orlop.model.errors import Invalid, Unavailable
from orlop.model.files import disk_error, write_private
from orlop.model.machines import Machine, Order, SoldOut
from orlop.model.scaling import MachineSpec
from orlop.model.spec import Spec
from orlop.model.validation import check_name
from orlop.providers.base import Provider
from orlop.providers.joining import agent_flags

_STOP_S = 10.0
_HALT_S = 120.0
_buying = threading.Lock()


class _Settings(Spec, frozen=True):
    max_machines: int = 32  # Each is a process here, so a pool with no maximum must not run away.


class _Record(msgspec.Struct, frozen=True):
    key: str
    flags: list[str]


class LocalMachine:
    def __init__(self, folder: Path, providers_directory: Path) -> None:
        self.name, self.folder = folder.name, folder.resolve()
        self.log = self.folder / "agent.log"
        self._record = self.folder / "order.json"
        # Agents on one machine must share a forwarder, or they would contend for each published port.
        local_cluster = providers_directory.resolve().parent.parent / "forwarder"
        self._forwarder = (
            local_cluster if local_cluster.is_dir() else providers_directory.resolve() / "forwarder"
        )

    @property
    def key(self) -> str:
        return self._load().key

    def exists(self) -> bool:
        return self._record.exists()

    def pid(self) -> int | None:
        """Found by its command line, since a crash may come before a pid file could be written."""
        mark = f"--dir={self.folder / 'agent'}"
        found = (p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ()))
        return next((process.pid for process in found), None)

    def prepare(self, order: Order) -> None:
        assert order.type
        flags = agent_flags(order) + ["--driver=process"] * (order.type.drivers is None)
        self.folder.mkdir(0o711, parents=True, exist_ok=True)
        write_private(self.folder / "join.token", order.join_token.encode())
        write_private(self._record, msgspec.json.encode(_Record(order.key, flags)))

    def start(self, server: str = "") -> None:
        flags = [
            *self._load().flags,
            f"--join-file={self.folder / 'join.token'}",
            f"--forwarder-dir={self._forwarder}",
            f"--dir={self.folder / 'agent'}",
            "--advertise=127.0.0.1",  # Which keeps it from changing this machine's routes and firewall rules.
            *([f"--server={server}"] if server else []),
        ]
        with self.log.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "orlop", "agent", *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env={key: value for key, value in os.environ.items() if not key.startswith("ORLOP_")},
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()  # So that it leaves no zombie.

    def stop(self) -> None:
        """Ends the agent, and then its tasks, which would outlive it."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if pid := self.pid():
                _end(pid, number)
        flags = self._load().flags
        drivers = {flag.removeprefix("--driver=") for flag in flags if flag.startswith("--driver=")}
        drivers |= set() if "--no-docker" in flags else {"docker"}
        argv = [sys.executable, "-m", "orlop.agent.halt", str(self.folder / "agent"), str(self._forwarder)]
        try:
            halt = subprocess.run(
                [*argv, *drivers], capture_output=True, text=True, errors="replace", timeout=_HALT_S, cwd="/"
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"the tasks of {self.name} did not stop in {_HALT_S:g} s") from None
        if halt.returncode:
            cause = halt.stderr.strip().rpartition("\n")[2]
            raise Unavailable(f"the tasks of {self.name} could not be stopped: {cause}")

    def destroy(self) -> None:
        with suppress(FileNotFoundError):  # It is gone already, or another call has just overtaken this one.
            self.stop()
            self._record.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _load(self) -> _Record:
        try:
            return msgspec.json.decode(self._record.read_bytes(), type=_Record)
        except msgspec.DecodeError as error:
            raise Unavailable(f"{self._record} is damaged: {error}") from error


def local_machines(providers_directory: Path, owner: str = "*", pool: str = "*") -> list[LocalMachine]:
    records = sorted(providers_directory.glob(f"local/{owner}/{pool}/*/order.json"))
    return [LocalMachine(record.parent, providers_directory) for record in records]


class LocalProvider(Provider):
    def check(self, kind: MachineSpec | None) -> None:
        self._read(_Settings, kind)
        if kind is None:
            raise Invalid("there are no machine types", "List them under types.")
        if sys.platform != "linux":
            raise Invalid("nodes run Linux, so none can be started here")

    async def buy(self, order: Order) -> list[Machine]:
        self.check(order.type)
        return [await asyncio.to_thread(self._buy, order)]

    async def release(self, names: Sequence[str]) -> list[str]:
        with self._on_disk():
            await asyncio.gather(*(asyncio.to_thread(self._machine(name).destroy) for name in names))
        return list(names)

    async def machines(self) -> list[Machine]:
        with self._on_disk():
            return await asyncio.to_thread(lambda: list(_describe(self._all())))

    def _buy(self, order: Order) -> Machine:
        with _buying, self._on_disk():
            machine, most = self._machine(order.name), self._read(_Settings).max_machines
            if machine.exists() and machine.key != order.key:
                raise Invalid(f"another order has bought a machine named {order.name}")
            if not machine.exists() and len(self._all()) >= most:
                raise SoldOut(f"the pool has {most} agents here", "Raise max_machines in its settings.")
            if not machine.pid():
                machine.prepare(order)
                machine.start()
        return Machine(order.name, order.key)

    def _machine(self, name: str) -> LocalMachine:
        check_name("a node", name)
        account = self.account
        return LocalMachine(
            account.directory / "local" / account.owner / account.pool / name, account.directory
        )

    def _all(self) -> list[LocalMachine]:
        return local_machines(self.account.directory, self.account.owner, self.account.pool)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk_error(self.account.directory, error) from error


def _describe(machines: Iterable[LocalMachine]) -> Iterator[Machine]:
    for machine in machines:
        with suppress(FileNotFoundError):  # It has just been released.
            yield Machine(machine.name, machine.key)


def _end(pid: int, number: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process, deadline = psutil.Process(pid), time.monotonic() + _STOP_S
        process.send_signal(number)
        process.resume()
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
