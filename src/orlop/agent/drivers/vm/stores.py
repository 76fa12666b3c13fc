"""Where suspended guests and persistent disks are kept: on the node, or in a folder that nodes share."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from orlop.agent.archive import delete
from orlop.agent.drivers.process.volumes import Volumes
from orlop.agent.drivers.vm.record import Identity
from orlop.model.errors import CouldNotStart, Unavailable
from orlop.model.files import sync_folder, write_private

_MARKER = "orlop-store"
_COMPLETE = b"LibvirtQemudSave"  # libvirt begins the file with another word, and changes it last of all.


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.volumes = Volumes(directory / "volumes")

    def lay_out(self) -> None:
        # QEMU may run as a user of its own, and libvirt hands over only the files.
        for name in ("volumes", "suspended"):
            (self.directory / name).mkdir(0o711, exist_ok=True)

    def saved(self, task_id: str) -> "SavedGuest":
        return SavedGuest(self.directory / "suspended" / task_id)


class SharedStore(Store):
    """A file in it holds an id, so nodes can tell that they see the same folder, wherever it is mounted."""

    id = ""

    def open(self) -> None:
        marker = self.directory / _MARKER
        if not self.directory.is_dir():
            raise Unavailable(f"the shared folder {self.directory} does not exist", "Mount it, or make it.")
        if not marker.exists():
            draft = marker.with_name(f".{_MARKER}-{os.urandom(8).hex()}")
            write_private(draft, os.urandom(8).hex().encode())
            with suppress(FileExistsError):  # Another node was first.
                os.link(draft, marker)
            draft.unlink()
        self.id = self._read_id()
        self.lay_out()

    def check(self) -> None:
        """What is written where a mount has come off would be seen by no other node, and later be hidden."""
        with suppress(OSError):
            if self._read_id() == self.id:
                return
        raise Unavailable(f"the shared folder {self.directory} is no longer there", "Mount it again.")

    def _read_id(self) -> str:
        return re.sub(r"\W", "", (self.directory / _MARKER).read_text(errors="replace"))[:32]


class SavedGuest:
    """A folder with a guest's memory, and the files of its own that belong to the same moment."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.memory = folder / "memory"

    def is_complete(self) -> bool:
        with suppress(FileNotFoundError), self.memory.open("rb") as file:
            return file.read(len(_COMPLETE)) == _COMPLETE
        return False

    def begin(self, identity: Identity, files: list[Path]) -> None:
        self.discard()
        self.folder.mkdir(0o711)
        for path in files:
            _duplicate(path, self.folder / path.name)
        write_private(self.folder / "identity", msgspec.json.encode(identity))

    def sync(self) -> None:
        with self.memory.open("rb") as file:
            os.fsync(file.fileno())
        sync_folder(self.folder)
        sync_folder(self.folder.parent)

    def identity(self) -> Identity:
        try:
            return msgspec.json.decode((self.folder / "identity").read_bytes(), type=Identity)
        except (FileNotFoundError, msgspec.DecodeError) as error:
            raise CouldNotStart(f"what was saved in {self.folder} is damaged") from error

    def bring_to(self, folder: Path) -> None:
        for path in self.folder.iterdir():
            if path.name not in ("memory", "identity"):
                (folder / path.name).unlink(missing_ok=True)
                _duplicate(path, folder / path.name)
        sync_folder(folder)

    def claim(self, task_id: str) -> None:
        """Memory is good for one resume, since the disks move on from there. A rename can have one winner."""
        if not self.claimed_by(task_id).folder.exists():
            try:
                self.folder.rename(self.claimed_by(task_id).folder)
            except FileNotFoundError:
                raise CouldNotStart("its saved memory was taken or deleted meanwhile") from None
            sync_folder(self.folder.parent)

    def give_back(self, task_id: str) -> None:
        with suppress(FileNotFoundError):
            self.claimed_by(task_id).folder.rename(self.folder)

    def claimed_by(self, task_id: str) -> "SavedGuest":
        return SavedGuest(self.folder.with_name(f"{self.folder.name}.{task_id}"))

    def discard(self) -> None:
        delete(self.folder)


def _duplicate(source: Path, destination: Path) -> None:
    """A link will do, since the guest does not run for as long as both names matter."""
    try:
        os.link(source, destination)
    except OSError:
        destination.touch(0o600)
        shutil.copyfile(source, destination)
    with destination.open("rb") as file:
        os.fsync(file.fileno())
