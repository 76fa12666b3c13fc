"""The network's settings, a subnet for each node, and an address for each service and each guest."""

import re
from hashlib import sha256
from ipaddress import IPv4Address, IPv4Network

from msgspec.structs import replace

from orlop.control.leases import is_guest, is_node
from orlop.control.state import State
from orlop.model.errors import Conflict, Invalid
from orlop.model.network import (
    NetworkFacts,
    NetworkSettings,
    check_settings,
    cluster_networks,
    parse_address,
)
from orlop.model.records import NETWORK_ID, ClusterNetwork, Lease, Node, Task
from orlop.model.units import plural
from orlop.model.views import NetworkChange, NetworkView, NodeNetwork

_PUBLIC_KEY = re.compile(r"[A-Za-z0-9+/]{43}=")


def change_network(state: State, change: NetworkChange) -> None:
    before = state.addresses.settings
    given = {name: value for name in change.__struct_fields__ if (value := getattr(change, name)) is not None}
    after = replace(before, **given)
    check_settings(after)
    after = replace(
        after,
        range=str(IPv4Network(after.range)),
        publish_on=tuple(str(IPv4Network(text)) for text in after.publish_on),
    )
    if after.mode == "none" or (after.range, after.node_prefix) != (before.range, before.node_prefix):
        _check_unused(state)
        for lease in list(state.leases.values()):
            state.delete(lease)
    _check_nodes(state, after)
    state.put(ClusterNetwork(NETWORK_ID, after))
    state.record("network", f"the network's settings were changed: {', '.join(given) or 'none of them'}")


def _check_unused(state: State) -> None:
    if users := {task.service for task in state.tasks.values() if address_of(state, task)}:
        raise Conflict(
            f"{plural(len(users), 'service')} would lose their addresses: {', '.join(sorted(users)[:10])}",
            "Stop them with `orlop stop`, change the network, and start them again.",
        )


def _check_nodes(state: State, settings: NetworkSettings) -> None:
    whole = IPv4Network(settings.range)
    for node in state.nodes.values() if settings.mode != "none" else ():
        facts = node.facts.network
        if not (facts and facts.address):
            continue
        if IPv4Address(facts.address) in whole and settings.range != state.addresses.settings.range:
            raise Conflict(f"the range {whole} holds {facts.address}, the address of {node.id}")
        if settings.exposes(facts.address) and state.addresses.is_joined(node):
            raise Conflict(
                f"VXLAN is not authenticated, and {node.id} has the public address {facts.address}",
                "Keep to WireGuard, or insist with --allow-public.",
            )


def check_facts(facts: NetworkFacts) -> None:
    """Other nodes put these into their routes and rules."""
    if (facts.address or facts.able) and not parse_address(facts.address):
        raise Invalid(f"the node's address on the network, {facts.address!r}, is not an IPv4 address")
    if facts.public_key and not _PUBLIC_KEY.fullmatch(facts.public_key):
        raise Invalid("the node's WireGuard key is not one")
    if facts.mtu and not 576 <= facts.mtu <= 65536:
        raise Invalid(f"the node's MTU cannot be {facts.mtu}")
    if facts.settings:
        check_settings(facts.settings)


def address_of(state: State, task: Task) -> str:
    """A task's address on the cluster's network. An agent is believed only within its own subnet."""
    subnet = "" if task.finished else state.addresses.of(task.node)
    if subnet and task.id in state.addresses.guests:
        return state.addresses.of(state.addresses.guests[task.id])
    address = parse_address(task.status.ip) if subnet and task.status.ip else None
    return str(address) if address and address in IPv4Network(subnet) else ""


def allot(state: State) -> None:
    """Brings the leases of whatever has changed up to date."""
    unsettled = state.addresses.unsettled
    while unsettled:
        holders = list(unsettled)
        unsettled.clear()
        for holder in holders:
            lease = state.leases.get(holder)
            if not _deserves_lease(state, holder):
                if lease:
                    state.delete(lease)
            elif lease is None:
                _grant(state, holder)


