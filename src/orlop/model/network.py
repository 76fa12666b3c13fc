"""The cluster's network: its settings, and the directory that tells each node what it must know of others."""

from ipaddress import IPv4Address, IPv4Network
from typing import Literal, NamedTuple

from msgspec import Struct

from orlop.model.errors import Invalid
from orlop.model.spec import Network, TaskSpec

NetworkMode = Literal["vxlan", "wireguard", "none"]

SITE = "site"  # The key of a node's own entry.

_PORTS = {"vxlan": 4789, "wireguard": 51820, "none": 0}
_MOST_TARGETS = 32
_RESERVED_BITS = 5  # The last 32nd of the range is no node's.


class NetworkSettings(Struct, frozen=True, omit_defaults=True):
    mode: NetworkMode = "vxlan"
    range: str = "10.32.0.0/11"
    node_prefix: int = 24
    port: int = 0  # 0 is the mode's usual one.
    mtu: int = 0  # Of the links between nodes. 0 lets each node find its own.
    allow_public: bool = False  # VXLAN may run between public addresses.
    publish_on: tuple[str, ...] = ()  # Published ports answer on nodes' addresses in these. Empty is all.

    @property
    def tunnel_port(self) -> int:
        return self.port or _PORTS[self.mode]

    @property
    def guest_range(self) -> IPv4Network:
        """A guest's address is its slot's, and goes with it from node to node."""
        return self._reserved_halves()[0]

    @property
    def virtual_range(self) -> IPv4Network:
        return self._reserved_halves()[1]

    def _reserved_halves(self) -> list[IPv4Network]:
        whole = IPv4Network(self.range)
        prefix = min(whole.prefixlen + _RESERVED_BITS, self.node_prefix)
        return list(IPv4Network((int(whole.broadcast_address), prefix), strict=False).subnets())

    def exposes(self, address: str) -> bool:
        """Whether a node with this address would send and accept unauthenticated traffic in public."""
        return self.mode == "vxlan" and not self.allow_public and IPv4Address(address).is_global


class NetworkFacts(Struct, frozen=True, omit_defaults=True):
    problem: str = ""  # Why the node is not on the network.
    able: bool = False  # It has what joining takes, and so wants a subnet.
    address: str = ""  # IPv4, where other nodes' tunnels reach it.
    public_key: str = ""
    mtu: int = 0
    # What it is set up for. From these, a server that has lost its store learns what to leave as it is.
    subnet: str = ""
    settings: NetworkSettings | None = None


class Published(NamedTuple):
    host_ip: str
    port: int
    protocol: str


class Backend(NamedTuple):
    """The two ways from a published port to one task."""

    published: Published
    inside: tuple[str, int] | None  # Through the cluster's network.
    outside: tuple[str, int] | None  # By a port of the task's node.


class _Entry(Struct, frozen=True, array_like=True, tag=True, gc=False):
    pass


class Site(_Entry, frozen=True):
    """The node's own place in the network."""

    settings: NetworkSettings
    subnet: str = ""
    required: bool = False  # Otherwise the engine's own networks will do, should it be unable to join.


class Peer(_Entry, frozen=True):
    """A node on the network. Its key is its subnet."""

    node: str
    address: str
    public_key: str
    mtu: int


class Listing(_Entry, frozen=True):
    """A service. Its key is APP/NAME."""

    address: str = ""  # The virtual one, if it has one.
    names: dict[str, tuple[str, ...]] = {}  # By network.
    targets: tuple[tuple[int, str], ...] = ()  # The ports and protocols that its tasks are said to serve.
    published: tuple[Published, ...] = ()


# starting: its health check has yet to pass. new: it has none, and has only just started.
# doubted: it was up when last heard of, but its node or its engine has fallen silent.
Rotation = Literal["", "doubted", "starting", "new", "ready"]


class Member(_Entry, frozen=True):
    """A task. Its key is its id."""

    service: str
    node: str
    address: str = ""
    networks: tuple[str, ...] = ()
    rotation: Rotation = ""
    backends: tuple[Backend, ...] = ()


Entry = Site | Peer | Listing | Member
News = dict[str, Entry | None]  # None withdraws an entry.


def is_cluster_wide(network: Network) -> bool:
    """Other drivers, such as macvlan, make networks that are the engine's affair."""
    return network.driver in ("", "bridge", "overlay")


def cluster_networks(spec: TaskSpec) -> tuple[Network, ...]:
    """Those of a task's networks that span the cluster."""
    if spec.driver == "process" or spec.network_mode:
        return ()
    return tuple(filter(is_cluster_wide, spec.networks))


def targets(spec: TaskSpec) -> tuple[tuple[int, str], ...]:
    """The ports, each with its protocol, that a task is said to serve."""
    found: list[tuple[int, str]] = [(port.target, port.protocol) for port in spec.ports]
    for entry in spec.container.expose:
        number, _, protocol = entry.partition("/")
        if number.isdecimal() and len(number) < 6 and int(number) < 65536:
            found.append((int(number), protocol or "tcp"))
    return tuple(dict.fromkeys(found))[:_MOST_TARGETS]


def first_port(spec: TaskSpec, protocol: str) -> int:
    return next((port for port, its in targets(spec) if its == protocol), 0)


def gateway_of(subnet: str) -> str:
    """The node's own address in its subnet."""
    return str(IPv4Network(subnet).network_address + 1)


def parse_address(text: str) -> IPv4Address | None:
    try:
        return IPv4Address(text)
    except ValueError:
        return None


def check_settings(settings: NetworkSettings) -> None:
    whole = _parse_range(settings.range, "the range")
    if not 16 <= settings.node_prefix <= 28:
        raise Invalid(f"a node's subnet cannot be a /{settings.node_prefix}", "Choose from /16 to /28.")
    if not 8 <= whole.prefixlen <= settings.node_prefix - 2:
        raise Invalid(
            f"the range {whole} cannot be cut into subnets of /{settings.node_prefix}",
            f"Choose a range from /8 to /{settings.node_prefix - 2}.",
        )
    if whole.is_global or whole.is_loopback or whole.is_link_local or not 0 < whole[0].packed[0] < 224:
        raise Invalid(f"the range {whole} is not for private networks", "Choose one such as 10.32.0.0/11.")
    if not 0 <= settings.port <= 65535:
        raise Invalid(f"{settings.port} is not a port")
    if settings.mtu and not 1200 <= settings.mtu <= 65535:
        raise Invalid(f"the MTU cannot be {settings.mtu}", "Give 1200 or more, or 0 to have it detected.")
    for text in settings.publish_on:
        _parse_range(text, "the address to publish on")


def _parse_range(text: str, what: str) -> IPv4Network:
    try:
        return IPv4Network(text)
    except ValueError as error:
        raise Invalid(f"{what} {text!r} is wrong: {error}", "Write it in IPv4, like 10.32.0.0/11.") from None
