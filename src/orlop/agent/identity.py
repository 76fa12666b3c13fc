"""Who this agent is, and how it came to be so."""

import hashlib
import socket
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orlop.model.errors import Invalid
from orlop.model.files import write_private
from orlop.pki.tokens import Ticket, new_secret
from orlop.pki.trust import Target


class Identity(msgspec.Struct, frozen=True):
    name: str
    owner: str  # The mark on all that its drivers make.
    secret: str
    server: str
    fingerprint: str
    joined_with: str = ""  # The hash of the join token's secret. Empty until the server has accepted it.
    address: str = ""  # The last one that it found for itself.
    servers: tuple[str, ...] = ()  # All of the cluster's, as a server last listed them.

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.secret, self.fingerprint, ",".join((self.server, *self.servers)))


def load_identity(directory: Path) -> Identity | None:
    path = directory / "identity.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=Identity)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise Invalid(
            f"{path} is damaged: {error}", "Delete it, remove the node with `orlop node rm`, and join again."
        ) from error


def save_identity(directory: Path, identity: Identity) -> None:
    write_private(directory / "identity.json", msgspec.json.encode(identity))


def forget_identity(directory: Path) -> None:
    (directory / "identity.json").unlink(missing_ok=True)


def new_identity(directory: Path, name: str, machine_id: str, join: Ticket) -> Identity:
    # The owner is derived, not drawn, so that an agent whose folder was lost still knows its own orphans.
    source = "\n".join((machine_id, str(directory.resolve()), name, join.fingerprint))
    return Identity(
        name, hashlib.sha256(source.encode()).hexdigest()[:16], new_secret(), join.address, join.fingerprint
    )


def with_own_address(identity: Identity, target: Target) -> Identity:
    """The address from which this machine reaches the server. Finding it sends nothing."""
    try:
        family, _, _, _, address = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return replace(identity, address=probe.getsockname()[0])
    except OSError:
        return identity  # The network may not be up yet.
