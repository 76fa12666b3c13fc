"""Keeps a node's network as its picture and its tasks call for.

It is level-triggered: whatever has changed, `settle` works out the whole again, and each part applies only
its difference. An agent that cannot join, or has no engine, changes no route or rule. Its containers use the
engine's own networks if the cluster allows that, and the forwarder serves its published ports.
"""

import asyncio
import dataclasses
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from ipaddress import IPv4Network

import structlog

from orlop.agent.config import Config
from orlop.agent.drivers.base import Driver, Launch
from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.faults import cause_of, surviving
from orlop.agent.network import checks, firewall, joining, kernel, tools
from orlop.agent.network.kernel import Kernel
from orlop.agent.network.naming import Naming
from orlop.agent.network.picture import View, address_in, find_residents, find_serving, free_address
from orlop.agent.network.saving import PictureFile
from orlop.agent.network.tunnel import Key, Underlay
from orlop.agent.publishing import Publisher
from orlop.agent.supervisor import Supervisor
from orlop.model import traefik
from orlop.model.errors import Conflict, Unavailable
from orlop.model.network import Member, NetworkFacts, Site, cluster_networks, gateway_of
from orlop.model.spec import ServiceSpec
from orlop.model.status import TaskState
from orlop.model.units import plural
from orlop.model.wire import Examination, Orders
from orlop.pki.trust import is_loopback

_VERIFY_S = 3.0
_SOON_S = 0.1
_REJOIN_S = 15.0  # After an attempt that changed something, and failed.
_PATIENCE_S = 30.0  # A node that is off the network gets no tasks, so a passing fault is not reported.
_SUBNET_S = 10.0
_LEAVE_ROTATION_S = 1.0  # Every node hears at the same moment that a task is leaving.
_LEAVE_TRAEFIK_S = 8.0  # By default it asks every 5 s, and takes 2 s more to act.
_LAST_CALLS_S = 10.0

log = structlog.get_logger()


