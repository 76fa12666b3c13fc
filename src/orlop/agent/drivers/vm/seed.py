"""What a guest is told of itself: a small read-only disk, as cloud-init's NoCloud source takes it.

The user's data goes on it as it is. What Compose's own keys ask for is done by a script in the vendor data,
so that neither can override the other.
"""

import base64
import io
import json
import posixpath
import re
from ipaddress import IPv4Network
from shlex import quote

from orlop.agent.drivers.base import GuestLink, Launch
from orlop.agent.drivers.vm.definition import serial_of
from orlop.model.guest import USER_DATA, as_unix_text
from orlop.model.spec import File, Mount

try:
    import pycdlib
except ImportError:
    pycdlib = None

ENVIRONMENT = "/etc/orlop/environment"

# cloud-init runs this early in each boot. It needs no more than BusyBox has.
_SCRIPT = """\
#cloud-boothook
#!/bin/sh
attach() {
    for disk in /sys/block/vd*; do
        [ "$(cat "$disk/serial")" = "$1" ] && break
        disk=
    done
    [ -n "$disk" ] || { echo "orlop: there is no disk for $2" >&2; return 1; }
    disk=/dev/${disk##*/}
    case $2 in /dev/*) mkdir -p "${2%/*}"; ln -sf "$disk" "$2"; return ;; esac
    # Only a disk that is seen to begin with a mebibyte of zeros is formatted, never one that cannot be read.
    if [ "$3" = rw ] && head -c 1048576 "$disk" | md5sum | grep -q b6d81b360a5672d80c27430f39153e2c; then
        if command -v mkfs.ext4 >/dev/null; then mkfs.ext4 -q "$disk"; else mke2fs "$disk" >/dev/null; fi
    fi
    mkdir -p "$2"
    mount -o "$3" "$disk" "$2"
}
deliver() {
    mkdir -p "$1"
    (umask 077; base64 -d > "$2") && chown "$3" "$2" && chmod "$4" "$2"
}
"""


def hostname_of(launch: Launch) -> str:
    name = launch.spec.hostname or (f"{launch.service}-{launch.slot}" if launch.slot else launch.service)
    return re.sub("[^A-Za-z0-9.-]", "-", name)[:63].strip(".-") or "guest"


def cmdline_of(launch: Launch) -> str:
    """The user's words come last, and so win. An initrd with no cloud-init finds its address here."""
    assert launch.spec.guest
    words = ["console=ttyS0"]
    if link := launch.guest:
        mask = IPv4Network((0, link.prefix)).netmask
        words.append(f"ip={link.address}::{link.gateway}:{mask}:{hostname_of(launch)}::off:{link.gateway}")
    return " ".join([*words, launch.spec.guest.cmdline]).strip()


def build(launch: Launch, instance_id: str) -> bytes:
    image = pycdlib.PyCdlib()
    image.new(vol_ident="cidata", rock_ridge="1.09", joliet=3)
    for number, (name, data) in enumerate(contents(launch, instance_id).items()):
        image.add_fp(io.BytesIO(data), len(data), f"/FILE{number}.;1", rr_name=name, joliet_path=f"/{name}")
    output = io.BytesIO()
    image.write_fp(output)
    image.close()
    return output.getvalue()


def contents(launch: Launch, instance_id: str) -> dict[str, bytes]:
    """JSON is YAML too, and has no traps in it for users' text."""
    given = [launch.contents[file.content] for file in launch.spec.files if file.target == USER_DATA]
    files = {
        "meta-data": json.dumps({"instance-id": instance_id, "local-hostname": hostname_of(launch)}).encode(),
        "user-data": as_unix_text(b"".join(given)),
        "vendor-data": _script(launch).encode(),
    }
    if launch.guest:
        files["network-config"] = json.dumps(_network(launch.guest)).encode()
    return files


def _network(link: GuestLink) -> dict[str, object]:
    subnet = {
        "type": "static",
        "address": f"{link.address}/{link.prefix}",
        "gateway": link.gateway,
        "dns_nameservers": [link.gateway],
        "dns_search": list(link.search),
    }
    device = {"type": "physical", "name": "eth0", "mac_address": link.mac, "mtu": link.mtu}
    return {"version": 1, "config": [device | {"subnets": [subnet]}]}


def _script(launch: Launch) -> str:
    spec = launch.spec
    variables = "".join(
        f"{name}={quote(value)}\n"
        for name, value in spec.environment.items()
        if re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)
    )
    steps = [_attach(mount) for mount in sorted(spec.mounts, key=lambda mount: mount.target)]
    steps.append(_deliver(File("", ENVIRONMENT, "", mode=0o600), variables.encode()))
    steps += [
        _deliver(file, launch.contents[file.content]) for file in spec.files if file.target != USER_DATA
    ]
    return _SCRIPT + "".join(steps)


def _attach(mount: Mount) -> str:
    return f"attach {serial_of(mount.target)} {quote(mount.target)} {'ro' if mount.read_only else 'rw'}\n"


def _deliver(file: File, data: bytes) -> str:
    place = f"{quote(posixpath.dirname(file.target))} {quote(file.target)}"
    # Base64 has no full stop, so the data cannot end the document early.
    return (
        f"deliver {place} {file.uid}:{file.gid} {file.mode:o} <<'.'\n{base64.encodebytes(data).decode()}.\n"
    )
