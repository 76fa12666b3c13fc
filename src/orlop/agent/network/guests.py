"""A routed tap for each guest on this node.

A guest finds the same on every node: its own address, a gateway, and one hardware address that answers for
all others. So nothing that it remembers is wrong when it wakes up on another node.
"""

from ipaddress import IPv4Address
from pathlib import Path

from orlop.agent.drivers.base import GuestLink
from orlop.agent.network import tools
from orlop.agent.network.picture import View
from orlop.agent.network.resolv_conf import read_resolv_conf
from orlop.agent.network.rules import TAPS, tap_of
from orlop.agent.network.tunnel import mac_of
from orlop.model.network import Site, gateway_of

_SETTINGS = Path("/proc/sys/net")


class Guests:
    def __init__(self, site: Site, mtu: int) -> None:
        self._range = site.settings.guest_range
        self._source = gateway_of(site.subnet)
        self._mtu = mtu
        self._provided: set[str] = set()

    def link_for(self, address: str) -> GuestLink:
        return GuestLink(
            tap_of(address),
            mac_of(IPv4Address(address)),
            address,
            self._range.prefixlen,
            str(self._range[1]),
            self._mtu,
            tuple(read_resolv_conf().search),
        )

    async def provide(self, view: View, *, anew: bool) -> None:
        wanted = {tap_of(each.address): each.address for each in view.residents.values() if each.is_guest}
        present = {name for name in tools.links() if name.startswith(TAPS)}
        await tools.try_each("ip", [f"link delete {name}" for name in present - wanted.keys()])
        self._provided &= set() if anew else present & wanted.keys()
        for tap in wanted.keys() - self._provided:
            if tap not in present:
                await tools.run("ip", "tuntap", "add", "dev", tap, "mode", "tap")
            await self._route(tap, wanted[tap])
            self._provided.add(tap)

    async def _route(self, tap: str, address: str) -> None:
        (_SETTINGS / f"ipv4/conf/{tap}/proxy_arp").write_text("1")
        (_SETTINGS / f"ipv4/neigh/{tap}/proxy_delay").write_text("0")
        if (_SETTINGS / "ipv6").exists():  # Its link-local address would lead to the node past all rules.
            (_SETTINGS / f"ipv6/conf/{tap}/disable_ipv6").write_text("1")
        lines = [
            f"link set {tap} address {mac_of(self._range[1])} mtu {self._mtu} up",
            f"neigh replace {address} lladdr {mac_of(IPv4Address(address))} dev {tap} nud permanent",
            f"route replace {address}/32 dev {tap} src {self._source}",
        ]
        await tools.batch("ip", lines)
