"""Makes the node's links, rules and names what a view calls for."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Network
from pathlib import Path

from orlop.agent.drivers.concurrency import Shared
from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.network import firewall, guard, plugs, rules, tools, tunnel
from orlop.agent.network.guests import Guests
from orlop.agent.network.naming import Naming
from orlop.agent.network.picture import View
from orlop.agent.network.rules import ANCHOR, BRIDGE, LINKS
from orlop.agent.network.tunnel import Key, Tunnel, Underlay
from orlop.model.errors import Unavailable
from orlop.model.network import Published, Site

_BRIDGE_FILTER = Path("/proc/sys/net/bridge")
_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")


class Kernel:
    """It serves one site. A change of settings makes another."""

    def __init__(
        self,
        site: Site,
        underlay: Underlay,
        key: Key,
        engine: DockerDriver | None,
        naming: Naming,
        directory: Path,
    ) -> None:
        self._site = site
        self._mtu = tunnel.inner_mtu(site.settings, underlay.mtu)
        self._engine = engine
        self._naming = naming
        self._guard = guard.Guard(directory)
        self._table = firewall.Table(rules.TABLE, "forward")
        self._tunnel = Tunnel(site, underlay, key)
        self.guests = Guests(site, self._mtu)
        self.plugs = plugs.Plugs(site, engine)
        self._backends: set[tuple[object, str]] = set()
        self._providing = Shared[bool]()
        self._is_open = False

    async def provide_bridge(self) -> bool:
        """The engine's network, where there is an engine. True if it was not there before."""
        if not (self._engine and self._engine.is_open):
            return False
        provide = partial(self._engine.bridge.provide, BRIDGE, self._site.subnet, self._mtu)
        return await self._providing.run(BRIDGE, provide)

    async def expect_container(self, task_id: str) -> bool:
        """True if the engine's network had to be made again, and so the routes may have to be."""
        await self.plugs.loosen(task_id)
        return await self.provide_bridge()  # `docker system prune` removes it whenever it is empty.

    async def apply(self, view: View, claimed: Collection[Published], *, verify: bool) -> None:
        was_open, self._is_open = self._is_open, False
        if verify and was_open:
            was_open = await self._tunnel.is_open()
        if not was_open:
            await self._raise_bridge()
        if verify or not was_open:
            self._guard.keep()
            await _filter_bridge()
            await self._table.verify()
            await firewall.ensure_iptables()
        await self._table.apply(rules.build(view, claimed, await self._naming.serve(view)))
        if not was_open:
            await self._tunnel.open()  # Only now, so that it never carries what the rules would refuse.
        await self._tunnel.connect(view.peers, view.far_guests)
        await self.guests.provide(view, anew=not was_open)
        self._is_open = True
        await self._release_backends(view)

    async def mind_engine(self, view: View) -> None:
        """Apart from `apply`, so that an engine that hangs holds up no rule."""
        if not view.residents:
            await self.provide_bridge()
        await self.plugs.verify(view)

    async def _raise_bridge(self) -> None:
        """It has the node's own address in its subnet, so it is needed even while the engine is away."""
        if BRIDGE not in tools.links():
            await tools.attempt("ip", "link", "add", BRIDGE, "mtu", self._mtu, "type", "bridge")
        subnet = IPv4Network(self._site.subnet)
        own = f"{subnet[1]}/{subnet.prefixlen}"
        links = await tools.ip_show("-4", "address", "show", BRIDGE)
        held = {f"{each['local']}/{each['prefixlen']}" for link in links for each in link["addr_info"]}
        lines = [f"address delete {other} dev {BRIDGE}" for other in held - {own}]
        lines += [f"address add {own} brd + dev {BRIDGE}"] * (own not in held)
        # Podman deletes a bridge that has no port left, and the routes would go with it.
        lines += [f"tuntap add dev {ANCHOR} mode tap"] * (ANCHOR not in tools.links())
        lines.append(f"link set {ANCHOR} mtu {self._mtu} master {BRIDGE}")
        # Left to itself, a bridge changes its hardware address as containers come and go.
        await tools.batch("ip", [*lines, f"link set {BRIDGE} address {tunnel.mac_of(subnet[1])} up"])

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


async def dismantle(engine: DockerDriver | None, directory: Path) -> None:
    """The engine's network goes first. While it has containers that fails, and so they keep their rules."""
    if engine and engine.is_open:
        await engine.bridge.remove()
    await tools.try_each("ip", [f"link delete {name}" for name in tools.links() if name.startswith(LINKS)])
    await firewall.clear_iptables()
    await firewall.remove_table(rules.TABLE)
    with suppress(Unavailable):  # The kernel may have no tables for bridges.
        await firewall.remove_table(plugs.TABLE)
    await guard.Guard(directory).end()
    await Naming(directory).stop()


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
        _FORWARDING.write_text("1")  # As Docker does when it starts, and Podman for its first container.
