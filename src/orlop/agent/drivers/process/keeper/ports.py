"""Finding free ports for tasks, which will bind them only later.

Meanwhile the kernel calls such a port free, and would let it be allotted twice. So each allotted port is
claimed by binding an abstract unix socket named after it. Like ports, those names are shared by all users and
agents in a network namespace, and a claim ends with its holder, so there is nothing to clean up.
"""

import errno
import os
import socket
from itertools import chain

from . import PortWish, Refused

# Below the ports of outgoing connections, one of which might otherwise take ours before the task binds it.
_CHOICE = range(20000, 32768)
_KINDS = {
    "tcp": (socket.SOCK_STREAM, 0),
    "udp": (socket.SOCK_DGRAM, 0),
    "sctp": (socket.SOCK_STREAM, socket.IPPROTO_SCTP),
}


def allot(wish: PortWish, previous: int) -> tuple[int, socket.socket]:
    """A free port, which is `previous` if possible, and the claim on it."""
    protocol = wish["protocol"]
    choice = range(wish["first"], wish["last"] + 1) if wish["first"] else _CHOICE
    # Starting anywhere keeps the search short, and seldom takes a port that a stopped task will want back.
    at = int.from_bytes(os.urandom(4)) % len(choice)
    for port in chain([previous] if previous in choice else [], choice[at:], choice[:at]):
        if _is_free(wish, port) and (held := claim(protocol, port)):
            return port, held
    if len(choice) == 1:
        raise Refused(f"port {choice[0]}/{protocol} is taken", "Stop what uses it, or publish another port.")
    raise Refused(f"ports {choice[0]}-{choice[-1]}/{protocol} are all taken", "Publish a wider range.")


def claim(protocol: str, port: int) -> socket.socket | None:
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(f"\0orlop/port/{protocol}/{port}")
    except OSError:
        held.close()
        return None
    return held


def _is_free(wish: PortWish, port: int) -> bool:
    # With no address named, the task may listen on all of them.
    address, protocol = wish["address"] or "0.0.0.0", wish["protocol"]
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, *_KINDS[protocol]) as probe:
            if protocol == "tcp":  # The closed connections of an earlier run do not make it taken.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        hint = "Only root may use ports below 1024." if error.errno == errno.EACCES else ""
        raise Refused(f"cannot use port {port}/{protocol} on {address}: {error.strerror}", hint) from error
    return True
