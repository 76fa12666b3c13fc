"""The node's nftables table: isolation, virtual addresses and published ports. Nothing here does I/O.

No text of a user's or of another node's gets into a rule. Names are hashed, and addresses are parsed first.

An accept in one table cannot undo a drop in another, such as Docker's or ufw's. So this table runs before
those, and marks what it allows. The rules in `firewall` then let marked packets through. They and `guard`
drop all others that are bound for a task, so losing this table closes the network rather than opening it.
"""

from collections.abc import Collection, Iterable
from hashlib import sha256
from ipaddress import IPv4Address, IPv4Network, collapse_addresses
from typing import NamedTuple

from orlop.agent.network.picture import Address, View
from orlop.agent.network.ruleset import Chain, Ruleset, Set
from orlop.model.network import Published, Site, gateway_of, parse_address

TABLE = "inet orlop"
LINKS = "orlop"  # All our links' names begin so.
BRIDGE = "orlop0"
TUNNEL = "orlop1"
ANCHOR = "orlop2"
TAPS = "orlop-"
VXLAN_ID = 7400
MARK = 0x1000  # On a packet that is allowed, and on a connection that came by a published port.
CALLED = "called"  # The set of this node's addresses that have had a new connection in the last 3 s.

_OURS = f'"{LINKS}*"'
_PUBLISHED = f"ct mark & {MARK} != 0"
_ALLOW = f"meta mark set meta mark | {MARK} accept"
_ADDRESSES = "type ipv4_addr"
_PROTOCOLS = ("tcp", "udp", "sctp")


class ResolverPorts(NamedTuple):
    udp: int
    tcp: int


def build(view: View, claimed: Collection[Published], resolver: ResolverPorts) -> Ruleset:
    """`claimed` are the published ports that no other program on the node has."""
    assert view.site
    table = Ruleset(TABLE)
    _add_isolation(table, view)
    _add_virtual_addresses(table, view)
    _add_ports(table, view, claimed)
    _add_filters(table, view.site)
    _add_translation(table, view.site, resolver)
    return table


def tap_of(address: str) -> str:
    return f"{TAPS}{IPv4Address(address).packed.hex()}"


def _add_isolation(table: Ruleset, view: View) -> None:
    residents = view.residents.values()
    table.sets["residents"] = _addresses(each.address for each in residents)
    table.sets["internal"] = _addresses(each.address for each in residents if each.is_internal)
    taps = {f'"{tap_of(each.address)}" . {each.address}': "" for each in residents if each.is_guest}
    table.sets["taps"] = Set("set", "type ifname . ipv4_addr", taps)
    table.sets["nodes"] = _addresses(peer.address for peer in view.peers.values())
    table.sets[CALLED] = Set("set", f"{_ADDRESSES}; flags dynamic, timeout; timeout 3s; size 65536", {})
    shared = {f"net-{sha256(name.encode()).hexdigest()[:24]}": found for name, found in view.networks.items()}
    table.sets.update({name: _addresses(found) for name, found in shared.items()})
    table.chains["shared"] = Chain(
        tuple(f"ip saddr @{name} ip daddr @{name} goto allow" for name in sorted(shared))
    )


def _add_virtual_addresses(table: Ruleset, view: View) -> None:
    chains = {}
    for address, backends in view.virtual.items():
        if parse_address(address) and (backends := list(filter(parse_address, backends))):
            chains[address] = f"goto to-{address}"
            table.chains[f"to-{address}"] = Chain((f"dnat ip to {_any_of(backends)}",))
    table.sets["virtual"] = Set("map", f"{_ADDRESSES} : verdict", chains)