def _deserves_lease(state: State, holder: str) -> bool:
    if state.addresses.settings.mode == "none":
        return False
    if is_node(holder):
        node = state.nodes.get(holder)
        # One that cannot join just now keeps its subnet, since its containers may be running on.
        return bool(node and (holder in state.leases or (node.facts.network and node.facts.network.able)))
    if is_guest(holder):
        return bool(state.networks) and holder in state.addresses.slots
    if holder not in state.services or not state.networks:
        return False
    spec = state.spec(state.services[holder])
    return spec.endpoint_mode == "vip" and not spec.mode.is_job and bool(cluster_networks(spec.task))


def _grant(state: State, holder: str) -> None:
    found = _free_subnet(state, state.nodes[holder]) if is_node(holder) else _free_address(state, holder)
    if found:
        state.put(Lease(holder, found))
    else:
        state.addresses.wanting[holder] = None


def _free_subnet(state: State, node: Node) -> str:
    facts = node.facts.network
    assert facts
    if not state.networks:
        # If the store was lost, the defaults would renumber running tasks, or turn encryption off.
        state.put(ClusterNetwork(NETWORK_ID, facts.settings or NetworkSettings()))
    settings = state.addresses.settings
    first, size = int(IPv4Network(settings.range)[0]), 2 ** (32 - settings.node_prefix)
    count = (int(settings.guest_range[0]) - first) // size
    held = parse_address(facts.subnet.partition("/")[0])
    start = (int(held) - first) // size if held else -1
    if not 0 <= start < count:
        start = _hash(node.id)
    subnets = (
        f"{IPv4Address(first + (start + step) % count * size)}/{settings.node_prefix}"
        for step in range(count)
    )
    return next((subnet for subnet in subnets if subnet not in state.addresses.taken), "")


def _free_address(state: State, holder: str) -> str:
    settings, start = state.addresses.settings, _hash(holder)
    pool = settings.guest_range if is_guest(holder) else settings.virtual_range
    count = pool.num_addresses - 3  # The first that can be used is the guests' gateway.
    addresses = (str(pool[2 + (start + step) % count]) for step in range(count))
    return next((address for address in addresses if address not in state.addresses.taken), "")


def _hash(holder: str) -> int:
    """The search begins where the name says, so that what is removed and made again is found where it was."""
    return int.from_bytes(sha256(holder.encode()).digest()[:8])


def node_network(state: State, node: Node) -> NodeNetwork:
    addresses, facts = state.addresses, node.facts.network
    if facts and facts.settings and addresses.is_joined(node):
        mode = facts.settings.mode  # What it really runs, which lags behind a change of the settings.
        return NodeNetwork("joined", mode, mode == "wireguard", facts.subnet, "")
    if facts is None or addresses.settings.mode == "none":
        return NodeNetwork("unused", "", False, "", "")
    problem = addresses.problem(node)
    shown = "joining" if not problem else "off" if addresses.is_required(node.id) else "unused"
    return NodeNetwork(shown, "", False, "", problem)


def network_view(state: State) -> NetworkView:
    settings = state.addresses.settings
    return NetworkView(
        settings.mode,
        settings.mode == "wireguard",
        settings.range,
        settings.node_prefix,
        settings.tunnel_port,
        settings.mtu,
        settings.allow_public,
        list(settings.publish_on),
        {holder: lease.addresses for holder, lease in sorted(state.leases.items()) if is_node(holder)},
        {holder: lease.addresses for holder, lease in sorted(state.leases.items()) if not is_node(holder)},
    )


def describe(network: NodeNetwork) -> list[str]:
    """For `why`."""
    if network.state == "joined":
        secrecy = "encrypted" if network.encrypted else "not encrypted"
        return [f"network: {network.subnet}, over {network.mode}, {secrecy}"]
    if network.state == "off":
        return [f"off the cluster's network, so it takes no container that is on one: {network.problem}"]
    return [f"its containers use the engine's own networks: {network.problem}"] if network.problem else []
