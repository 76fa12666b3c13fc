"""Where a master or an agent listens."""

import http.client
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT_PORT = 5050


class Address(NamedTuple):
    host: str
    port: int
    tls: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def connection(self, timeout_s: float) -> http.client.HTTPConnection:
        """Not yet opened. TLS trusts the system's authorities, or those in SSL_CERT_FILE."""
        kind = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        return kind(self.host, self.port, timeout=timeout_s)


def parse_address(text: str, *, tls: bool = False) -> Address:
    """Takes HOST, HOST:PORT, //HOST:PORT/PATH and URLs. With `tls`, not even http:// turns TLS off."""
    given = text.strip()
    if given.count(":") > 1 and not any(mark in given for mark in "[/"):
        given = f"[{given}]"  # A bare IPv6 address.
    try:
        parts = urlsplit(given if given.startswith("//") or "://" in given else f"//{given}")
        host, port = parts.hostname, parts.port
        if not host or parts.scheme not in ("", "http", "https") or not host.isprintable() or " " in host:
            raise ValueError("write it as HOST:PORT")
        host.encode("idna")
    except ValueError as error:
        raise ValueError(f"{text[:200]!r} is not an address: {error}") from None
    default_port = {"http": 80, "https": 443}.get(parts.scheme, DEFAULT_PORT)
    return Address(host, port or default_port, tls or parts.scheme == "https")
