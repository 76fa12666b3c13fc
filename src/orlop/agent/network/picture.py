"""What a node knows of the network. Nothing here does I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from msgspec import Struct

from orlop.agent.memory import LocalTask
from orlop.model.errors import CouldNotStart
from orlop.model.network import (
    SITE,
    Backend,
    Entry,
    Listing,
    Member,
    Peer,
    Published,
    Site,
    cluster_networks,
    parse_address,
)
from orlop.model.status import Desired, TaskState
from orlop.model.wire import Bundle, Orders
from orlop.pki.trust import is_loopback

Address = tuple[str, int]


class Picture(Struct, omit_defaults=True):
    """It is saved, so that a node which boots with no server carries on as it was."""

    incarnation: str = ""
    entries: dict[str, Entry] = {}
    # What earlier incarnations said. A store that was lost knows nothing of tasks that still run and talk.
    inherited: dict[str, Entry] = {}
    held: Site | None = None  # What the node has been set up for.
    last_address: str = ""  # That a container was given.

    @property
    def site(self) -> Site | None:
        site = self.entries.get(SITE)
        return site if isinstance(site, Site) else None

    def absorb(self, orders: Orders) -> None:
        if orders.whole:
            if orders.fence.incarnation != self.incarnation:
                self.inherited.update(self.entries)
            self.incarnation, self.entries = orders.fence.incarnation, {}
        for key, entry in orders.directory.items():
            if entry is None:
                self.entries.pop(key, None)
            else:
                self.entries[key] = entry
            if isinstance(self.inherited.get(key), Member):
                del self.inherited[key]
        if not any(isinstance(entry, Member) for entry in self.inherited.values()):
            self.inherited.clear()


class Resident(NamedTuple):
    """A task of this node that has an address. Of these the node needs no server's word."""

    address: str
    networks: tuple[str, ...]
    is_internal: bool  # All its networks are, so it may reach nothing else.
    dns: tuple[str, ...]  # The servers that its file names.
    is_guest: bool = False


def find_residents(
    tasks: Iterable[LocalTask], bundles: Mapping[str, Bundle], site: Site
) -> dict[str, Resident]:
    subnet, guest_range = IPv4Network(site.subnet), site.settings.guest_range
    residents = {}
    for task in tasks:
        is_guest = task.driver == "vm"
        address, bundle = address_in(task, guest_range if is_guest else subnet), bundles.get(task.revision)
        if address and not task.finished:
            networks = cluster_networks(bundle.spec.task) if bundle else ()
            residents[task.id] = Resident(
                address,
                tuple(network.name for network in networks),
                # With its spec lost, it is not known to be allowed out.
                all(network.internal for network in networks),
                bundle.spec.task.container.dns if bundle else (),
                is_guest,
            )
    return residents


def find_serving(tasks: Iterable[LocalTask]) -> frozenset[str]:
    return frozenset(
        task.id for task in tasks if task.status.state is TaskState.RUNNING and task.desired is Desired.RUN
    )


def address_in(task: LocalTask, block: IPv4Network) -> str:
    # An agent that has lost its records learns the address from the engine.
    address = parse_address(task.address or task.status.ip)
    return str(address) if address and address in block else ""


def free_address(subnet: str, tasks: Iterable[LocalTask], last: str) -> str:
    """The next after the last one given, so that all have heard of its release before it is used again."""
    block = IPv4Network(subnet)
    taken = {address_in(task, block) for task in tasks if not task.finished}
    count, previous = block.num_addresses - 3, parse_address(last)
    start = int(previous) - int(block[1]) if previous and previous in block else 0
    for step in range(count):
        if (address := str(block[2 + (start + step) % count])) not in taken:
            return address
    raise CouldNotStart(
        f"the node's subnet {subnet} has no address left",
        "Run fewer containers on a node, or see `orlop network set --node-prefix`",
    )


