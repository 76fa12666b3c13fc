"""The keys that all servers of a cluster share. They lie in each one's folder, never in the store."""

from collections.abc import Mapping
from pathlib import Path

from orlop.model.errors import Conflict
from orlop.model.files import write_private
from orlop.pki.authority import Authority
from orlop.pki.sealing import Sealer

CA = "ca.key"
SECRETS = "secrets.key"
NAMES = (CA, SECRETS)


def read_keys(directory: Path) -> dict[str, bytes]:
    """A server that has only ever listened on loopback has no CA."""
    return {name: (directory / name).read_bytes() for name in NAMES if (directory / name).exists()}


def install_keys(directory: Path, keys: Mapping[str, bytes]) -> None:
    """No key is ever overwritten: it may be the only one that opens some other store."""
    present = read_keys(directory)
    for name in NAMES:
        if name in keys and present.get(name, keys[name]) != keys[name]:
            raise Conflict(f"{directory / name} is the key of another cluster", "Choose an empty --dir.")
    for name in NAMES:
        if name in keys and name not in present:
            write_private(directory / name, keys[name])


def secrets_mark(directory: Path) -> str:
    """Tells one secrets key from another, and gives nothing of it away."""
    return Sealer(directory / SECRETS).derive("mark")


def shared_mark(directory: Path) -> str:
    """Likewise for both keys. It makes any that is missing."""
    return f"{Authority(directory).fingerprint} {secrets_mark(directory)}"
