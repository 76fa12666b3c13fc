"""The driver's face to the agent. It takes blocking work to threads, a piece at a time for each guest."""

import asyncio
import os
import platform
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TypeVar

import msgspec

from orlop.agent.archive import delete, pack
from orlop.agent.config import VmSettings
from orlop.agent.drivers.base import Command, Engine, Exit, Found, Launch, Output, Session, Site, Started
from orlop.agent.drivers.concurrency import InTurn
from orlop.agent.drivers.process.logs import LogReader
from orlop.agent.drivers.process.volumes import NAME
from orlop.agent.drivers.vm import images
from orlop.agent.drivers.vm.cache import Cache
from orlop.agent.drivers.vm.disks import holds_its_disks
from orlop.agent.drivers.vm.guest import RECORD, Guest
from orlop.agent.drivers.vm.hypervisor import Hypervisor, Refused
from orlop.agent.drivers.vm.record import Record
from orlop.agent.drivers.vm.starting import Starter, new_record
from orlop.agent.drivers.vm.stores import SharedStore, Store
from orlop.model.errors import Conflict, CouldNotStart, NotFound, OrlopError, Unavailable
from orlop.model.node import VolumeReport

T = TypeVar("T")

_THREADS = 32  # Saving and restoring each hold one for as long as the guest's memory takes to copy.
_LOOK_S = 0.5
_CLOSE_LOOK_S = 0.1  # While somebody follows its log, or waits for it to stop.
_PRESS_AGAIN_S = 2.0


