"""Tokens. One carries all that its holder needs: a secret, whom to trust, and where to go.

    orlop-SECRET-FINGERPRINT@HOST:PORT[,HOST:PORT]...

The fingerprint is that of the cluster's CA. A server that listens on loopback alone has none.
"""

import hashlib
import re
import secrets
from typing import NamedTuple

from orlop.model.errors import Invalid

_TOKEN = re.compile(r"orlop-([0-9a-f]{40})(?:-([0-9a-f]{40}))?(?:@(\S+))?")


class Ticket(NamedTuple):
    secret: str
    fingerprint: str = ""
    address: str = ""

    def __str__(self) -> str:
        text = f"orlop-{self.secret}"
        text += f"-{self.fingerprint}" if self.fingerprint else ""
        return f"{text}@{self.address}" if self.address else text

    def __repr__(self) -> str:
        return f"Ticket(address={self.address!r})"


def parse_token(text: str) -> Ticket:
    match = _TOKEN.fullmatch(text.strip().lstrip("\ufeff"))
    if not match:
        raise Invalid("that is not an Orlop token", "Copy the whole of it: it begins with `orlop-`.")
    return Ticket(match[1], match[2] or "", match[3] or "")


def new_secret() -> str:
    return secrets.token_hex(20)


def hash_secret(secret: str) -> str:
    """What is stored. A secret is random and long, so a plain hash is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()
