"""The part of an agent that needs no server: it keeps the node's tasks as they were last ordered."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import structlog
from msgspec.structs import replace

from orlop.agent.actions import Actions
from orlop.agent.config import Config
from orlop.agent.errands import Errands
from orlop.agent.faults import surviving
from orlop.agent.identity import Identity
from orlop.agent.inventory import Inventory, make_drivers
from orlop.agent.launching import Launcher
from orlop.agent.machine import Machine, boot_id
from orlop.agent.memory import MemoryFiles
from orlop.agent.network.network import Network
from orlop.agent.projects import Projects
from orlop.agent.supervisor import Supervisor
from orlop.agent.usage import MEASURE_S, SAMPLE_S, Sampler
from orlop.model.errors import OrlopError, Unavailable
from orlop.model.node import NodeFacts, Usage, VolumeReport
from orlop.model.wire import Orders, Report
from orlop.pki.trust import find_target

_LOOK_AROUND_S = 5.0
_SURVEY_S = 60.0
_PRUNE_S = 600.0

log = structlog.get_logger()


class Node:
    def __init__(
        self,
        config: Config,
        identity: Identity,
        machine: Machine,
        fetch_blob: Callable[[str], AsyncIterator[bytes]],
    ) -> None:
        address = config.advertise or identity.address or "127.0.0.1"
        self._files = MemoryFiles(config.directory)
        self._drivers = make_drivers(config, identity.owner, address, fetch_blob)
        self.supervisor = Supervisor(*self._files.load(), self._drivers, boot_id())
        in_use = {task.driver for task in self.supervisor.tasks.values()} & self._drivers.keys()
        self._inventory = Inventory(config, machine, address, self._drivers, in_use)
        self._network = Network(
            config, identity.name, address, self.supervisor, self._drivers, self._network_changed
        )
        self._projects = Projects(config.directory, fetch_blob)
        gpus = [gpu.uuid for gpu in machine.gpus]
        gpus += map(str, range(len(gpus), int(config.resources.get("gpu", 0))))
        hostname, url = config.name or machine.hostname, find_target(identity.ticket).url
        launcher = Launcher(identity.name, hostname, machine.platform, tuple(gpus), self._projects, url)
        self._changed = asyncio.Event()
        self._flushed = asyncio.Event()
        self._actions = Actions(
            self.supervisor,
            self._drivers,
            launcher,
            self._network,
            address,
            config.max_actions,
            self._changed.set,
        )
        self.errands = Errands(
            self.supervisor,
            self._inventory.open,
            launcher,
            self._network,
            self._list_volumes,
            self._changed.set,
            self._next_flush,
        )
        self._surveyed_at: dict[str, float] = {}
        self._cannot_save = False
        self._told = Report()
        self._listener: Callable[[Report], None] | None = None

    def facts(self) -> NodeFacts:
        facts = self._inventory.facts(self._network.warnings(), cannot_save=self._cannot_save)
        return replace(facts, network=self._network.facts())

    def report_to(self, listener: Callable[[Report], None] | None) -> None:
        """Nothing is kept for a server that is away: its next whole assignment shows what it has missed."""
        self._listener, self._told = listener, Report()
        self._tell_inventory()

    def obey(self, orders: Orders) -> None:
        self.supervisor.obey(orders, time.monotonic())
        self._network.obey(orders)
        self._changed.set()

    async def look_around(self) -> None:
        await self._inventory.refresh()
        await self._network.begin()
        for name, driver in list(self._inventory.open.items()):
            if time.monotonic() >= self._surveyed_at.get(name, -_SURVEY_S) + _SURVEY_S:
                # The inventory tells of a driver that is away.
                with surviving("a driver's tasks could not be listed"), suppress(OrlopError, TimeoutError):
                    async with asyncio.timeout(_SURVEY_S):
                        found = await driver.survey()
                    self._surveyed_at[name] = time.monotonic()
                    self.supervisor.surveyed(name, found, time.monotonic())
        self._tell_inventory()
        self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_flushing())
            group.create_task(self._keep_looking())
            group.create_task(self._keep_pruning())
            group.create_task(self._keep_sampling())
            group.create_task(self._keep_measuring())
            group.create_task(self._network.run())

    async def close(self) -> None:
        await self._actions.close()
        self._network.close()
        await asyncio.gather(*(driver.close() for driver in self._drivers.values()))

    async def _keep_flushing(self) -> None:
        supervisor = self.supervisor
        while True:
            self._changed.clear()
            supervisor.tick(time.monotonic())
            instructions, report = supervisor.take_instructions(), supervisor.take_report()
            # Saved first, so that after a crash the agent knows of all that it began or told of.
            await self._save()
            for instruction in instructions:
                self._actions.begin(instruction)
            if report and self._listener:
                self._listener(report)
            self._network.wake()
            self._flushed.set()
            self._flushed = asyncio.Event()
            alarm = supervisor.next_alarm
            with suppress(TimeoutError):
                async with asyncio.timeout(None if alarm is None else alarm - time.monotonic()):
                    await self._changed.wait()

    async def _save(self) -> None:
        """With a full disk the tasks are still looked after, and the node takes no new ones."""
        try:
            if unsaved := self._files.unsaved(self.supervisor.memory, self.supervisor.bundles):
                await asyncio.to_thread(self._files.save, unsaved)
        except Unavailable as error:
            if not self._cannot_save:
                log.error("the agent cannot save its state", cause=str(error))
            self._cannot_save = True
        else:
            self._cannot_save = False

    async def _next_flush(self) -> None:
        await self._flushed.wait()

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_AROUND_S)
            with surviving("the node could not be looked over"):
                await self.look_around()

    async def _keep_sampling(self) -> None:
        sampler = Sampler(self.supervisor, self._inventory.open, only_autoscaled=True)
        while True:
            await asyncio.sleep(SAMPLE_S)
            with surviving("the tasks could not be measured"):
                if (usage := await sampler.sample()) and self._listener:
                    self._listener(Report(usage=usage))

    async def _keep_measuring(self) -> None:
        sampler = Sampler(self.supervisor, self._inventory.open, only_autoscaled=False)
        told: dict[str, Usage] = {}
        while True:
            await asyncio.sleep(MEASURE_S if told else SAMPLE_S)  # The first figures should come soon.
            with surviving("the tasks could not be measured"):
                measured = await sampler.sample()
                if (measured or told) and self._listener:
                    self._listener(Report(measured=measured))
                told = measured

    async def _keep_pruning(self) -> None:
        while True:
            await asyncio.sleep(_PRUNE_S)
            specs = [bundle.spec.task for bundle in self.supervisor.bundles.values()]
            with surviving("pruning failed, and will be tried again"):
                await asyncio.to_thread(
                    self._projects.prune, {mount.blob for spec in specs for mount in spec.mounts}
                )
                for driver in list(self._inventory.open.values()):
                    await driver.prune({spec.image for spec in specs})

    def _network_changed(self) -> None:
        self._tell_inventory()
        self._changed.set()

    def _volumes(self) -> tuple[VolumeReport, ...] | None:
        volumes = self._inventory.volumes
        return None if volumes is None else volumes + self._projects.report()

    async def _list_volumes(self) -> tuple[VolumeReport, ...]:
        await self._inventory.refresh()
        if (volumes := self._volumes()) is None:
            raise Unavailable("a driver has yet to list its volumes")
        self._told = self._told.then(Report(volumes=volumes))
        return volumes

    def _tell_inventory(self) -> None:
        facts, volumes = self.facts(), self._volumes()
        news = Report(
            facts=None if facts == self._told.facts else facts,
            volumes=None if volumes == self._told.volumes else volumes,
        )
        if self._listener and news != Report():
            self._told = self._told.then(news)
            self._listener(news)
