"""Nodes, services and tasks as entries of the directory."""

from orlop.control.network import address_of
from orlop.control.state import State
from orlop.control.tasks import is_lost, is_ready
from orlop.model.network import (
    Backend,
    Listing,
    Member,
    Peer,
    Published,
    Rotation,
    Site,
    cluster_networks,
    gateway_of,
    targets,
)
from orlop.model.records import Intent, Node, NodeState, Service, Task
from orlop.model.spec import Port, TaskSpec
from orlop.model.status import TaskState


def site(state: State, name: str) -> Site:
    addresses = state.addresses
    return Site(addresses.settings, addresses.of(name), addresses.is_required(name))


def peer(state: State, node: Node) -> Peer | None:
    facts = node.facts.network
    if not (facts and facts.address) or state.addresses.settings.exposes(facts.address):
        return None
    return Peer(node.id, facts.address, facts.public_key, facts.mtu)


def listing(state: State, service: Service) -> Listing | None:
    task = state.spec(service).task
    ports = task.ports if service.intent is Intent.RUNNING else ()
    published = tuple(dict.fromkeys(_published(port) for port in ports if port.balanced))
    networks = cluster_networks(task) if state.networks else ()
    if not (published or networks):
        return None
    # As under Compose, a host name is a name on the network too. A template names no service as a whole.
    own = (service.name, task.container.container_name, "" if "{{" in task.hostname else task.hostname)
    names = {
        network.name: tuple(dict.fromkeys(name.lower() for name in (*own, *network.aliases) if name))
        for network in networks
    }
    return Listing(state.addresses.of(service.id), names, targets(task) if networks else (), published)


def member(state: State, task: Task) -> Member | None:
    has_address = task.status.ip or task.status.endpoints or task.id in state.addresses.guests
    if not has_address or task.node not in state.nodes:
        return None
    spec, address = state.spec(task).task, address_of(state, task)
    backends = _backends(state, task, spec, address)
    if not (address or backends):
        return None
    networks = tuple(network.name for network in cluster_networks(spec)) if address else ()
    return Member(task.service, task.node, address, networks, rotation(state, task), backends)


def rotation(state: State, task: Task) -> Rotation:
    if task.status.state is not TaskState.RUNNING or task.leaving or task.node not in state.nodes:
        return ""
    if is_lost(state, task) or state.nodes[task.node].state is not NodeState.READY:
        # Perhaps only its agent is away. So it is passed over for any other, but is better than none.
        return "doubted" if task.status.health in ("", "healthy") else ""
    if task.freeze.kind or task.status.paused:
        return ""
    if is_ready(state, task):
        return "ready"
    return "starting" if task.status.health == "starting" else "" if task.status.health else "new"


def _backends(state: State, task: Task, spec: TaskSpec, address: str) -> tuple[Backend, ...]:
    node, found = state.nodes[task.node], []
    endpoints = task.status.endpoints if len(task.status.endpoints) == len(spec.ports) else ()
    for index, port in enumerate(spec.ports):
        if not port.balanced:
            continue
        inside, outside = (address, port.target) if address else None, None
        if endpoints:
            endpoint = endpoints[index]
            outside = (endpoint.host_ip or node.facts.address, endpoint.port)
            if not (inside or endpoint.host_ip) and state.addresses.is_joined(node):
                # Through the tunnel, which encrypts it and needs no opening in the node's firewall.
                inside = (gateway_of(state.addresses.of(node.id)), endpoint.port)
        if inside or outside:
            found.append(Backend(_published(port), inside, outside))
    return tuple(found)


def _published(port: Port) -> Published:
    return Published("" if port.host_ip == "0.0.0.0" else port.host_ip, port.published, port.protocol)
