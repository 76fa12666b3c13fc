"""A guest as libvirt's domain XML. It is built as a tree, so that users' text stays text."""

from hashlib import sha256
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from orlop.agent.drivers.base import GuestLink

NAMESPACE = "urn:orlop:guest"

ElementTree.register_namespace("orlop", NAMESPACE)


class Mark(NamedTuple):
    owner: str
    task: str


class Disk(NamedTuple):
    path: Path
    format: str
    serial: str
    read_only: bool = False
    backing: "Disk | None" = None


class Hardware(NamedTuple):
    name: str
    uuid: str
    mark: Mark
    emulate: bool
    cores: int
    memory_bytes: int
    disks: list[Disk]  # It boots from the first, unless it has a kernel.
    kernel: Path | None
    initrd: Path | None
    cmdline: str
    console: Path
    link: GuestLink | None
    has_nat: bool  # Off the cluster's network, QEMU's own address translation gives it a way out.


def serial_of(target: str) -> str:
    """By this the guest finds the disk for a mount. It may have 20 characters."""
    return f"orlop-{sha256(target.encode()).hexdigest()[:12]}"


def read_mark(xml: str) -> Mark:
    attributes = ElementTree.fromstring(xml).attrib
    return Mark(attributes.get("owner", ""), attributes.get("task", ""))


def describe(hardware: Hardware) -> str:
    return ElementTree.tostring(_domain(hardware), encoding="unicode")


def relocate(saved_xml: str, hardware: Hardware) -> str:
    """The machine exactly as it was saved, but with this node's paths and this task's mark."""
    saved, here = ElementTree.fromstring(saved_xml), _domain(hardware)
    _copy(here, saved, ".", "metadata")
    _copy(here, saved, "os", "kernel", "initrd")
    _copy(here, saved, "devices/serial", "source")
    for console in saved.findall("devices/console"):  # It only mirrors the serial port.
        saved.findall("devices")[0].remove(console)
    for disk in hardware.disks:
        _copy(here, saved, f"devices/disk[serial='{disk.serial}']", "source", "backingStore")
    return ElementTree.tostring(saved, encoding="unicode")


def _copy(source: Element, destination: Element, parent_path: str, *tags: str) -> None:
    for parent in destination.iterfind(parent_path):
        for tag in tags:
            for old in parent.findall(tag):
                parent.remove(old)
            parent.extend(source.findall(f"{parent_path}/{tag}"))


def _domain(hardware: Hardware) -> Element:
    domain = Element("domain", type="qemu" if hardware.emulate else "kvm")
    _add(domain, "name", hardware.name)
    _add(domain, "uuid", hardware.uuid)
    SubElement(_add(domain, "metadata"), f"{{{NAMESPACE}}}guest", hardware.mark._asdict())
    _add(domain, "memory", str(hardware.memory_bytes // 2**20), unit="MiB")
    _add(domain, "vcpu", str(hardware.cores))
    _add_boot(_add(domain, "os"), hardware)
    features = _add(domain, "features")
    _add(features, "acpi")
    _add(features, "apic")
    if hardware.emulate:
        # The oldest that current distributions boot on, and the same under every version of QEMU.
        _add(_add(domain, "cpu", mode="custom", check="none"), "model", "Nehalem")
    else:
        _add(domain, "cpu", mode="host-model")
    _add(domain, "on_crash", "destroy")
    _add_devices(_add(domain, "devices"), hardware)
    return domain


def _add_boot(system: Element, hardware: Hardware) -> None:
    _add(system, "type", "hvm", arch="x86_64", machine="q35")
    if hardware.kernel:
        _add(system, "kernel", str(hardware.kernel))
        _add(system, "cmdline", hardware.cmdline)
    if hardware.initrd:
        _add(system, "initrd", str(hardware.initrd))


def _add_devices(devices: Element, hardware: Hardware) -> None:
    for letter, disk in zip(ascii_lowercase, hardware.disks, strict=False):
        _add_disk(devices, disk, f"vd{letter}")
    if hardware.link or hardware.has_nat:
        _add_interface(devices, hardware.link)
    _add(_add(devices, "serial", type="file"), "source", path=str(hardware.console), append="on")
    _add(_add(devices, "rng", model="virtio"), "backend", "/dev/urandom", model="random")
    _add(devices, "panic", model="isa")
    _add(devices, "controller", type="usb", model="none")
    _add(devices, "memballoon", model="none")
    if not hardware.kernel:  # Nobody sees this screen, but some images' boot loaders fail without one.
        _add(_add(devices, "video"), "model", type="vga", vram="1024")


def _add_disk(devices: Element, disk: Disk, name: str) -> None:
    element = _add(devices, "disk", type="file", device="disk")
    # By default a full disk on the node pauses the guest, and nobody would be told.
    _add(element, "driver", name="qemu", type=disk.format, error_policy="report", discard="unmap")
    _add(element, "source", file=str(disk.path))
    # The chain is spelt out and ends with an empty link, so that no file can name another to be read.
    chain = element
    if disk.backing:
        chain = _add(element, "backingStore", type="file")
        _add(chain, "format", type=disk.backing.format)
        _add(chain, "source", file=str(disk.backing.path))
    _add(chain, "backingStore")
    _add(element, "target", dev=name, bus="virtio")
    _add(element, "serial", disk.serial)
    if disk.read_only:
        _add(element, "readonly")


def _add_interface(devices: Element, link: GuestLink | None) -> None:
    interface = _add(devices, "interface", type="ethernet" if link else "user")
    if link:
        _add(interface, "mac", address=link.mac)
        _add(interface, "target", dev=link.tap, managed="no")
    _add(interface, "model", type="virtio")
    _add(interface, "rom", enabled="no")


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: str) -> Element:
    element = SubElement(parent, tag, attributes)
    element.text = text
    return element
