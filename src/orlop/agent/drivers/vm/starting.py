"""From a Launch to a running guest, booted afresh or resumed. Every call blocks."""

import re
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.vm import images, seed
from orlop.agent.drivers.vm.cache import Cache
from orlop.agent.drivers.vm.console import Console
from orlop.agent.drivers.vm.definition import Disk, Hardware
from orlop.agent.drivers.vm.disks import Disks, check_free
from orlop.agent.drivers.vm.guest import SEED, Guest
from orlop.agent.drivers.vm.record import Identity, Record
from orlop.agent.drivers.vm.stores import SavedGuest, SharedStore, Store
from orlop.model.errors import CouldNotStart, OrlopError
from orlop.model.files import write_private
from orlop.model.network import cluster_networks
from orlop.model.units import format_size

_OFF_NETWORK = "its node is not on the cluster's network, so it can call out, but nothing can reach it"


def new_record(launch: Launch) -> Record:
    name = re.sub(r"[^\w.-]", "-", f"{launch.app}-{launch.service}", flags=re.ASCII)[:60]
    identity = Identity(f"orlop-{name}-{launch.task_id[:40]}", str(uuid.uuid4()))
    return Record(launch.task_id, launch.cluster_id, launch.incarnation, launch.app, launch.service, identity)


class Starter:
    def __init__(
        self,
        cache: Cache,
        local: Store,
        shared: SharedStore | None,
        guests: Mapping[str, Guest],
        emulate: bool,
    ) -> None:
        self._cache = cache
        self._local = local
        self._shared = shared
        self._disks = Disks(local, shared)
        self._guests = guests
        self._emulate = emulate
        self._attaching = threading.Lock()

    def check(self, launch: Launch) -> None:
        """Given that what it boots is in the cache."""
        self._base(launch)
        for mount in launch.spec.mounts:
            self._disks.check(mount)

    def start(self, guest: Guest, launch: Launch) -> None:
        is_resuming = bool(launch.resumes) and not guest.record.run_id
        saved = self._find_saved(launch) if is_resuming else None
        guest.folder.mkdir(0o711, exist_ok=True)
        try:
            if not (guest.record.starting and guest.is_waiting_to_run()):
                self._bring_up(guest, launch, saved)
            if saved:
                saved.claim(launch.task_id)
            guest.let_run(paused=launch.paused)
        except (OrlopError, OSError):
            with suppress(OrlopError, OSError):
                if saved and not guest.record.run_id:
                    saved.give_back(launch.task_id)
                guest.force_off()
            raise
        if saved:
            saved.claimed_by(launch.task_id).discard()

    def _bring_up(self, guest: Guest, launch: Launch, saved: SavedGuest | None) -> None:
        assert launch.spec.guest
        if saved:
            saved.give_back(launch.task_id)  # In case the node went down between claiming it and running it.
        with self._attaching:
            attachments = self._disks.attachments(launch)
            own = (launch.task_id, launch.resumes)
            check_free(
                attachments, [other.record for key, other in list(self._guests.items()) if key not in own]
            )
            guest.note(
                starting=True,
                identity=saved.identity() if saved else guest.record.identity,
                checksums=tuple(asset.checksum for asset in launch.spec.guest.assets.values()),
                attachments=attachments,
                ip=launch.guest.address if launch.guest else "",
                warning=_OFF_NETWORK if _has_nat(launch) else "",
            )
        if saved:
            saved.bring_to(guest.folder)
            guest.console = Console(guest.folder)  # Its log goes on from where it was.
        else:
            for path in guest.folder.glob("*.qcow2") if launch.fresh else ():
                path.unlink()
            write_private(guest.folder / SEED, seed.build(launch, guest.record.identity.uuid))
        guest.console.path.touch(0o600)
        hardware = self._hardware(guest, launch, is_resuming=saved is not None)
        if saved:
            guest.restore(hardware, saved)
        else:
            guest.boot(hardware)

    def _find_saved(self, launch: Launch) -> SavedGuest:
        for store in filter(None, (self._local, self._shared)):
            saved = store.saved(launch.resumes)
            if saved.is_complete() or saved.claimed_by(launch.task_id).is_complete():
                return saved
        if self._shared:
            self._shared.check()
        raise CouldNotStart("its saved memory is gone or damaged", "`orlop restart` boots it afresh.")

    def _hardware(self, guest: Guest, launch: Launch, *, is_resuming: bool) -> Hardware:
        spec = launch.spec
        assert spec.guest
        disks = []
        if base := self._base(launch):
            path = guest.folder / "root.qcow2"
            if not path.exists():
                if is_resuming:
                    raise CouldNotStart("its saved disk is gone", "`orlop restart` boots it afresh.")
                images.create(path, base[1], base[0].format)
            disks.append(Disk(path, "qcow2", "orlop-root", backing=base[0]))
        disks += [self._disks.provide(mount, guest.folder, must_exist=is_resuming) for mount in spec.mounts]
        disks.append(Disk(guest.folder / SEED, "raw", "orlop-seed", read_only=True))
        paths = {role: self._cache.path(asset.checksum) for role, asset in spec.guest.assets.items()}
        return Hardware(
            name=guest.record.identity.name,
            uuid=guest.record.identity.uuid,
            mark=guest.mark,
            emulate=self._emulate,
            cores=int(spec.limits.cpu),
            memory_bytes=spec.limits.memory_bytes,
            disks=disks,
            kernel=paths.get("kernel"),
            initrd=paths.get("initrd"),
            cmdline=seed.cmdline_of(launch),
            console=guest.console.path,
            link=launch.guest,
            has_nat=_has_nat(launch),
        )

    def _base(self, launch: Launch) -> tuple[Disk, int] | None:
        """The image, and the size of the disk that is laid over it."""
        wanted = launch.spec.guest
        if not (wanted and wanted.image):
            return None
        path = self._cache.path(wanted.image.checksum)
        image = images.inspect(path, wanted.image.shown)
        if 0 < wanted.disk_bytes < image.size_bytes:
            raise CouldNotStart(
                f"its disk of {format_size(wanted.disk_bytes)} is smaller than {wanted.image.shown}, "
                f"which has {format_size(image.size_bytes)}"
            )
        return Disk(path, image.format, ""), wanted.disk_bytes or image.size_bytes


def _has_nat(launch: Launch) -> bool:
    return launch.guest is None and not all(network.internal for network in cluster_networks(launch.spec))
