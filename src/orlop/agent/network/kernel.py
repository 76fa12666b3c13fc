"""Makes the node's links, rules and names what a view calls for."""

import socket
from collections.abc import Collection
from pathlib import Path

from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.network import firewall, rules, tools, tunnel
from orlop.agent.network.firewall import Firewall
from orlop.agent.network.naming import Naming
from orlop.agent.network.picture import View
from orlop.agent.network.rules import BRIDGE
from orlop.agent.network.tunnel import Key, Tunnel, Underlay
from orlop.model.errors import Unavailable
from orlop.model.network import Published, Site

_BRIDGE_FILTER = Path("/proc/sys/net/bridge")
_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")


class Kernel:
    """It serves one site. A change of settings makes another."""

    def __init__(
        self, site: Site, underlay: Underlay, key: Key, engine: DockerDriver, naming: Naming
    ) -> None:
        self._site = site
        self._mtu = tunnel.inner_mtu(site.settings, underlay.mtu)
        self._engine = engine
        self._naming = naming
        self._firewall = Firewall()
        self._tunnel = Tunnel(site, underlay, key)
        self._backends: set[tuple[object, str]] = set()
        self._is_open = False

    async def provide_bridge(self) -> None:
        await self._engine.bridge.provide(BRIDGE, self._site.subnet, self._mtu)

    async def apply(self, view: View, claimed: Collection[Published], *, verify: bool) -> None:
        was_open, self._is_open = self._is_open, False
        if verify and was_open:
            was_open = await self._tunnel.is_open()
        if not was_open and not _has_link(BRIDGE):
            await self.provide_bridge()
        if verify or not was_open:
            await _filter_bridge()
            await self._firewall.verify()
        await self._firewall.apply(rules.build(view, claimed, await self._naming.serve(view)))
        if not was_open:
            await self._tunnel.open()  # Only now, so that it never carries what the rules would refuse.
            await allow_hairpins()
        await self._tunnel.connect(view.peers)
        self._is_open = True
        await self._release_backends(view)

    async def _release_backends(self, view: View) -> None:
        backends: set[tuple[object, str]] = {(k, each) for k, found in view.virtual.items() for each in found}
        backends.update(
            ((port, number), host)
            for port, ways in view.ports.items()
            for host, number in ways
            if port.protocol == "udp"
        )
        gone, self._backends = self._backends - backends, backends
        if gone:
            await firewall.forget_flows({address for _, address in gone})


async def allow_hairpins() -> None:
    """Lets a container be its own backend. A bridge otherwise sends nothing back by the port it came from."""
    ports = await tools.ip_show("-details", "link", "show", "master", BRIDGE)
    lines = [
        f"link set {port['ifname']} type bridge_slave hairpin on\n"
        for port in ports
        if port and not port.get("linkinfo", {}).get("info_slave_data", {}).get("hairpin")
    ]
    if lines:  # A container may have gone since.
        await tools.attempt("ip", "-force", "-batch", "-", input="".join(lines))


async def dismantle(engine: DockerDriver, naming: Naming) -> None:
    """The bridge goes first. While it has containers that fails, and so they keep their rules."""
    await engine.bridge.remove()
    await tunnel.remove()
    await Firewall().remove()
    await naming.stop()


async def _filter_bridge() -> None:
    """Without this, containers on one node would reach each other past all rules."""
    if not _BRIDGE_FILTER.exists():
        await tools.attempt("modprobe", "br_netfilter")
    if not _BRIDGE_FILTER.exists():
        raise Unavailable("its kernel cannot filter a bridge", "Install the module br_netfilter.")
    await tools.run(
        "ip", "link", "set", BRIDGE, "type", "bridge", "nf_call_iptables", 1, "nf_call_ip6tables", 1
    )
    if _FORWARDING.read_text().strip() != "1":
        raise Unavailable("it does not forward packets", "Run `sysctl -w net.ipv4.ip_forward=1`.")


def _has_link(name: str) -> bool:
    return any(name == each for _, each in socket.if_nameindex())