@dataclass(frozen=True)
class View:
    """All that the node's rules, names and ports are made from."""

    node: str
    site: Site | None  # None while it is not on the network.
    entries: Mapping[str, Entry]
    inherited: Mapping[str, Entry]
    residents: Mapping[str, Resident]
    serving: frozenset[str]  # This node's tasks that are fit for traffic, as far as it can tell itself.
    shares_loopback: bool = False  # As the nodes of a local cluster do.

    @cached_property
    def peers(self) -> dict[str, Peer]:
        own = self.site.subnet if self.site else ""
        known = {**self.inherited, **self.entries}
        return {key: entry for key, entry in known.items() if isinstance(entry, Peer) and key != own}

    @cached_property
    def members(self) -> dict[str, Member]:
        """Those that the server knows come last, and so win."""
        current = {key: entry for key, entry in self.entries.items() if isinstance(entry, Member)}
        reused = {member.address for member in current.values() if member.address} if self.inherited else ()
        old = {
            key: entry
            for key, entry in self.inherited.items()
            if isinstance(entry, Member) and entry.address not in reused
        }
        return old | current

    @cached_property
    def far_guests(self) -> dict[str, str]:
        """By a guest's address, the subnet of its node. Of two tasks of one slot, the later has it."""
        assert self.site
        block, subnets = self.site.settings.guest_range, {peer.node: key for key, peer in self.peers.items()}
        here = {resident.address for resident in self.residents.values()}
        return {
            member.address: subnets[member.node]
            for _, member in sorted(self.members.items(), key=lambda item: item[0])
            if member.node in subnets and member.address and member.address not in here
            if IPv4Address(member.address) in block
        }

    @cached_property
    def listings(self) -> dict[str, Listing]:
        return self._old_listings | {k: e for k, e in self.entries.items() if isinstance(e, Listing)}

    @cached_property
    def networks(self) -> dict[str, set[str]]:
        """The addresses on each network that a task of this node is on."""
        networks: dict[str, set[str]] = {}
        for resident in self.residents.values():
            for name in resident.networks:
                networks.setdefault(name, set()).add(resident.address)
        for member in self.members.values():
            for name in member.networks if member.node != self.node else ():
                if name in networks:
                    networks[name].add(member.address)
        return networks

    @cached_property
    def virtual(self) -> dict[str, list[str]]:
        """The virtual addresses of the services on those networks, and the tasks' own behind each."""
        return {
            listing.address: sorted(member.address for member in self.callable(key).values())
            for key, listing in (*self._old_listings.items(), *self.listings.items())
            if listing.address and not self.networks.keys().isdisjoint(listing.names)
        }

    @cached_property
    def ports(self) -> dict[Published, list[Address]]:
        """Each published port, and where its connections go from here."""
        holders = {port: key for key, listing in self.listings.items() for port in listing.published}
        ports: dict[Published, list[Address]] = {port: [] for port in holders}
        for service in self._in_rotation:
            # One that has only just started may not be listening yet, but it is better than none.
            for member in self._best(service, ("ready",), ("new",), ("doubted",)).values():
                for backend in member.backends:
                    # A port that the latest revision has dropped is served until its last task leaves.
                    is_ours = holders.setdefault(backend.published, service) == service
                    if is_ours and (way := self._way_to(member, backend)):
                        ports.setdefault(backend.published, []).append(way)
        return {port: sorted(ways) for port, ways in ports.items()}

    def callable(self, service: str) -> dict[str, Member]:
        """While none is ready, its name leads to those that are starting, as it would under Compose."""
        best = self._best(service, ("ready",), ("new", "starting"), ("doubted",))
        return {key: member for key, member in best.items() if member.address}

    def running(self, service: str) -> dict[str, Member]:
        """Healthy or not yet: replicas may have to find each other before any can be."""
        best = self._best(service, ("ready", "new", "starting", "doubted"))
        return {key: member for key, member in best.items() if member.address}

    def _best(self, service: str, *ranks: tuple[str, ...]) -> dict[str, Member]:
        """Strangers serve only until the server has tasks of its own for the service."""
        members = self._in_rotation.get(service, {})
        for source in (self.entries, self.inherited):
            for rank in ranks:
                if found := {k: m for k, m in members.items() if k in source and m.rotation in rank}:
                    return found
        return {}

    def _way_to(self, member: Member, backend: Backend) -> Address | None:
        if self.site and backend.inside:
            return backend.inside
        is_near = member.node == self.node or self.shares_loopback
        return (
            backend.outside if backend.outside and (is_near or not is_loopback(backend.outside[0])) else None
        )

    @cached_property
    def _in_rotation(self) -> dict[str, dict[str, Member]]:
        found: dict[str, dict[str, Member]] = {}
        for key, member in self.members.items():
            if member.rotation and (member.node != self.node or key in self.serving):
                found.setdefault(member.service, {})[key] = member
        return found

    @cached_property
    def _old_listings(self) -> dict[str, Listing]:
        alive = {member.service for key, member in self.members.items() if key in self.inherited}
        return {k: e for k, e in self.inherited.items() if isinstance(e, Listing) and k in alive}
