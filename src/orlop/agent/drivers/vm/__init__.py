"""Tasks as virtual machines, on libvirt and QEMU. docs/vms.md describes what they can rely on."""

from orlop.agent.drivers.vm.driver import VmDriver

__all__ = ["VmDriver"]
