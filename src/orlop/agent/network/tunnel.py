"""The link between nodes, and a route over it to each one's subnet."""

import asyncio
import base64
import os
import subprocess
from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from orlop.agent.network import tools
from orlop.agent.network.rules import TUNNEL, VXLAN_ID
from orlop.model.errors import Unavailable
from orlop.model.files import write_private
from orlop.model.network import NetworkSettings, Peer, Site, gateway_of

_OVERHEAD = {"vxlan": 50, "wireguard": 80}
_WIREGUARD_GO_S = 30
_KEEPALIVE_S = 25  # Holds open the way through a NAT or a stateful firewall.


class Underlay(NamedTuple):
    """The node's own link to the others."""

    address: str
    is_local: bool  # Otherwise a NAT leads from that address to the node.
    mtu: int


def inner_mtu(settings: NetworkSettings, *mtus: int) -> int:
    return (settings.mtu or min(filter(None, mtus))) - _OVERHEAD[settings.mode]


class Key:
    """The private half never leaves the node."""

    def __init__(self, path: Path) -> None:
        try:
            key = X25519PrivateKey.from_private_bytes(base64.b64decode(path.read_bytes()))
        except (FileNotFoundError, ValueError):
            key = X25519PrivateKey.generate()
            write_private(path, base64.b64encode(key.private_bytes_raw()))
        self.private = base64.b64encode(key.private_bytes_raw()).decode()
        self.public = base64.b64encode(key.public_key().public_bytes_raw()).decode()


class Tunnel:
    def __init__(self, site: Site, underlay: Underlay, key: Key) -> None:
        self._settings, self._subnet = site.settings, site.subnet
        self._gateway = gateway_of(site.subnet)
        self._underlay = underlay
        self._key = key
        self._is_vxlan = site.settings.mode == "vxlan"
        self._known: tuple[dict[str, Peer], dict[str, str]] | None = None  # What the kernel has, if known.

    async def open(self) -> None:
        """One that is as it should be is left alone, and so carries its traffic through a restart."""
        settings, self._known = self._settings, None
        purpose = f"{settings.mode} {settings.tunnel_port} {self._underlay.address} {self._subnet}"
        links = await tools.ip_show("link", "show", TUNNEL)
        if not links or links[0].get("ifalias") != purpose:
            await remove()
            await (self._create_vxlan() if self._is_vxlan else _create_wireguard())
        mtu = inner_mtu(settings, self._underlay.mtu)
        await tools.run("ip", "link", "set", TUNNEL, "alias", purpose, "mtu", mtu, "up")
        if self._is_vxlan:
            await _share_receiving()
        # The whole range, so that nothing meant for it can leave by the default route.
        await tools.run("ip", "route", "replace", settings.range, "dev", TUNNEL, "src", self._gateway)

    async def is_open(self) -> bool:
        """The kernel drops the routes when the tunnel, or the bridge with their source address, goes away."""
        return bool(await tools.ip_show("route", "show", self._settings.range, "dev", TUNNEL))

    async def connect(self, peers: dict[str, Peer], guests: dict[str, str]) -> None:
        """`peers` are by subnet, and `guests` gives the subnet by way of which each is reached."""
        if (peers, guests) == self._known:
            return
        known, self._known = self._known, None
        old_peers, old_guests = known or ({}, {})
        whole = IPv4Network(self._settings.range)
        usable = {key: peer for key, peer in peers.items() if IPv4Network(key).subnet_of(whole)}
        ways = {key: key for key in usable} | {key: way for key, way in guests.items() if way in usable}
        routed = {*old_peers, *old_guests} if known else await _routes() - {str(whole)}
        await self._forget(sorted(routed - ways.keys()))
        changed = {key: peer for key, peer in usable.items() if peer != old_peers.get(key)}
        if self._is_vxlan:
            await self._introduce(changed)
        else:
            await tools.run("wg", "syncconf", TUNNEL, "/dev/stdin", input=self._wireguard_file(usable, ways))
        stale = {key: way for key, way in ways.items() if way in changed or old_guests.get(key, key) != way}
        await tools.batch("ip", [self._route(key, way, usable[way]) for key, way in stale.items()])
        self._known = (dict(peers), dict(guests))

    async def _introduce(self, peers: dict[str, Peer]) -> None:
        """A node's hardware address follows from its subnet, so nothing is learnt or flooded."""
        entries, neighbours = [], []
        for subnet, peer in peers.items():
            hop = IPv4Network(subnet)[0]
            entries.append(f"fdb replace {mac_of(hop)} dev {TUNNEL} dst {IPv4Address(peer.address)}")
            neighbours.append(f"neigh replace {hop} lladdr {mac_of(hop)} dev {TUNNEL} nud permanent")
        await tools.batch("bridge", entries)
        await tools.batch("ip", neighbours)

    def _route(self, destination: str, subnet: str, peer: Peer) -> str:
        mtu = inner_mtu(self._settings, self._underlay.mtu, peer.mtu)
        route = f"route replace {IPv4Network(destination)} dev {TUNNEL} src {self._gateway} mtu {mtu}"
        return f"{route} via {IPv4Network(subnet)[0]} onlink" if self._is_vxlan else route

    async def _forget(self, destinations: list[str]) -> None:
        hops = [IPv4Network(key)[0] for key in destinations if "/" in key] if self._is_vxlan else []
        lines = [f"route delete {IPv4Network(key)} dev {TUNNEL}" for key in destinations]
        await tools.try_each("ip", lines + [f"neigh delete {hop} dev {TUNNEL}" for hop in hops])
        await tools.try_each("bridge", [f"fdb delete {mac_of(hop)} dev {TUNNEL}" for hop in hops])

    async def _create_vxlan(self) -> None:
        local = ("local", self._underlay.address) if self._underlay.is_local else ()
        kind = ("type", "vxlan", "id", VXLAN_ID, "dstport", self._settings.tunnel_port, *local, "nolearning")
        await tools.run("ip", "link", "add", TUNNEL, "address", mac_of(IPv4Network(self._subnet)[0]), *kind)

    def _wireguard_file(self, peers: dict[str, Peer], ways: dict[str, str]) -> str:
        port = self._settings.tunnel_port
        # A node may appear twice, if a store that was lost gave it another subnet.
        subnets: dict[str, list[str]] = {}
        addresses = {}
        for destination, subnet in ways.items():
            peer = peers[subnet]
            if peer.public_key and peer.public_key != self._key.public:
                subnets.setdefault(peer.public_key, []).append(str(IPv4Network(destination)))
                addresses[peer.public_key] = IPv4Address(peer.address)
        keepalive = 0 if self._underlay.is_local else _KEEPALIVE_S
        sections = [f"[Interface]\nPrivateKey={self._key.private}\nListenPort={port}\n"] + [
            f"[Peer]\nPublicKey={key}\nEndpoint={addresses[key]}:{port}\nAllowedIPs={','.join(allowed)}\n"
            f"PersistentKeepalive={keepalive}\n"
            for key, allowed in subnets.items()
        ]
        return "".join(sections)


