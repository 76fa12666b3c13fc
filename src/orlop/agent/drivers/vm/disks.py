"""A guest's persistent disks. Each is a volume: a folder that holds one qcow2 file."""

from collections.abc import Iterable
from pathlib import Path

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.vm import images
from orlop.agent.drivers.vm.definition import Disk, serial_of
from orlop.agent.drivers.vm.record import Attachment, Record
from orlop.agent.drivers.vm.stores import SavedGuest, SharedStore, Store
from orlop.model.errors import CouldNotStart
from orlop.model.spec import Mount

_FILE = "disk.qcow2"
_USUAL_BYTES = 10 * 2**30


class Disks:
    def __init__(self, local: Store, shared: SharedStore | None) -> None:
        self._local = local
        self._shared = shared

    def check(self, mount: Mount) -> None:
        if mount.kind != "volume":
            raise CouldNotStart(f"what is mounted at {mount.target} is not a volume, and so cannot be a disk")
        if not mount.source:
            return
        self._store(mount).volumes.check(mount)
        path = self._path(mount)
        if not (path.parent.exists() and any(path.parent.glob("[!.]*"))):
            return
        what = f"{_FILE} in the volume {mount.source}"
        if path.is_symlink() or not path.is_file() or images.inspect(path, what).format != "qcow2":
            raise CouldNotStart(
                f"the volume {mount.source} holds no qcow2 file named {_FILE}, and so is not a disk",
                "Import a tar that holds just that file.",
            )

    def attachments(self, launch: Launch) -> tuple[Attachment, ...]:
        mounts = (mount for mount in launch.spec.mounts if mount.source)
        return tuple(Attachment(mount.source, str(self._path(mount)), mount.read_only) for mount in mounts)

    def provide(self, mount: Mount, scratch: Path, *, must_exist: bool) -> Disk:
        """A volume with no name goes with its task, and is kept in `scratch`."""
        self.check(mount)
        serial = serial_of(mount.target)
        path = self._path(mount) if mount.source else scratch / f"{serial}.qcow2"
        if not path.exists():
            if must_exist:
                raise CouldNotStart(f"its disk {mount.source} is gone")
            path.parent.mkdir(exist_ok=True)
            images.create(path, mount.disk_bytes or _USUAL_BYTES)
        path.parent.chmod(0o711)
        return Disk(path, "qcow2", serial, mount.read_only)

    def _path(self, mount: Mount) -> Path:
        return self._store(mount).directory / "volumes" / mount.source / _FILE

    def _store(self, mount: Mount) -> Store:
        if not mount.shared:
            return self._local
        if self._shared is None:
            raise CouldNotStart(
                f"the volume {mount.source} is shared, and this node has no shared folder",
                "Give its agent --vm-shared-dir.",
            )
        self._shared.check()
        return self._shared


def holds_its_disks(record: Record) -> bool:
    """So does a suspended guest: its memory has a picture of each, which must still be true when it wakes."""
    is_saved = bool(record.saved_to) and SavedGuest(Path(record.saved_to)).folder.exists()
    return record.starting or record.is_up or is_saved


def check_free(wanted: Iterable[Attachment], others: Iterable[Record]) -> None:
    """Only readers may have a disk together."""
    by_path = {attachment.path: attachment for attachment in wanted}
    for other in others if by_path else ():
        for theirs in other.attachments:
            ours = by_path.get(theirs.path)
            if ours and not (ours.read_only and theirs.read_only) and holds_its_disks(other):
                raise CouldNotStart(
                    f"the disk {ours.name} is attached to {other.app}/{other.service} (task {other.task})",
                    "A disk is never attached twice. Stop that guest, or give this one a volume of its own.",
                )
