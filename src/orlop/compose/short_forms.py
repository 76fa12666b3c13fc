"""The forms that pack a port, mount, device or command into one string."""

import ipaddress
import re
from typing import Any

from orlop.compose.problems import not_one_of, quote
from orlop.model.errors import Invalid

PROTOCOLS = ("tcp", "udp", "sctp")

_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?", re.A)
_MOUNT_PART = re.compile(r"(?:[^\W\d_]:)?[^:]*")  # One letter and a colon is a Windows drive.
_DRIVE = re.compile(r"[^\W\d_]:|\\\\")
_PROPAGATIONS = ("private", "rprivate", "shared", "rshared", "slave", "rslave")
_WORD_PART = re.compile(
    r"""(?P<space>[ \t\r\n]+)
      | \\(?P<escaped>.)
      | '(?P<single>[^']*+)'
      | "(?P<double>(?:[^"\\]|\\.)*+)"
      | (?P<operator>[;&|<>])
      | (?P<plain>`[^`]*+`|\$\([^()]*+\)|\$|[^ \t\r\n\\'"`;&|<>()$]+)
      | (?P<stray>.)""",
    re.S | re.X,
)


def port_range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise Invalid(f"{quote(text)} is not a port up to 65535, or a range of them")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def ip_address(text: str) -> str:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        raise Invalid(f"{quote(text)} is not an IP address") from None
    return text


def ports(text: str) -> list[dict[str, Any]]:
    """[[ADDRESS:][PUBLISHED]:]TARGET[/PROTOCOL], where both ports may be ranges."""
    rest, _, inside = text.rpartition(":")
    address, _, outside = rest.rpartition(":")
    inside, _, protocol = inside.partition("/")
    common = {"protocol": protocol.lower() or "tcp"}
    if common["protocol"] not in PROTOCOLS:
        raise not_one_of(protocol, PROTOCOLS)
    if address:
        common["host_ip"] = ip_address(_unbracket(address))
    targets = port_range(inside)
    in_order = sorted(targets, key=lambda target: f"{target}/")  # Compose sorts them as text.
    if not outside:
        return [{"target": target, **common} for target in in_order]
    published = port_range(outside)
    if len(published) == len(targets):
        shift = published[0] - targets[0]
        return [{"target": target, "published": str(target + shift), **common} for target in in_order]
    if len(targets) > 1:
        raise Invalid(f"the ranges in {quote(text)} differ in length")
    return [{"target": targets[0], "published": f"{published[0]}-{published[-1]}", **common}]


def mount(text: str) -> tuple[dict[str, Any], list[str]]:
    """[SOURCE:]TARGET[:OPTIONS] in the long form, and the options that mean nothing."""
    if 0 < len(text) <= 2:
        return {"type": "volume", "target": text}, []
    parts, position = [], 0
    while position <= len(text) and (match := _MOUNT_PART.match(text, position)):
        parts.append(match[0])
        position = match.end() + 1
    if len(parts) > 3 or not all(parts):
        hint = "Write SOURCE:TARGET or SOURCE:TARGET:OPTIONS, and check that its variables are set."
        raise Invalid(f"{quote(text)} has {'too many colons' if all(parts) else 'an empty part'}", hint)
    if len(parts) == 1:
        return {"type": "volume", "target": text, "volume": {}}, []
    kind = "bind" if parts[0][0] in "./~" or _DRIVE.match(parts[0]) else "volume"
    long: dict[str, Any] = {"type": kind, "source": parts[0], "target": parts[1], kind: {}}
    unknown = []
    for option in parts[2].split(",") if parts[2:] else ():
        if option in ("ro", "rw"):
            long["read_only"] = option == "ro"
        elif option == "nocopy":
            long["volume"] = {"nocopy": True}
        elif option in ("z", "Z", *_PROPAGATIONS):
            long.setdefault("bind", {})["propagation" if option in _PROPAGATIONS else "selinux"] = option
        else:
            unknown.append(option)
    return long, unknown


def is_windows_path(path: str) -> bool:
    return bool(re.match(r"[A-Za-z]:[/\\]|\\\\", path))


def device(text: str) -> dict[str, str]:
    source, *rest = text.split(":")
    if len(rest) > 2:
        raise Invalid(f"{quote(text)} has too many colons", "Write SOURCE:TARGET:PERMISSIONS.")
    target = rest[0] if rest and rest[0] else source
    return {"source": source, "target": target, "permissions": rest[1] if rest[1:] else "rwm"}


def extra_host(text: str) -> list[str]:
    """NAME=ADDRESS for each address in NAME=ADDRESS,... or NAME:ADDRESS,..."""
    name, separator, addresses = text.partition("=" if "=" in text else ":")
    if not (name and separator) or ":" in name:
        raise Invalid(f"{quote(text)} is not NAME=ADDRESS")
    return [f"{name}={_unbracket(address)}" for address in addresses.split(",")]


def _unbracket(address: str) -> str:
    return address[1:-1] if address.startswith("[") and address.endswith("]") else address


def split_command(text: str) -> tuple[list[str], str]:
    """The words, split as a shell would but with nothing expanded, and the operator that cut them short."""
    words: list[str] = []
    pieces: list[str] = []
    operator = ""
    for match in _WORD_PART.finditer(text):
        kind = match.lastgroup or ""
        if kind == "stray":
            raise Invalid(f"cannot be split into words at an unmatched {match[0]}", "Write it as a list.")
        if kind == "operator":
            operator = match[0]
            if operator == ">" and "".join(pieces).isdigit():
                pieces = []  # The 2 of 2>file.
            break
        if kind != "space":
            pieces.append(_unescape(match[0] if kind == "escaped" else match[kind], kind))
        elif pieces:
            words.append("".join(pieces))
            pieces = []
    return [*words, "".join(pieces)] if pieces else words, operator


def _unescape(text: str, kind: str) -> str:
    if kind in ("single", "plain"):
        return text
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text, flags=re.S)
