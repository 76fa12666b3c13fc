"""What the node has to offer just now: its drivers, its disks and its volumes."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path

import structlog

from orlop import __version__
from orlop.agent.config import Config
from orlop.agent.drivers.base import Driver, Engine, Site
from orlop.agent.faults import cause_of
from orlop.agent.machine import Machine
from orlop.model.node import NodeFacts, VolumeReport
from orlop.pki.trust import is_loopback

# A driver's tasks are replaced elsewhere once it counts as missing, so an engine may restart within this.
_ABSENCE_S = 30.0
_ANSWER_S = 10.0
_OPT_IN = {
    "process": "it runs commands as the agent's user, so it is off unless the agent has --driver process",
    "vm": "it is off unless the agent has --driver vm, or the local cluster has --libvirt",
}

log = structlog.get_logger()


def make_drivers(
    config: Config, owner: str, address: str, fetch_blob: Callable[[str], AsyncIterator[bytes]]
) -> dict[str, Driver]:
    drivers: dict[str, Driver] = {}
    bind_address = address if is_loopback(address) else "::" if ":" in address else "0.0.0.0"
    for name in config.drivers:
        site = Site(owner, config.directory / name, bind_address, fetch_blob, log.warning)
        if name == "docker":
            from orlop.agent.drivers.docker import DockerDriver

            drivers[name] = DockerDriver(site, config.engine)
        elif name == "vm":
            from orlop.agent.drivers.vm import VmDriver

            drivers[name] = VmDriver(site, config.vm)
        else:
            from orlop.agent.drivers.process import ProcessDriver

            drivers[name] = ProcessDriver(site)
    return drivers


class Inventory:
    def __init__(
        self,
        config: Config,
        machine: Machine,
        address: str,
        drivers: dict[str, Driver],
        in_use: Iterable[str],
    ) -> None:
        self._config = config
        self._machine = machine
        self._address = address
        self._drivers = drivers
        self.open: dict[str, Driver] = {}
        self._opening = {name: asyncio.Lock() for name in drivers}
        self._engines: dict[str, Engine] = {}
        self._volumes: dict[str, list[VolumeReport]] = {}
        self._faults: dict[str, str] = {}
        self._answered_at = dict.fromkeys(in_use, time.monotonic())
        self._is_low_on_disk = False

    @property
    def volumes(self) -> tuple[VolumeReport, ...] | None:
        """None while a driver that may hold some has yet to answer: silence must not read as their loss."""
        if any(name not in self._volumes for name in self._answered_at):
            return None
        return tuple(
            sorted((report for found in self._volumes.values() for report in found), key=lambda r: r.name)
        )

    async def refresh(self) -> None:
        await asyncio.gather(*(self._refresh(name, driver) for name, driver in self._drivers.items()))

    async def _refresh(self, name: str, driver: Driver) -> None:
        try:
            async with asyncio.timeout(_ANSWER_S):
                async with self._opening[name]:  # An errand may refresh at the same moment as the node.
                    if name not in self.open:
                        self._engines[name] = await driver.open()
                        self.open[name] = driver
                self._volumes[name] = await driver.volumes()
        except Exception as error:
            fault = cause_of(error)
            if self._faults.get(name) != fault:
                log.warning("a driver is not available", driver=name, cause=fault)
            self._faults[name] = fault
        else:
            self._faults.pop(name, None)
            self._answered_at[name] = time.monotonic()

    def facts(self, warnings: Iterable[str] = (), *, cannot_save: bool = False) -> NodeFacts:
        machine, config = self._machine, self._config
        recently = time.monotonic() - _ABSENCE_S
        missing = {
            name: fault
            for name, fault in self._faults.items()
            if self._answered_at.get(name, recently) <= recently
        }
        resources = {"cpu": machine.cpus, "memory": machine.memory_bytes}
        labels = {}
        if machine.gpus:
            resources["gpu"] = len(machine.gpus)
            labels["gpu.model"] = machine.gpus[0].model
        engine = self._engines.get("docker", Engine())
        return NodeFacts(
            address=self._address,
            hostname=config.name or machine.hostname,
            platform=machine.platform,
            resources={name: float(amount) for name, amount in (resources | config.resources).items()},
            labels=labels | config.labels,
            drivers=tuple(name for name in self._drivers if name not in missing),
            missing_drivers={name: why for name, why in _OPT_IN.items() if name not in self._drivers}
            | missing,
            engine_id=engine.id,
            engine_labels=dict(engine.labels),
            guest_store=self._engines.get("vm", Engine()).guest_store,
            problem="low on disk" if self._check_disks() or cannot_save else "",
            warnings=(*machine.warnings, *warnings),
            version=__version__,
        )

    def _check_disks(self) -> bool:
        # It must win back a little more than it lacked, or it would flap at the line.
        least = self._config.min_free_disk_bytes * (1.1 if self._is_low_on_disk else 1)
        paths = [self._config.directory, *(engine.data_directory for engine in self._engines.values())]
        self._is_low_on_disk = any(path and _free_bytes(path) < least for path in paths)
        return self._is_low_on_disk


def _free_bytes(path: Path) -> float:
    try:
        return shutil.disk_usage(path).free
    except OSError:
        return float("inf")  # An engine on another machine, or one whose folder is closed to us.
