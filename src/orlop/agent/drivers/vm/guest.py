"""One guest: its folder, its record and its domain. Every call blocks, and the driver makes one at a time.

An agent may die at any line here, while libvirt carries on with what it was asked. So a domain always comes
up paused, and is let run only once that is on record; and each intent is recorded before it is carried out.
From the record and the domain together, `look` then always knows what to make of it.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from orlop.agent.archive import delete
from orlop.agent.drivers.base import Exit
from orlop.agent.drivers.vm.console import Console
from orlop.agent.drivers.vm.definition import Hardware, Mark, describe, relocate
from orlop.agent.drivers.vm.hypervisor import Domain, Hypervisor, Phase, Refused
from orlop.agent.drivers.vm.record import Record
from orlop.agent.drivers.vm.stores import SavedGuest
from orlop.model.errors import Conflict, CouldNotStart, OrlopError, Unavailable
from orlop.model.files import write_private

RECORD = "record"
SEED = "seed.iso"

# A guest has no exit code, so these stand for the ways in which it can end.
_EXITS = {Phase.POWERED_OFF: Exit(0), Phase.CRASHED: Exit(1), Phase.FORCED_OFF: Exit(128 + 9)}
_LOOK_AGAIN_S = 0.1


class Guest:
    def __init__(self, folder: Path, record: Record, owner: str, hypervisor: Hypervisor) -> None:
        self.folder = folder
        self.record = record
        self.mark = Mark(owner, record.task)
        self.console = Console(folder)
        self._hypervisor = hypervisor

    def look(self) -> Record:
        """Notes the end of its run, if that has come."""
        if not self.record.is_up:
            return self.record
        domain = self._domain()
        phase = domain.phase() if domain else Phase.OFF
        if phase.is_alive:
            self.console.collect()
        elif self.record.saved_to and self._saved.is_complete():
            self._finish_saving(domain)
        else:
            self._note_end(_EXITS.get(phase, Exit(None)))
        return self.record

    def adopt(self) -> None:
        """Lets it run, if an agent that died had paused it only in passing."""
        if (
            self.look().is_up
            and not (self.record.paused or self.record.saved_to)
            and (domain := self._domain())
        ):
            domain.unpause()

    def boot(self, hardware: Hardware) -> None:
        self._define(describe(hardware)).start_paused()

    def restore(self, hardware: Hardware, saved: SavedGuest) -> None:
        xml = relocate(self._hypervisor.saved_xml(str(saved.memory)), hardware)
        self._define(xml)
        self._hypervisor.restore_paused(str(saved.memory), xml)

    def is_waiting_to_run(self) -> bool:
        domain = self._domain()
        return bool(domain and _at_rest(domain).is_alive)

    def let_run(self, *, paused: bool) -> None:
        self.note(run_id=os.urandom(8).hex(), exit=None, starting=False, paused=paused)
        if not paused and (domain := self._domain()):
            domain.unpause()

    def pause(self) -> None:
        domain = self._running()
        was_paused = self.record.paused
        self.note(paused=True)
        try:
            domain.pause()
        except Refused:
            self.note(paused=was_paused)
            raise

    def unpause(self) -> None:
        domain = self._running()
        self._note_regardless(paused=False)
        domain.unpause()

    def ask_to_stop(self) -> None:
        if self.look().is_up and (domain := self._domain()):
            if self.record.paused or self.record.saved_to:
                domain.unpause()
            domain.press_power_button()

    def force_off(self) -> None:
        if domain := self._domain():
            domain.force_off()
        if self.record.starting:
            self._note_regardless(starting=False)
        self.look()

    def suspend(self, saved: SavedGuest, store_id: str) -> None:
        """If this raises anything but `Unavailable`, the guest is as it was before."""
        if self.record.saved_to and (domain := self._domain()):
            _at_rest(domain)  # An earlier attempt may still be under way.
        if self.look().saved_to and self.record.exit:
            return
        domain = self._running()
        try:
            self.note(saved_to=str(saved.folder), saved_in=store_id)
            # Its disks are copied first, since it could not be left running once its memory is saved.
            domain.pause()
            self.console.collect(to_the_end=True)
            saved.begin(self.record.identity, self._own_files())
            domain.save(str(saved.memory))
        except (OrlopError, OSError) as error:
            self._give_up_saving(error)
        self.look()

    def remove(self) -> None:
        if domain := self._domain():
            domain.delete()
        if self.record.saved_to:
            self._saved.discard()
        (self.folder / RECORD).unlink(missing_ok=True)
        delete(self.folder)

    def note(self, **changes: Any) -> None:
        record = replace(self.record, **changes)
        write_private(self.folder / RECORD, msgspec.json.encode(record))
        self.record = record

    def _note_regardless(self, **changes: Any) -> None:
        """A full disk must not keep a guest from being stopped, or from being let run again."""
        self.record = replace(self.record, **changes)
        with suppress(Unavailable):
            self.note()

    def _note_end(self, exit: Exit) -> None:
        self.console.collect(to_the_end=True)
        if self.record.saved_to:
            self._saved.discard()
        self._note_regardless(exit=exit, paused=False, saved_to="", saved_in="")

    def _finish_saving(self, domain: Domain | None) -> None:
        self._saved.sync()
        if domain:
            domain.delete()  # Its name and UUID are needed for the task that resumes it.
        self._note_regardless(exit=Exit(None), paused=False)
        for path in self._disk_files():
            path.unlink()

    def _give_up_saving(self, error: OrlopError | OSError) -> None:
        domain = self._domain()
        if domain and _at_rest(domain).is_alive:
            if not self.record.paused:
                domain.unpause()
            if self.record.saved_to:
                with suppress(OSError):
                    self._saved.discard()
            self._note_regardless(saved_to="", saved_in="")
        elif self.look().saved_to:
            return  # It was saved after all, and only the answer was lost.
        cause = error.message if isinstance(error, OrlopError) else f"{error.filename}: {error.strerror}"
        raise Conflict(cause) from error

    def _own_files(self) -> list[Path]:
        return [*self._disk_files(), *self.folder.glob("log.*")]

    def _disk_files(self) -> list[Path]:
        return [*self.folder.glob("[!.]*.qcow2"), *self.folder.glob(SEED)]

    @property
    def _saved(self) -> SavedGuest:
        return SavedGuest(Path(self.record.saved_to))

    def _define(self, xml: str) -> Domain:
        identity = self.record.identity
        if domain := self._domain():
            domain.delete()
        elif self._hypervisor.has(identity.uuid):
            raise CouldNotStart(
                f"libvirt has a domain with the UUID of {identity.name} that is not this task's"
            )
        return self._hypervisor.define(xml)

    def _running(self) -> Domain:
        domain = self._domain() if self.look().is_up else None
        if domain is None:
            raise Conflict(f"the task {self.record.task} is not running")
        return domain

    def _domain(self) -> Domain | None:
        return self._hypervisor.find(self.record.identity.uuid, self.mark)


def _at_rest(domain: Domain) -> Phase:
    while (phase := domain.phase()) is Phase.BUSY:
        time.sleep(_LOOK_AGAIN_S)
    return phase
