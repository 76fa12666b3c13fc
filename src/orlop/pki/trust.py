"""Finding a server, and trusting it on the strength of a token. It imports little, for the client's sake."""

import hashlib
import ipaddress
import os
import socket
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

from orlop.model.errors import Invalid, Unauthorized, Unavailable
from orlop.pki.tokens import Ticket

DEFAULT_PORT = 7420
# Every server's certificate has this name, and nothing else from the cluster's CA does. Checking it instead
# of the address that was dialled lets a server be reached through any name, tunnel or balancer.
SERVER_NAME = "server.orlop.internal"


class Target(NamedTuple):
    host: str
    port: int
    fingerprint: str = ""  # Empty for plain HTTP, which is for loopback alone.

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def url(self) -> str:
        return f"{'https' if self.fingerprint else 'http'}://{self.address}"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(text: str) -> tuple[str, int]:
    """Reads HOST, HOST:PORT or a URL."""
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.hostname and parts.scheme in ("", "http", "https"):
            parts.hostname.encode("idna")  # As a socket will. It refuses an empty or overlong label.
            return parts.hostname, DEFAULT_PORT if parts.port is None else parts.port
    except ValueError:
        pass
    raise Invalid(f"{text!r} is not an address", "Write it as HOST or HOST:PORT.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def find_target(ticket: Ticket, server: str = "") -> Target:
    return find_targets(ticket, server)[0]


def find_targets(ticket: Ticket, server: str = "") -> list[Target]:
    """`server`, like the token's own address, may list several with commas between."""
    addresses = [part.strip() for part in (server or ticket.address).split(",") if part.strip()]
    if not addresses:
        raise Invalid("the token does not say where the server is", "Set ORLOP_SERVER.")
    return list(dict.fromkeys(_target(ticket, address) for address in addresses))


def _target(ticket: Ticket, address: str) -> Target:
    host, port = split_address(address)
    if not ticket.fingerprint and not is_loopback(host):
        raise Invalid(
            f"this token is for a server on loopback, and {host} is not loopback",
            "Use a token from a server that listens on the network: it names the CA to trust.",
        )
    return Target(host, port, ticket.fingerprint)


def fingerprint_of(certificate_der: bytes) -> str:
    return hashlib.sha256(certificate_der).hexdigest()[:40]


def unreachable(target: Target, error: BaseException) -> Unavailable:
    cause = getattr(error, "strerror", None) or str(error) or "no answer"
    if cause.startswith("Connect call failed") and isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno)  # asyncio's wording leaves out the cause.
    return Unavailable(
        f"cannot reach the server at {target.url}: {cause}",
        "Check that it is running, and that the address is right and not behind a firewall.",
    )


def trusting_context(target: Target, timeout_s: float) -> ssl.SSLContext:
    """Asks the server for its CA, and trusts that alone if it has the fingerprint. Nothing is sent."""
    blind = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    blind.check_hostname = False
    blind.verify_mode = ssl.CERT_NONE
    try:
        with (
            socket.create_connection((target.host, target.port), timeout_s) as plain,
            blind.wrap_socket(plain, server_hostname=SERVER_NAME) as connection,
        ):
            chain = _chain(connection)
    except OSError as error:
        raise unreachable(target, error) from error
    for certificate in chain:
        if fingerprint_of(certificate) == target.fingerprint:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.load_verify_locations(cadata=certificate)
            return context
    raise Unauthorized(
        f"the server at {target.address} does not have the CA that the token names",
        "The token is from another cluster, or something else answers at that address.",
    )


def _chain(connection: ssl.SSLSocket) -> list[bytes]:
    if public := getattr(connection, "get_unverified_chain", None):
        return list(public())
    # Before Python 3.13 the same call is on the inner object only.
    inner = connection._sslobj  # type: ignore[attr-defined]
    return [ssl.PEM_cert_to_DER_cert(item.public_bytes()) for item in inner.get_unverified_chain() or ()]
