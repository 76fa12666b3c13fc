"""What a virtual machine boots. Its cores and memory are the task's limits, and its disks are its volumes."""

import codecs
import re
from urllib.parse import urlsplit

from msgspec import Struct

from orlop.model.errors import Invalid

USER_DATA = "user-data"  # The target of the file that cloud-init gets. Every other target is absolute.
LEAST_MEMORY_BYTES = 16 * 2**20
MOST_CORES = 255
MOST_DISKS = 16
MOST_DISK_BYTES = 64 * 2**40
MOST_CMDLINE_BYTES = 1_500  # The kernel takes 2,048, and the driver adds the console and the address.

_CHECKSUM = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")


class _Part(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Asset(_Part, frozen=True):
    """A file that a node fetches once: from its URL, or else from the server, as a blob."""

    source: str  # A URL, or a path relative to the project.
    checksum: str = ""  # ALGORITHM:HEX. That of a path is filled in when it is uploaded.

    @property
    def is_url(self) -> bool:
        return is_url(self.source)

    @property
    def blob(self) -> str:
        return "" if self.is_url else self.checksum.removeprefix("sha256:")

    @property
    def shown(self) -> str:
        """Without the password or the signature that a URL may hold."""
        return re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", self.source) if self.is_url else self.source


class Guest(_Part, frozen=True):
    image: Asset | None = None
    kernel: Asset | None = None
    initrd: Asset | None = None
    cmdline: str = ""
    disk_bytes: int = 0  # The size to which the image's disk is grown. 0 is the image's own.

    @property
    def assets(self) -> dict[str, Asset]:
        found = {"image": self.image, "kernel": self.kernel, "initrd": self.initrd}
        return {role: asset for role, asset in found.items() if asset}


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def as_unix_text(data: bytes) -> bytes:
    """cloud-init goes by the first line, and passes over in silence what begins with a byte order mark."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data  # It may be compressed.
    return text.replace("\r\n", "\n").encode()


def check_checksum(checksum: str) -> None:
    if not _CHECKSUM.fullmatch(checksum):
        raise Invalid(
            f"{checksum[:150]!r} is not a checksum", "Write sha256: or sha512:, and then all its hex digits."
        )


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_sound = bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        is_sound = False
    if not is_sound:
        raise Invalid(f"{Asset(url).shown[:200]!r} is not a URL")


def check_guest(guest: Guest) -> None:
    if not (guest.image or guest.kernel):
        raise Invalid("a guest needs an image or a kernel")
    if not guest.kernel and (guest.initrd or guest.cmdline):
        raise Invalid("an initrd or a cmdline needs a kernel", "An image boots the kernel that is in it.")
    if guest.disk_bytes and not guest.image:
        raise Invalid("a disk size needs an image", "For an empty disk, give the guest a volume.")
    check_disk_size(guest.disk_bytes)
    if not guest.cmdline.isprintable() or len(guest.cmdline.encode()) > MOST_CMDLINE_BYTES:
        raise Invalid(f"the cmdline must be one line of text, of up to {MOST_CMDLINE_BYTES:,} bytes")


def check_disk_size(size_bytes: int) -> None:
    if size_bytes and not 2**20 <= size_bytes <= MOST_DISK_BYTES:
        raise Invalid(f"a disk cannot have {size_bytes:,} bytes", "Give it 1M to 64T.")