def _add_ports(table: Ruleset, view: View, claimed: Collection[Published]) -> None:
    """What has no rule here reaches the forwarder, which listens on the same port."""
    everywhere: dict[str, str] = {}
    bound: dict[str, str] = {}
    for (host_ip, port, protocol), ways in ((key, view.ports[key]) for key in claimed):
        backends = [f"{host} . {number}" for host, number in filter(_is_routable, ways)]
        if not (backends and protocol in _PROTOCOLS and _is_routable((host_ip or "0.0.0.0", port))):
            continue
        name = f"port-{protocol}-{port}-{host_ip or 'any'}"
        key = f"{protocol} . {port}"
        (bound if host_ip else everywhere)[f"{host_ip} . {key}" if host_ip else key] = f"goto {name}"
        table.chains[name] = Chain(
            (f"meta l4proto {protocol} ct mark set ct mark | {MARK} dnat ip to {_any_of(backends)}",)
        )
    table.sets["ports"] = Set("map", "type inet_proto . inet_service : verdict", everywhere)
    table.sets["bound"] = Set("map", f"{_ADDRESSES} . inet_proto . inet_service : verdict", bound)


def _add_filters(table: Ruleset, site: Site) -> None:
    settings, subnet, gateway = site.settings, IPv4Network(site.subnet), gateway_of(site.subnet)
    whole, virtual = IPv4Network(settings.range), settings.virtual_range
    from_node = (
        f'iifname "{TUNNEL}" ip saddr {whole} ip saddr != {settings.guest_range} '
        f"ip saddr & {subnet.hostmask} == 0.0.0.1"
    )
    vxlan = f"udp dport {settings.tunnel_port} @th,96,24 {VXLAN_ID}" if settings.mode == "vxlan" else ""
    open_on = _ranges((*settings.publish_on, gateway)) if settings.publish_on else ""
    forged = f'iifname "{TAPS}*" iifname . ip saddr != @taps drop'
    # Nearly all packets are of this kind, so they are spared the way through the other rules.
    under_way = f"ct state established tcp flags & syn == 0 {_ALLOW}"
    forward = (
        f'iifname "{BRIDGE}" oifname "{TUNNEL}" {under_way}',
        f'iifname "{TUNNEL}" oifname "{BRIDGE}" {under_way}',
        # Masqueraded, a container's own VXLAN packets would pass for this node's.
        vxlan and f"{vxlan} ip daddr @nodes drop",
        f"iifname != {_OURS} oifname != {_OURS} ct mark & {MARK} == 0 accept",
        "meta nfproto != ipv4 drop",
        forged,
        "tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu",
        "ct state established, related goto allow",
        "ct state invalid drop",
        f'iifname "{BRIDGE}" ip saddr != @residents drop',
        f"ip saddr @internal ct original ip daddr != {whole} drop",
        f"{_PUBLISHED} goto allow",
        # Unmarked, since a container's way out is the engine's affair. So is the way to its other bridges.
        f'iifname "{BRIDGE}" oifname != {_OURS} accept',
        f'iifname "{TAPS}*" oifname != {_OURS} oifname != "docker0" oifname != "br-*" goto allow',
        f"ip daddr {virtual} meta l4proto tcp reject with tcp reset",
        f"ip daddr {virtual} reject",
        f"{from_node} ip daddr @residents goto allow",
        f"iifname {_OURS} jump shared",
        f"ct original ip daddr {whole} drop",
        # What the engine publishes: `mode: host`, and the ports that `orlop ps` shows.
        f"ct status dnat {open_on and f'ct original ip daddr {open_on} '}goto allow",
        "drop",
    )
    incoming = (
        vxlan and f"{vxlan} iifname != {_OURS} ip saddr @nodes accept",
        vxlan and f"{vxlan} drop",
        forged,
        f"{_PUBLISHED} goto allow",
        f"{from_node} goto allow",
        f'iifname "{TUNNEL}" ct state != {{ established, related }} drop',
        f"iifname {_OURS} ct original ip daddr {_gateways(site)} ct status dnat goto allow",
    )
    table.chains |= {
        "allow": Chain((_ALLOW,)),
        "forward": Chain(tuple(filter(None, forward)), "type filter hook forward priority -10"),
        "input": Chain(tuple(filter(None, incoming)), "type filter hook input priority -10"),
        # The tunnel's own packets are never answered or translated, so tracking them only costs time.
        "tunnel-in": Chain(
            (f"{vxlan} ip saddr @nodes notrack",) if vxlan else (), "type filter hook prerouting priority raw"
        ),
        "tunnel-out": Chain(
            (f"{vxlan} ip daddr @nodes notrack",) if vxlan else (), "type filter hook output priority raw"
        ),
    }