async def remove() -> None:
    """wireguard-go ends when its link goes."""
    if await tools.ip_show("link", "show", TUNNEL):
        await tools.run("ip", "link", "delete", TUNNEL)


async def _share_receiving() -> None:
    """Spreads what comes out of the tunnel over the CPUs, flow by flow, with the kernel's packet steering.

    The one that took a packet off the wire would otherwise also filter, translate and deliver it. The setting
    is only in sysfs, and the agent's own /sys may show another network namespace, as it does under nsenter.
    """
    mask = cpu_mask(os.sched_getaffinity(0))
    script = f"mount -t sysfs sysfs /sys && echo {mask} > /sys/class/net/{TUNNEL}/queues/rx-0/rps_cpus"
    await tools.attempt("unshare", "--mount", "sh", "-c", script)


def cpu_mask(cpus: Collection[int]) -> str:
    bits = sum(1 << cpu for cpu in cpus)
    return bits.to_bytes(bits.bit_length() // 8 + 1).hex(",", 4).lstrip("0,")


async def _create_wireguard() -> None:
    if await tools.attempt("ip", "link", "add", TUNNEL, "type", "wireguard") is not None:
        return
    program = tools.find("wireguard-go")
    if program is None:
        raise Unavailable("the kernel has no WireGuard", "Load its module, or install wireguard-go.")
    # It returns once the link is there, and leaves behind a daemon that outlives the agent.
    quiet = subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        program, TUNNEL, stdin=quiet, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
    )
    try:
        code = await asyncio.wait_for(process.wait(), _WIREGUARD_GO_S)
    except TimeoutError:
        process.kill()
        code = await process.wait()
    if code:
        raise Unavailable("wireguard-go could not make its link", f"`wireguard-go -f {TUNNEL}` says why.")
    for _ in range(100):
        if await tools.attempt("wg", "show", TUNNEL, "listen-port") is not None:
            return
        await asyncio.sleep(0.05)
    raise Unavailable("wireguard-go does not answer")


async def _routes() -> set[str]:
    return {route["dst"] for route in await tools.ip_show("route", "show", "dev", TUNNEL)}


def mac_of(address: IPv4Address) -> str:
    return f"02:6f:{address.packed.hex(':')}"
