"""What a node must have to join the network. Finding out changes nothing."""

import asyncio
import os
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network
from typing import Any

import psutil

from orlop.agent.network import tools
from orlop.agent.network.rules import LINKS
from orlop.agent.network.tunnel import Underlay
from orlop.model.errors import Conflict, Unavailable
from orlop.model.network import NetworkSettings

_PACKAGES = {
    "nft": "nftables",
    "ip": "iproute2",
    "bridge": "iproute2",
    "nsenter": "util-linux",
    "wg": "wireguard-tools",
}


def check_machine() -> None:
    if os.geteuid():
        raise Unavailable("its agent does not run as root")
    _require("nft", "ip", "bridge", "nsenter")


def claim_machine() -> socket.socket:
    """An abstract socket's name belongs to the network namespace, as do the links and rules."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind("\0orlop-network")
    except OSError:
        claim.close()
        raise Conflict("another agent on its machine has the network") from None
    return claim


async def find_underlay(advertised: str) -> Underlay:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(advertised, None, family=socket.AF_INET)
    except (OSError, UnicodeError):
        raise Unavailable(
            f"{advertised} is no IPv4 address", "Give its agent one with --advertise."
        ) from None
    address = str(found[0][4][0])
    if IPv4Address(address).is_loopback:
        raise Unavailable(
            f"its address is {address}", "Give its agent one that others reach, with --advertise."
        )
    for link, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            # An address may have a label, as in eth0:1.
            return Underlay(address, True, _mtu(link.partition(":")[0]))
    routes = await tools.ip_show("route", "show", "default")
    return Underlay(address, False, _mtu(routes[0].get("dev", "") if routes else ""))


async def check_fit(settings: NetworkSettings, underlay: Underlay) -> None:
    if settings.exposes(underlay.address):
        raise Conflict(
            f"VXLAN is not authenticated, and its address {underlay.address} is public",
            "Run `orlop network set --mode wireguard`, or give its agent a private address with --advertise.",
        )
    if settings.mode == "wireguard":
        _require("wg")
    if route := collision(settings.range, await tools.ip_show("route", "show")):
        raise Conflict(
            f"the range {settings.range} collides with its route to {route}",
            "Choose another with `orlop network set --range`.",
        )


def collision(whole: str, routes: Iterable[dict[str, Any]]) -> str:
    for route in routes:
        if route["dst"] != "default" and not route.get("dev", "").startswith(LINKS):
            theirs = IPv4Network(route["dst"])
            # VPNs take over the default route with a pair of /1s.
            if theirs.prefixlen > 1 and theirs.overlaps(IPv4Network(whole)):
                return f"{theirs} on {route['dev']}" if "dev" in route else str(theirs)
    return ""


def _require(*programs: str) -> None:
    for program in programs:
        if not tools.find(program):
            raise Unavailable(f"it lacks `{program}`", f"Install {_PACKAGES[program]}.")


def _mtu(link: str) -> int:
    stats = psutil.net_if_stats().get(link)
    return stats.mtu if stats else 1500
