"""libvirt daemons on a lab's machines, and two guests for them to run. Both are emulated.

`boot_disk` is a disk that boots at once and acts out a few steps. `Linux` is Debian's kernel with BusyBox.
Tests that use them carry `@pytest.mark.libvirt`.
"""

import functools
import importlib.util
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support import missing, until

IDLE, TICK, AWAIT_BUTTON, POWER_OFF, PANIC, MARK = (bytes([step]) for step in range(6))

_KERNEL_PACKAGE = Path(__file__).parents[2] / ".tools" / "kernel"
_MODULES = """
    virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci failover net_failover virtio_net
    virtio_blk cdrom isofs button evdev
"""
_QEMU_ID = 64055

# As distributions set it up: QEMU runs as a user of its own, and the log daemon writes its consoles.
_QEMU_CONF = """
security_driver = "none"
cgroup_controllers = []
namespaces = []
"""
_START = """
    for place in etc var/lib var/log var/cache; do
        mkdir -p "/$place/libvirt" "$1/$place"
        mount --bind "$1/$place" "/$place/libvirt"
    done
    for file in passwd group; do mount --bind "$1/$file" "/etc/$file"; done
    mkdir -p /run/libvirt
    mount --bind "$1/run" /run/libvirt
    # With a KVM that only root may open, libvirt finds its picture of QEMU outdated at every call.
    if [ -e /dev/kvm ]; then install -m 600 /dev/null "$1/no-kvm"; mount --bind "$1/no-kvm" /dev/kvm; fi
"""

# It stands in for cloud-init, of which it does just what the driver relies on.
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /seed /etc/acpi/PWRF /var/log /var/run
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
printf '#!/bin/sh\\necho goodbye; umount -a 2>/dev/null; poweroff -f\\n' > /etc/acpi/PWRF/00000080
chmod +x /etc/acpi/PWRF/00000080
acpid
echo "$ip" | (IFS=: read address _ gateway mask name _ _ dns
    test -n "$address" || exit
    hostname $name; ifconfig lo up; ifconfig eth0 $address netmask $mask up; route add default gw $gateway
    echo "nameserver $dns" > /etc/resolv.conf)
mount -t iso9660 -o ro "$(findfs LABEL=cidata)" /seed
sh /seed/vendor-data
sh /seed/user-data
exec sleep 1000000
"""


class Libvirt:
    """A daemon on one machine. Tests reach it at `uri`, and what runs there finds it in the usual place."""

    def __init__(self, machine):
        if os.geteuid() != 0:
            missing("root, to make network namespaces")
        if not (importlib.util.find_spec("libvirt") and Path("/usr/sbin/libvirtd").exists()):
            missing("libvirt and the vm extra")
        self.machine = machine
        self._directory = machine.directory / "libvirt"
        self._socket = self._directory / "run" / "libvirt-sock"
        self.uri = f"qemu+unix:///system?socket={self._socket}"
        for folder in ("etc", "run"):
            (self._directory / folder).mkdir(parents=True)
        (self._directory / "etc/qemu.conf").write_text(_QEMU_CONF)
        (self._directory / "etc/libvirtd.conf").write_text('auth_unix_rw = "none"\n')
        accounts = {"passwd": f"{_QEMU_ID}:{_QEMU_ID}::/:/bin/false", "group": f"{_QEMU_ID}:"}
        for name, account in accounts.items():
            (self._directory / name).write_text(f"{Path('/etc', name).read_text()}libvirt-qemu:x:{account}\n")
        machine.shell(_START, self._directory)
        self._spawn("virtlogd")
        # libvirt waits for a QEMU that it has killed to be reaped, and not every machine's init is prompt.
        script = "while read _; do libvirtd -p /run/libvirt/pid </dev/null; done"
        self._starter = self._spawn("catatonit", "--", "sh", "-c", script)
        self.start()

    def start(self):
        self._socket.unlink(missing_ok=True)
        os.write(self._starter.stdin.fileno(), b"\n")
        until(self._socket.exists, f"libvirtd, whose log is {self._directory / 'log'}")

    def stop(self):
        """Its guests run on."""
        daemon = psutil.Process(int((self._directory / "run/pid").read_text()))
        daemon.terminate()
        daemon.wait(60)

    def connect(self):
        import libvirt

        return libvirt.open(self.uri)

    def domains(self):
        """Each domain's name, and whether it is active."""
        with self.connect() as connection:
            return {domain.name(): bool(domain.isActive()) for domain in connection.listAllDomains()}

    def _spawn(self, *argv):
        with (self._directory / "log").open("ab") as log:
            return self.machine.popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log)


def boot_disk(program):
    """A raw image. `program` has text to say, and the steps above."""
    sector = _boot_code() + program + IDLE
    assert len(sector) <= 510
    return (sector.ljust(510, b"\0") + b"\x55\xaa").ljust(2**20, b"\0")


@functools.cache
def _boot_code():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["as", "--32", "-o", "guest.o", Path(__file__).with_name("guest.s")], cwd=folder, check=True
        )
        link = ["ld", "-m", "elf_i386", "-Ttext=0x7c00", "-e", "0x7c00", "--oformat=binary", "guest.o"]
        subprocess.run(link, cwd=folder, check=True)
        return Path(folder, "a.out").read_bytes()


class Linux:
    """Its user data is a shell script. It takes its address from the kernel's command line."""

    memory = "112M"
    cmdline = "quiet loglevel=1 panic=-1 mitigations=off cryptomgr.notests no_timer_check"

    def __init__(self, folder):
        kernels = sorted(_KERNEL_PACKAGE.glob("boot/vmlinuz-*"))
        if not (kernels and shutil.which("lz4")):
            missing("Debian's cloud kernel")
        folder.mkdir(parents=True, exist_ok=True)
        self.kernel, self.initrd = folder / "kernel", folder / "initrd"
        self.kernel.write_bytes(_uncompressed(kernels[-1].read_bytes()))
        modules = {path.name.partition(".")[0]: path for path in _KERNEL_PACKAGE.rglob("*.ko*")}
        files = {"init": _INIT.encode(), "bin/busybox": Path("/bin/busybox").read_bytes()}
        for number, name in enumerate(name for name in _MODULES.split() if name in modules):
            files[f"modules/{number:02}-{modules[name].name}"] = modules[name].read_bytes()
        self.initrd.write_bytes(_cpio({"bin": None, "modules": None} | files))


def _uncompressed(image):
    """Emulated, the kernel takes as long to unpack itself as to boot."""
    start = (image[0x1F1] + 1) * 512
    offset, length = struct.unpack_from("<II", image, 0x248)
    payload = image[start + offset : start + offset + length - 4]
    result = subprocess.run(["lz4", "-dc"], input=payload, capture_output=True)
    return image if result.returncode else result.stdout


def _cpio(files):
    archive = b""
    for inode, (name, data) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        mode = (stat.S_IFDIR if data is None else stat.S_IFREG) | 0o755
        fields = (inode, mode, 0, 0, 1, 0, len(data or b""), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (b"070701" + b"%08x" * 13 % fields + name.encode() + b"\0", data or b""):
            archive += part + bytes(-len(part) % 4)
    return archive
