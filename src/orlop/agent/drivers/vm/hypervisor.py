"""All that is asked of libvirt. Every call blocks.

A domain is found by its UUID, and is handed out only if it carries the mark that the caller names. The UUID
alone would not do: a guest keeps it when it is resumed, perhaps by another agent on the same daemon.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar
from xml.etree import ElementTree

from orlop.agent.drivers.vm.definition import NAMESPACE, Mark, read_mark
from orlop.model.errors import OrlopError, Unavailable

try:
    import libvirt
except ImportError:
    libvirt = None

T = TypeVar("T")


class Refused(OrlopError):
    """The daemon answered, and said no."""


class Phase(Enum):
    RUNNING = auto()
    PAUSED = auto()
    BUSY = auto()  # Being started, saved or restored, perhaps for an agent that has since died.
    POWERED_OFF = auto()
    FORCED_OFF = auto()
    CRASHED = auto()
    OFF = auto()  # It has not run, is saved or gone, or the daemon has forgotten how it ended.

    @property
    def is_alive(self) -> bool:
        return self in (Phase.RUNNING, Phase.PAUSED, Phase.BUSY)


class Hypervisor:
    def __init__(self, uri: str) -> None:
        self._uri = uri or ("qemu:///session" if os.geteuid() else "qemu:///system")
        self._connection: Any = None
        self._connecting = threading.Lock()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(libvirt.libvirtError):
                connection.close()

    def ping(self) -> None:
        self._ask(lambda connection: connection.numOfDomains())

    def domain_types(self) -> list[str]:
        """Those offered for x86-64 guests: `qemu`, and perhaps `kvm`."""
        capabilities = ElementTree.fromstring(self._ask(lambda connection: connection.getCapabilities()))
        return [found.attrib["type"] for found in capabilities.iterfind("guest/arch[@name='x86_64']/domain")]

    def define(self, xml: str) -> "Domain":
        return Domain(self, self._ask(lambda connection: connection.defineXML(xml)))

    def find(self, uuid: str, mark: Mark) -> "Domain | None":
        def look_up(connection: Any) -> Any:
            try:
                found = connection.lookupByUUIDString(uuid)
                text = found.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, NAMESPACE)
            except libvirt.libvirtError as error:
                if error.get_error_code() in (libvirt.VIR_ERR_NO_DOMAIN, libvirt.VIR_ERR_NO_DOMAIN_METADATA):
                    return None
                raise
            return found if read_mark(text) == mark else None

        found = self._ask(look_up)
        return Domain(self, found) if found else None

    def has(self, uuid: str) -> bool:
        """Whether any domain has this UUID, whoever's it is."""
        return uuid in self._ask(
            lambda connection: [each.UUIDString() for each in connection.listAllDomains()]
        )

    def saved_xml(self, path: str) -> str:
        xml: str = self._ask(lambda connection: connection.saveImageGetXMLDesc(path))
        return xml

    def restore_paused(self, path: str, xml: str) -> None:
        self.attempt(lambda: self._connect().restoreFlags(path, xml, libvirt.VIR_DOMAIN_SAVE_PAUSED))

    def attempt(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except libvirt.libvirtError as error:
            cause = " ".join(str(error).split()).rstrip(".")
            if self._connection is not None and self._connection.isAlive() == 1:
                raise Refused(f"libvirt says: {cause}") from error
            self._connection = None
            raise Unavailable(
                f"libvirt does not answer at {self._uri}: {cause}",
                "Start its daemon, or name it with the agent's --libvirt.",
            ) from error

    def _ask(self, call: Callable[[Any], T]) -> T:
        """For what may be repeated. That the daemon was restarted shows only when a call fails."""
        if self._connection is not None:
            with suppress(Unavailable):
                return self.attempt(lambda: call(self._connect()))
        return self.attempt(lambda: call(self._connect()))

    def _connect(self) -> Any:
        with self._connecting:
            if self._connection is None:
                libvirt.registerErrorHandler(lambda *_: None, None)  # Or it prints what it raises.
                self._connection = libvirt.open(self._uri)
            return self._connection


class Domain:
    def __init__(self, hypervisor: Hypervisor, handle: Any) -> None:
        self._attempt = hypervisor.attempt
        self._handle = handle

    def phase(self) -> Phase:
        state, reason = self._attempt(self._handle.state)
        if state == libvirt.VIR_DOMAIN_SHUTOFF:
            return {
                libvirt.VIR_DOMAIN_SHUTOFF_SHUTDOWN: Phase.POWERED_OFF,
                libvirt.VIR_DOMAIN_SHUTOFF_DESTROYED: Phase.FORCED_OFF,
                libvirt.VIR_DOMAIN_SHUTOFF_CRASHED: Phase.CRASHED,
            }.get(reason, Phase.OFF)
        if state != libvirt.VIR_DOMAIN_PAUSED:
            return Phase.RUNNING
        is_starting = reason == libvirt.VIR_DOMAIN_PAUSED_STARTING_UP
        return Phase.BUSY if is_starting or self._has_job() else Phase.PAUSED

    def start_paused(self) -> None:
        self._attempt(lambda: self._handle.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED))

    def pause(self) -> None:
        self._attempt(self._handle.suspend)

    def unpause(self) -> None:
        if self.phase() is Phase.PAUSED:
            self._attempt(self._handle.resume)

    def press_power_button(self) -> None:
        with suppress(Refused):  # It has just ended, or is about to.
            self._attempt(lambda: self._handle.shutdownFlags(libvirt.VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN))

    def force_off(self) -> None:
        try:
            self._attempt(self._handle.destroy)
        except Refused:
            if self.phase().is_alive:
                raise

    def save(self, path: str) -> None:
        self._attempt(lambda: self._handle.save(path))

    def delete(self) -> None:
        self.force_off()
        self._attempt(lambda: self._handle.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE))

    def _has_job(self) -> bool:
        try:
            return bool(self._attempt(self._handle.jobInfo)[0] != libvirt.VIR_DOMAIN_JOB_NONE)
        except Refused:
            return True  # It has just ended, or is in a job that cannot be asked about. The next look tells.