class VmDriver:
    def __init__(self, site: Site, settings: VmSettings) -> None:
        self._site = site
        self._settings = settings
        self._directory = site.directory.resolve()
        self._hypervisor = Hypervisor(settings.libvirt)
        self._cache = Cache(self._directory / "cache", site)
        self._local = Store(self._directory)
        self._shared = SharedStore(settings.shared_directory) if settings.shared_directory else None
        self._guests: dict[str, Guest] = {}
        self._starter = Starter(self._cache, self._local, self._shared, self._guests, settings.emulate)
        self._threads = ThreadPoolExecutor(_THREADS, "libvirt")
        self._turns = InTurn()
        self._is_set_up = False

    async def open(self) -> Engine:
        await self._run(self._check_machine)
        if not self._is_set_up:  # A second time, work in progress would be taken for remains.
            await self._run(self._set_up)
            self._is_set_up = True
        return Engine(data_directory=self._directory, guest_store=self._store_id)

    async def close(self) -> None:
        for task_id in list(self._guests):
            await self._turns.settled(task_id)
        await self._turns.close()
        self._threads.shutdown(wait=False)
        self._hypervisor.close()

    async def survey(self) -> list[Found]:
        for task_id in list(self._guests):
            with suppress(NotFound):
                if not self._turns.is_busy(task_id):  # Saving may take minutes.
                    await self._act(task_id, Guest.look)
        return [guest.record.found() for guest in list(self._guests.values())]

    async def prepare(self, launch: Launch) -> None:
        if launch.spec.guest is None or not NAME.fullmatch(launch.task_id):
            raise CouldNotStart(f"the task {launch.task_id!r} is not a guest")
        with _disk_errors():
            for asset in launch.spec.guest.assets.values():
                await self._cache.get(asset)
        await self._run(lambda: self._starter.check(launch))

    async def start(self, launch: Launch) -> Started:
        try:
            return await self._in_turn(launch.task_id, lambda: self._start(launch))
        except Refused as error:
            raise CouldNotStart(error.message) from error

    async def wait(self, task_id: str) -> Exit:
        run_id = (await self._look(task_id)).run_id
        with suppress(NotFound):
            while (record := await self._look(task_id)).is_up and record.run_id == run_id:
                await asyncio.sleep(_LOOK_S)
            return record.exit or Exit(None)
        return Exit(None)

    async def stop(self, task_id: str, signal: str, grace_s: float) -> None:
        clock = asyncio.get_running_loop().time
        await self._turns.settled(task_id)
        deadline, press_at = clock() + (0 if signal.upper() in ("SIGKILL", "KILL", "9") else grace_s), 0.0
        while (await self._act(task_id, Guest.look)).is_up and clock() < deadline:
            if clock() >= press_at:  # One that is still booting does not hear the button.
                await self._act(task_id, Guest.ask_to_stop)
                press_at = clock() + _PRESS_AGAIN_S
            await asyncio.sleep(_CLOSE_LOOK_S)
        await self._act(task_id, Guest.force_off)

    async def pause(self, task_id: str) -> None:
        await self._act(task_id, Guest.pause)

    async def unpause(self, task_id: str) -> None:
        await self._act(task_id, Guest.unpause)

    async def suspend(self, task_id: str) -> str:
        return await self._act(task_id, self._suspend)

    async def remove(self, task_id: str) -> None:
        with suppress(NotFound):
            await self._act(task_id, self._remove)

    async def logs(
        self, task_id: str, *, follow: bool, tail: int | None, after_ns: int
    ) -> AsyncGenerator[Output, None]:
        guest = self._guest(task_id)
        run_id, reader = guest.record.run_id, LogReader(guest.folder)
        is_over = await self._collect(guest, run_id)
        if tail is not None:
            await asyncio.to_thread(reader.seek_tail, tail)
        while True:
            while (lines := await asyncio.to_thread(reader.read, after_ns)) is not None:
                for line in lines:
                    yield line
            if is_over or not follow:
                return
            await asyncio.sleep(_CLOSE_LOOK_S)
            is_over = await self._collect(guest, run_id)

    async def execute(self, task_id: str, command: Command) -> Session:
        self._guest(task_id)
        raise Conflict("Orlop runs no commands inside a guest", "Reach it over the network, as with SSH.")

    async def volumes(self) -> list[VolumeReport]:
        # The agent takes this for a sign of life, and guests must not be placed where libvirt has gone.
        await self._run(self._hypervisor.ping)
        return [VolumeReport(name) for name in await self._run(self._local.volumes.names)]

    async def export_volume(self, name: str) -> AsyncGenerator[bytes, None]:
        chunks = pack(self._local.volumes.existing(name))
        await self._refuse_if_attached(name, even_to_read=False)
        while chunk := await self._run(lambda: next(chunks, b"")):
            yield chunk

    async def import_volume(self, name: str, tar: AsyncIterator[bytes]) -> None:
        with _disk_errors():
            await self._local.volumes.create_from(name, tar)

    async def remove_volume(self, name: str) -> None:
        await self._refuse_if_attached(name, even_to_read=True)
        await self._run(lambda: self._local.volumes.remove(name))

    async def prune(self, images_in_use: Collection[str]) -> None:
        checksums = {each for guest in list(self._guests.values()) for each in guest.record.checksums}
        await self._run(lambda: self._cache.prune(checksums))

    @property
    def _store_id(self) -> str:
        """Memory that was saved under KVM cannot be resumed under emulation, nor the other way round."""
        return f"{self._shared.id}-{'qemu' if self._settings.emulate else 'kvm'}" if self._shared else ""

    def _check_machine(self) -> None:
        if platform.machine() != "x86_64" and not self._settings.emulate:
            raise Unavailable("guests are x86-64, and this machine is not", "--vm-emulate runs them, slowly.")
        if not (find_spec("libvirt") and find_spec("pycdlib")):
            raise Unavailable("the `vm` extra is not installed", "Install libvirt's headers, and then it.")
        images.check_tools()
        offered = self._hypervisor.domain_types()
        if "qemu" not in offered and "kvm" not in offered:
            raise Unavailable("libvirt finds no QEMU for x86-64", "Debian has it in qemu-system-x86.")
        if "kvm" not in offered and not self._settings.emulate:
            raise Unavailable(
                "libvirt cannot use KVM",
                "Turn on virtualisation, or give the agent --vm-emulate, which is slow.",
            )

    def _set_up(self) -> None:
        for folder in (self._directory, self._directory / "tasks"):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o711)  # QEMU may run as a user of its own, and libvirt hands over only the files.
        self._local.lay_out()
        self._local.volumes.open()
        self._cache.open()
        if self._shared:
            self._shared.open()
        for folder in (self._directory / "tasks").iterdir():
            try:
                record = msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)
            except FileNotFoundError:
                delete(folder)  # An agent died just as it began to start this one, or finished removing it.
            except msgspec.DecodeError as error:
                self._site.warn(f"the guest in {folder} is left alone, since its record is damaged: {error}")
            else:
                self._guests[record.task] = guest = Guest(folder, record, self._site.owner, self._hypervisor)
                guest.adopt()

    def _start(self, launch: Launch) -> Started:
        task_id = launch.task_id
        if task_id not in self._guests:
            folder = self._directory / "tasks" / task_id
            self._guests[task_id] = Guest(folder, new_record(launch), self._site.owner, self._hypervisor)
        guest = self._guests[task_id]
        if guest.look().is_up:
            guest.adopt()
        elif guest.record.saved_to:
            raise CouldNotStart("it is suspended, and only another task can resume it")
        else:
            try:
                self._starter.start(guest, launch)
            except (OrlopError, OSError):
                if not guest.record.run_id:
                    with suppress(OrlopError, OSError):
                        self._remove(guest)
                raise
        return guest.record.started()

    def _suspend(self, guest: Guest) -> str:
        # A guest with a disk on this node can only come back here, so its memory need not travel.
        is_tied = any(each.path.startswith(f"{self._directory}{os.sep}") for each in guest.record.attachments)
        if self._shared is None or is_tied:
            guest.suspend(self._local.saved(guest.record.task), "")
            return guest.record.saved_in
        if not guest.record.saved_to:
            try:
                self._shared.check()
            except Unavailable as error:
                raise Conflict(error.message, error.hint) from error
        guest.suspend(self._shared.saved(guest.record.task), self._store_id)
        return guest.record.saved_in

    def _remove(self, guest: Guest) -> None:
        guest.remove()
        del self._guests[guest.record.task]

    async def _refuse_if_attached(self, name: str, *, even_to_read: bool) -> None:
        await self.survey()
        for record in [guest.record for guest in list(self._guests.values())]:
            is_attached = any(
                a.name == name and (even_to_read or not a.read_only) for a in record.attachments
            )
            if is_attached and holds_its_disks(record):
                raise Conflict(f"the disk {name} is attached to task {record.task}", "Stop that guest first.")

    async def _collect(self, guest: Guest, run_id: str) -> bool:
        """Brings its log up to date, and says whether that run is over."""
        task_id = guest.record.task
        with suppress(OrlopError):
            if not self._turns.is_busy(task_id):
                await self._act(task_id, Guest.look)
        is_over = not (guest.record.is_up and guest.record.run_id == run_id and task_id in self._guests)
        await asyncio.to_thread(guest.console.collect)
        return is_over

    async def _look(self, task_id: str) -> Record:
        while True:
            with suppress(Unavailable, Refused):  # Guests outlive the daemon.
                return await self._act(task_id, Guest.look)
            await asyncio.sleep(_LOOK_S)

    def _guest(self, task_id: str) -> Guest:
        if not self._is_set_up:
            raise Unavailable("the vm driver is not connected to libvirt")
        if task_id not in self._guests:
            raise NotFound(f"there is no guest for the task {task_id}")
        return self._guests[task_id]

    async def _act(self, task_id: str, action: Callable[[Guest], T]) -> T:
        return await self._in_turn(task_id, lambda: action(self._guest(task_id)))

    async def _in_turn(self, task_id: str, work: Callable[[], T]) -> T:
        return await self._turns.run(task_id, lambda: self._run(work))

    async def _run(self, work: Callable[[], T]) -> T:
        with _disk_errors():
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"cannot use {error.filename or 'the files of guests'}: {error.strerror or error}",
            "Check the node's disk and its permissions.",
        ) from error
