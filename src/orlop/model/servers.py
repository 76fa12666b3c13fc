"""What servers say about, and to, each other."""

from typing import Literal

from msgspec import Struct

DEFAULT_SESSION_TIMEOUT_S = 6.0
# An agent that sends the first header is told where the leader is, in the second, instead of being passed on.
# The exception is a leader that it names there, as one that it could not reach.
WANTS_LEADER = "Orlop-Wants-Leader"
LEADER = "Orlop-Leader"
MISDIRECTED = 421
# Each server answers here for itself, whether or not it leads, if only to refuse.
PEER_PATH = "/peer"


class Member(Struct, frozen=True, omit_defaults=True):
    """What a running server tells the others of itself."""

    address: str
    version: str
    tls: bool = False
    mesos: str = ""  # Where it answers Mesos frameworks.


class ServerView(Struct, frozen=True):
    address: str
    state: Literal["leader", "standby", "down"]
    version: str = ""


class Welcome(Struct, frozen=True):
    """What a new server needs."""

    keys: dict[str, bytes]
    admin_token: str
