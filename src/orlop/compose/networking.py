"""Ports and networks."""

from collections.abc import Iterator

from orlop.compose import short_forms
from orlop.compose.problems import Report, not_one_of, quote
from orlop.compose.tree import Map
from orlop.model.errors import Invalid
from orlop.model.spec import Network, Port

_MODES = ("host", "none", "bridge")


def ports(service: Map, report: Report) -> tuple[Port, ...]:
    result = []
    for entry in service.seq("ports"):
        with report.catching(entry.place):
            result.append(_port(entry))
    return tuple(result)


def _port(entry: Map) -> Port:
    protocol = entry["protocol"].lower()
    if protocol not in short_forms.PROTOCOLS:
        raise not_one_of(protocol, short_forms.PROTOCOLS)
    if entry["mode"] not in ("ingress", "host"):
        raise not_one_of(entry["mode"], ("ingress", "host"))
    if not 0 < entry["target"] <= 65535:
        raise Invalid(f"the target {entry['target']} is not a port from 1 to 65535")
    published = short_forms.port_range(entry.get("published") or "0")
    return Port(
        published=published[0],
        published_end=published[-1] if len(published) > 1 else 0,
        protocol=protocol,
        **entry.pick("target mode host_ip"),
    )


def link_aliases(services: Map) -> dict[str, list[str]]:
    """The names under which other services' `links` know each service."""
    aliases: dict[str, list[str]] = {}
    for service in services.values():
        for name, _, alias in (link.partition(":") for link in service.seq("links")):
            if alias and alias != name:
                aliases.setdefault(name, []).append(alias)
    return aliases


def attachment(service: Map, model: Map, aliases: list[str]) -> tuple[str, tuple[Network, ...]]:
    """A network mode, or else networks."""
    mode = service.get("network_mode", "")
    if mode in _MODES or mode.startswith(("service:", "container:")):
        return mode, ()
    if mode:  # The engine takes any other mode for the name of a network that it has.
        return ("bridge", ()) if mode == "default" else ("", (Network(mode, external=True),))
    networks = tuple(_networks(service, model, [*aliases, *filter(None, [service.get("container_name")])]))
    for network in networks:
        # A stack file cannot say network_mode, and reaches these as external networks.
        if network.external and network.name in _MODES:
            if len(networks) > 1:
                raise Invalid(f"the network {quote(network.name)} cannot be combined with others")
            return network.name, ()
    return "", networks


def _networks(service: Map, model: Map, aliases: list[str]) -> Iterator[Network]:
    joined = service.map("networks")
    for key in sorted(joined, key=lambda key: (-joined.map(key).get("priority", 0), key)):
        own, network = joined.map(key), model["networks"][key]
        yield Network(
            aliases=tuple(dict.fromkeys([*own.seq("aliases"), *aliases])),
            subnets=tuple(pool.pick("subnet gateway ip_range") for pool in network["ipam"].seq("config")),
            **own.pick("ipv4_address ipv6_address mac_address"),
            **network.pick(
                "name external internal driver labels", ipv6="enable_ipv6", driver_options="driver_opts"
            ),
        )
