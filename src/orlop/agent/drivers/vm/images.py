"""Disk images: telling what a file is, and making new ones."""

import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from orlop.model.errors import CouldNotStart, Unavailable
from orlop.model.files import sync_folder

_SECTOR_BYTES = 512
_QCOW = struct.Struct(">4sIQ8xQI36xQ")
_QCOW_MAGIC = b"QFI\xfb"
_EXTERNAL_DATA = 4
# Any of these would pass for a raw image, and the guest would then hang without a word.
_OTHER_KINDS = {
    b"\xfd7zXZ\0": "compressed with xz",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh": "compressed with bzip2",
    b"PK\x03\x04": "a zip archive",
    b"KDMV": "a VMDK image",
    b"vhdxfile": "a VHDX image",
    b"conectix": "a VHD image",
    b"<<< ": "a VDI image",
    b"version https://git-lfs": "a Git LFS pointer",
}


class Image(NamedTuple):
    format: str
    size_bytes: int  # As the guest sees it.


def check_tools() -> None:
    if not shutil.which("qemu-img"):
        raise Unavailable("there is no `qemu-img`", "Install it; Debian has it in qemu-utils.")


def inspect(path: Path, name: str) -> Image:
    """A qcow2 file may name any other on the node as a part of itself, so it is not left to QEMU to read."""
    with path.open("rb") as file:
        head = file.read(_SECTOR_BYTES)
    convert = "Make a plain one with `qemu-img convert -O qcow2`."
    if head.startswith(_QCOW_MAGIC):
        _, version, backing, size_bytes, encryption, features = _QCOW.unpack_from(
            head.ljust(_QCOW.size, b"\0")
        )
        if backing or (version > 2 and features & _EXTERNAL_DATA):
            raise CouldNotStart(f"{name} refers to another file for its data", convert)
        if encryption or version < 2:
            raise CouldNotStart(f"{name} is encrypted, or in the first qcow format", convert)
        return Image("qcow2", size_bytes)
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise CouldNotStart(f"{name} is {kind}", "Give a qcow2 or a raw image.")
    if len(head) < _SECTOR_BYTES:
        raise CouldNotStart(f"{name} has only {len(head)} bytes, and so is no disk")
    return Image("raw", path.stat().st_size)


def create(path: Path, size_bytes: int, backing_format: str = "") -> None:
    """It appears whole or not at all. Where its backing file really is, QEMU is told at each start."""
    unfinished = path.with_name(f".{path.name}")
    backing = ["-u", "-b", "base", "-F", backing_format] if backing_format else []
    rounded = size_bytes + -size_bytes % _SECTOR_BYTES
    argv = ["qemu-img", "create", "-q", "-f", "qcow2", *backing, str(unfinished), str(rounded)]
    result = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", umask=0o077
    )
    if result.returncode:
        unfinished.unlink(missing_ok=True)
        raise Unavailable(f"cannot make a disk: {' '.join(result.stderr.split())}")
    unfinished.replace(path)
    sync_folder(path.parent)