class Network:
    def __init__(
        self,
        config: Config,
        node: str,
        address: str,
        supervisor: Supervisor,
        drivers: Mapping[str, Driver],
        on_change: Callable[[], None],
    ) -> None:
        self._directory = config.directory / "network"
        self._node, self._address = node, address
        self._supervisor = supervisor
        engine = drivers.get("docker")
        self._engine = engine if isinstance(engine, DockerDriver) else None
        self._has_guests = "vm" in drivers
        self._takes_part = bool(self._engine or self._has_guests)
        self._on_change = on_change  # Of its facts, or of a task's address.
        self._file = PictureFile(self._directory)
        self._picture = self._file.load()
        self._naming = Naming(self._directory, config.dns)
        self._publisher = Publisher(config.forwarder_directory or config.directory / "forwarder", node)
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._claim: socket.socket | None = None
        self._underlay: Underlay | None = None
        self._key: Key | None = None
        self._kernel: Kernel | None = None
        self._is_able = False
        self._obstacle = ""  # Why it is not set up as the server says.
        self._fault = ""  # Why what it is set up for could not be kept up to date.
        self._engine_fault = ""
        self._well_at = time.monotonic()
        self._rejoin: tuple[Site | None, float] = (None, 0)
        self._applied: object = None
        self.view = self._look()

    def facts(self) -> NetworkFacts | None:
        if not self._takes_part:
            return None
        held, underlay = self._picture.held, self._underlay
        is_passing = held and time.monotonic() < self._well_at + _PATIENCE_S
        return NetworkFacts(
            problem="" if is_passing else self._obstacle or self._fault,
            able=self._is_able,
            address=underlay.address if underlay else "",
            public_key=self._key.public if self._key else "",
            mtu=underlay.mtu if underlay else 0,
            subnet=held.subnet if held else "",
            settings=held.settings if held else None,
        )

    def warnings(self) -> list[str]:
        found = self._publisher.problems()
        if self._picture.held and (apart := sum(map(self._runs_apart, self._supervisor.tasks))):
            found.append(f"{plural(apart, 'task')} started before the node joined the network: restart them")
        if self._engine_fault:
            found.append(f"its bridge could not be looked after: {self._engine_fault}")
        if self._picture.held and not tools.find("conntrack"):
            found.append("without `conntrack`, UDP clients stay with a task that has gone: install it")
        return found

    def obey(self, orders: Orders) -> None:
        if orders.whole or orders.directory:
            self._picture.absorb(orders)
            self._note_news()

    def forget_strangers(self) -> None:
        self._picture.inherited.clear()
        self._note_news()

    def wake(self) -> None:
        self._changed.set()

    async def begin(self) -> None:
        """Finds out whether the node can join, so that the server's first word of it is true."""
        if self._applied is None:
            await self.settle()

    async def examine(self) -> Examination:
        began_at, began = time.time(), time.monotonic()
        site, view, found = self._picture.site, self.view, []
        # One that does without the network is not faulted for what that would take.
        if site and self._takes_part and (view.site or site.required):
            found += await checks.check_kernel(site.settings)
        if view.site and self._underlay:
            found += await checks.check_routes(view.site.settings)
            found += await checks.check_firewall(view.site.settings, {p.address for p in view.peers.values()})
            found += await checks.check_guard()
            found += await checks.check_reach(view, self._underlay)
        return Examination(found, began_at, time.monotonic() - began)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._file.keep_saving(self._picture))
            group.create_task(self._keep_minding_engine())
            verified_at = time.monotonic()
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SOON_S if self._publisher.is_opening else _VERIFY_S):
                        await self._changed.wait()
                self._changed.clear()
                if verify := time.monotonic() >= verified_at + _VERIFY_S:
                    verified_at = time.monotonic()
                await self.settle(verify=verify)

    def close(self) -> None:
        self._file.save_last(self._picture)
        self._release_machine()

    async def settle(self, *, verify: bool = False) -> None:
        """With `verify`, it also looks for what others have changed on the machine."""
        # Shielded, since a start that is called off must not leave the node half set up.
        await asyncio.shield(self._settle(verify))

    async def admit(self, launch: Launch) -> Launch:
        """Gives a task its address. When this returns, the rules that confine it are in force."""
        site = await self._site_for_tasks() if self._takes_part and cluster_networks(launch.spec) else None
        if site is None:
            return launch
        is_guest = launch.spec.driver == "vm"
        address = (self._guest_address if is_guest else self._container_address)(site, launch.task_id)
        # Told at once, so that other nodes know the address by the time that the task uses it.
        self._supervisor.addressed(launch.task_id, address)
        self._on_change()
        await self.settle()
        if self._kernel is None or self._fault:
            raise Unavailable(f"the node's network is not in order: {self._fault or self._obstacle}")
        if is_guest:
            return dataclasses.replace(launch, guest=self._kernel.guests.link_for(address))
        assert self._engine
        if await self._kernel.expect_container(launch.task_id):
            await self.settle(verify=True)
        directly = not await self._engine.bridge.has_others(launch)
        spec = self._naming.point_at(gateway_of(site.subnet), launch.task_id, launch.spec, directly=directly)
        return dataclasses.replace(launch, spec=spec, address=address)

    async def started(self, launch: Launch) -> None:
        if launch.address and self._kernel:
            # If it fails, the next look at the machine tries again.
            await _failure_of(self._kernel.plugs.fasten(launch.task_id, launch.address))

    async def leave_rotation(self, task_id: str, spec: ServiceSpec) -> None:
        """Returns once a task that is to stop can expect no more new connections."""
        task, resident = self._supervisor.tasks[task_id], self.view.residents.get(task_id)
        is_published = any(port.balanced for port in spec.task.ports)
        is_routed = bool(traefik.labels_of(spec))
        is_named = resident and not spec.mode.is_job
        if not (
            task.run_id and (task.status.endpoints or resident) and (is_published or is_routed or is_named)
        ):
            return
        await asyncio.sleep(_LEAVE_TRAEFIK_S if is_routed and not task.ending else _LEAVE_ROTATION_S)
        # A node that is slow, or whose agent is just restarting, shows itself by sending more.
        deadline = time.monotonic() + (0 if task.ending else _LAST_CALLS_S)
        while resident and time.monotonic() < deadline and await firewall.was_called(resident.address):
            await asyncio.sleep(0.25)

    async def _keep_minding_engine(self) -> None:
        while True:
            self._engine_fault = (
                await _failure_of(self._kernel.mind_engine(self.view)) if self._kernel else ""
            )
            await asyncio.sleep(_VERIFY_S)

    def _container_address(self, site: Site, task_id: str) -> str:
        tasks = self._supervisor.tasks
        if address := address_in(tasks[task_id], IPv4Network(site.subnet)):
            return address
        self._picture.last_address = free_address(site.subnet, tasks.values(), self._picture.last_address)
        self._file.touch()
        return self._picture.last_address

    def _guest_address(self, site: Site, task_id: str) -> str:
        block, member = site.settings.guest_range, self._picture.entries.get(task_id)
        if isinstance(member, Member) and member.address:
            return member.address
        if address := address_in(self._supervisor.tasks[task_id], block):
            return address
        raise Unavailable(f"it has been given no address: {block} may have none left")

    async def _site_for_tasks(self) -> Site | None:
        """None if the engine's own networks are to be used."""
        deadline = time.monotonic() + _SUBNET_S
        while True:
            await self.settle()
            held, wanted = self._picture.held, self._picture.site
            if held or wanted is None or wanted.settings.mode == "none":
                return held
            if self._obstacle or time.monotonic() > deadline:
                if wanted.required:
                    raise Unavailable(f"the node is off the network: {self._obstacle or 'it has no subnet'}")
                return None
            await asyncio.sleep(_SOON_S)  # The server is about to give it a subnet.

    async def _settle(self, verify: bool) -> None:
        async with self._turn:
            before = self.facts()
            if self._takes_part and (verify or self._applied is None):
                self._obstacle = await _failure_of(self._follow_site())
            await self._apply(verify)
            if self._kernel and not (self._obstacle or self._fault):
                self._well_at = time.monotonic()
            if (facts := self.facts()) != before:
                if facts and facts.problem and not is_loopback(self._address):
                    log.warning("the node is not on the cluster's network", cause=facts.problem)
                self._on_change()

    async def _apply(self, verify: bool) -> None:
        view = self._look()
        inputs = (view.residents, view.serving)
        if inputs == self._applied and not (verify or self._fault or self._publisher.is_opening):
            return
        self._applied, self.view = inputs, view
        site = self._picture.site
        with surviving("the published ports could not be brought up to date"):
            self._publisher.publish(
                view.ports, self._supervisor.memory.fence, site.settings.publish_on if site else ()
            )
        if self._kernel:
            claimed = self._publisher.claimed & view.ports.keys()
            self._fault = await _failure_of(self._kernel.apply(view, claimed, verify=verify))
            if verify:
                with surviving("the resolv.conf of a task that has gone could not be removed"):
                    self._naming.keep_only(self._supervisor.tasks)

    async def _follow_site(self) -> None:
        held, wanted = self._picture.held, self._picture.site
        if wanted and wanted.settings.mode == "none" and not held:
            self._release_machine()
            return
        if self._kernel is None:
            await self._qualify()
            if held:
                self._kernel = self._kernel_for(held)
        if wanted is None or (held and (held.settings, held.subnet) == (wanted.settings, wanted.subnet)):
            return
        if held and (wanted.subnet != held.subnet or wanted.settings.range != held.settings.range):
            if wanted.settings.mode != "none" and not wanted.subnet:
                return  # A server that has just met this node is about to give it one.
            await self._leave()
        if wanted.subnet:
            await self._join(wanted)

    async def _qualify(self) -> None:
        self._is_able = False
        self._underlay = await joining.find_underlay(self._address)
        joining.check_machine()
        is_engine_needed = not self._has_guests or (self._engine and self._engine.is_open)
        if self._engine and is_engine_needed and not self._picture.held:
            self._engine.bridge.check()
        self._directory.mkdir(0o711, exist_ok=True)
        self._key = self._key or Key(self._directory / "wireguard.key")
        self._claim = self._claim or joining.claim_machine()
        self._is_able = True

    async def _join(self, site: Site) -> None:
        assert self._underlay
        await joining.check_fit(site.settings, self._underlay)
        if self._rejoin[0] == site and time.monotonic() < self._rejoin[1]:
            raise Conflict(self._obstacle)
        joined, held = self._kernel_for(site), self._picture.held
        await joined.provide_bridge()
        try:
            view = self._look(site)
            await joined.apply(view, self._publisher.claimed & view.ports.keys(), verify=True)
            await joined.plugs.verify(view)
        except Exception:
            self._rejoin = (site, time.monotonic() + _REJOIN_S)
            if held:
                self._kernel = self._kernel_for(held)
            else:
                await _failure_of(kernel.dismantle(self._engine, self._directory))
            raise
        self._kernel, self._picture.held = joined, site
        await self._file.save(self._picture)
        log.info("joined the network", mode=site.settings.mode, subnet=site.subnet)

    async def _leave(self) -> None:
        kept, self._kernel = self._kernel, None  # Or the engine's network might be made again meanwhile.
        try:
            await kernel.dismantle(self._engine, self._directory)
        except Exception:
            self._kernel = kept
            raise
        self._picture.held, self._fault = None, ""
        await self._file.save(self._picture)

    def _release_machine(self) -> None:
        if self._claim:
            self._claim.close()
        self._claim = None

    def _kernel_for(self, site: Site) -> Kernel:
        assert self._underlay and self._key
        return Kernel(site, self._underlay, self._key, self._engine, self._naming, self._directory)

    def _look(self, site: Site | None = None) -> View:
        picture, tasks = self._picture, self._supervisor.tasks.values()
        site = site or picture.held
        residents = find_residents(tasks, self._supervisor.bundles, site) if site else {}
        return View(
            self._node,
            site,
            dict(picture.entries),
            dict(picture.inherited),
            residents,
            find_serving(tasks),
            is_loopback(self._address),
        )

    def _note_news(self) -> None:
        self._applied = None
        self._file.touch()
        self._changed.set()

    def _runs_apart(self, task_id: str) -> bool:
        task = self._supervisor.tasks[task_id]
        spec = self._supervisor.spec(task)
        is_running = task.status.state is TaskState.RUNNING
        return bool(
            is_running and spec and cluster_networks(spec.task) and task_id not in self.view.residents
        )


async def _failure_of(work: Awaitable[None]) -> str:
    try:
        await work
    except Exception as error:
        return cause_of(error).rstrip(".")
    return ""