def _add_translation(table: Ruleset, site: Site, resolver: ResolverPorts) -> None:
    settings, gateway, whole = site.settings, gateway_of(site.subnet), IPv4Network(site.settings.range)
    destinations = (
        # The resolver keeps off port 53, which the node's own may have on every address.
        f"ip daddr {_gateways(site)} udp dport 53 dnat ip to {gateway}:{resolver.udp}",
        f"ip daddr {_gateways(site)} tcp dport 53 dnat ip to {gateway}:{resolver.tcp}",
        f"ip daddr {settings.guest_range[1]} meta l4proto icmp dnat ip to {gateway}",
        "ip daddr vmap @virtual",
        # Routing loopback addresses would take route_localnet, which opens them to the node's neighbours.
        "ip daddr 127.0.0.0/8 return",
        "fib daddr type != local return",
        f"ip daddr != {_ranges(settings.publish_on)} return" if settings.publish_on else "",
        "ip daddr . meta l4proto . th dport vmap @bound",
        "meta l4proto . th dport vmap @ports",
    )
    sources = (
        # Noted here, since only the first packet of a connection comes this way.
        f"ip daddr @residents update @{CALLED} {{ ip daddr }}",
        # A task on this node sees the client's own address. Any other must answer by way of this node.
        f"{_PUBLISHED} ip daddr @residents ip saddr != {whole} accept",
        f"{_PUBLISHED} ip daddr {whole} snat ip to {gateway}",
        f"{_PUBLISHED} masquerade",
        f"ip saddr @residents ip daddr != {whole} masquerade",
        f"ct status dnat ip saddr . ip daddr @selves snat ip to {gateway}",
        # This changes nothing, but it comes first, and so keeps Podman from masquerading.
        f'oifname {_OURS} oifname != "{BRIDGE}" ip saddr @residents snat ip to ip saddr',
    )
    # A task that its own service's address leads back to would otherwise take the packet for a forgery.
    selves = {f"{address} . {address}": "" for address in table.sets["residents"].elements}
    table.sets["selves"] = Set("set", f"{_ADDRESSES} . ipv4_addr", selves)
    to_destinations = ("meta nfproto ipv4 jump destinations",)
    table.chains |= {
        "destinations": Chain(tuple(filter(None, destinations))),
        "arriving": Chain(to_destinations, "type nat hook prerouting priority -110"),
        "sent": Chain(to_destinations, "type nat hook output priority -110"),
        "leaving": Chain(sources, "type nat hook postrouting priority 90"),
    }


def _gateways(site: Site) -> str:
    """The containers', and the guests', which is the same on every node."""
    return f"{{ {gateway_of(site.subnet)}, {site.settings.guest_range[1]} }}"


def _addresses(addresses: Iterable[str]) -> Set:
    return Set("set", _ADDRESSES, dict.fromkeys(filter(parse_address, addresses), ""))


def _ranges(texts: Iterable[str]) -> str:
    return f"{{ {', '.join(map(str, collapse_addresses(map(IPv4Network, texts))))} }}"


def _any_of(backends: list[str]) -> str:
    """At random, since a counter would start again at each change, and favour the first."""
    numbered = ", ".join(f"{number} : {backend}" for number, backend in enumerate(backends))
    return f"numgen random mod {len(backends)} map {{ {numbered} }}"


def _is_routable(way: Address) -> bool:
    address = parse_address(way[0])
    return address is not None and not address.is_loopback and 0 < way[1] < 65536
