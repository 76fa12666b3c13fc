"""Refuses a deploy that could not work or would do harm, before it is acknowledged.

These run once the deploy is in the state, where it can be judged as a whole. Raising undoes it.
"""

from orlop.control import ceilings, volumes
from orlop.control.guest_disks import check_disks
from orlop.control.jobs import next_time
from orlop.control.requests import named_pools
from orlop.control.state import State
from orlop.model.errors import Conflict, Invalid
from orlop.model.records import Intent, Service
from orlop.model.spec import Port, ServiceSpec
from orlop.model.validation import suggestion
from orlop.model.volumes import Data, is_folder, slot_data

_MOST_ANNOUNCED = 20


def admit(state: State, services: list[Service]) -> list[str]:
    """Returns what the user should be told."""
    notes: list[str] = []
    for driver in dict.fromkeys(state.spec(service).task.driver for service in services):
        _check_driver(state, driver)
    check_disks(state, services)
    for service in services:
        spec = state.spec(service)
        state.occupancy.request(service.revision)  # The engine has checks of its own.
        if spec.schedule:
            next_time(spec.schedule, state.now)
        _check_pools(state, spec)
        if any(port.published for port in spec.task.ports):
            _check_ports(state, service, spec)
        if spec.task.mounts and not spec.mode.is_global:
            notes += _check_volumes(state, service, spec)
    return list(dict.fromkeys(notes))


def _check_driver(state: State, driver: str) -> None:
    """With no nodes at all, work may be submitted ahead of them."""
    for scaling in filter(None, (pool.scaling for pool in state.pools.values())):
        if not scaling.types or any(kind.drivers is None or driver in kind.drivers for kind in scaling.types):
            return  # A node that has it may be bought.
    if state.nodes and not any(driver in node.facts.drivers for node in state.nodes.values()):
        node = next(iter(state.nodes.values()))
        cause = node.facts.missing_drivers.get(driver, "it is not enabled")
        raise Conflict(f"no node has the {driver} driver", f"On {node.id}: {cause}")


def _check_pools(state: State, spec: ServiceSpec) -> None:
    for name in spec.placement.pools:
        if name not in state.pools:
            hint = suggestion(name, state.pools) or "See `orlop pool ls`."
            raise Invalid(f"service {spec.name} names the pool {name!r}, which does not exist", hint)
    if too_large := ceilings.refusal(named_pools(state.pools, spec), spec):
        raise Conflict(too_large, "Ask for less, or name a pool that allows it; see `orlop pool ls`.")


def _check_ports(state: State, service: Service, spec: ServiceSpec) -> None:
    for other in (state.services[key] for key in state.publishers):
        if other.id == service.id or other.intent is Intent.REMOVED:
            continue
        for ours in spec.task.ports:
            if any(_clash(ours, theirs) for theirs in state.spec(other).task.ports):
                way = "deploy with --remove-orphans" if other.app == service.app else "remove that service"
                raise Conflict(
                    f"{service.name} cannot publish port {ours.published}/{ours.protocol}: {other.id} has it",
                    f"Choose another port, or {way}.",
                )


def _clash(a: Port, b: Port) -> bool:
    """Two host ports do not clash here, since placement keeps them on different nodes."""
    everywhere = ("", "0.0.0.0", "::")
    return (
        ((a.balanced and (b.balanced or b.fixed)) or (a.fixed and b.balanced))
        and (a.published, a.protocol) == (b.published, b.protocol)
        and (a.host_ip == b.host_ip or a.host_ip in everywhere or b.host_ip in everywhere)
    )


def _check_volumes(state: State, service: Service, spec: ServiceSpec) -> list[str]:
    slots = service.replicas if volumes.has_data_per_slot(state, service, spec) else min(1, service.replicas)
    notes = []
    for slot in range(1, slots + 1):
        for data in slot_data(service.app, spec, slot):
            if any(copy.exists for copy in volumes.copies(state, data.name)):
                _check_copies(state, service, spec, slot, data)
            elif is_folder(data.name):
                continue
            elif data.mount.external:
                raise Conflict(
                    f"{service.name} needs the external volume {data.name}, which no node has",
                    "Create it on a node, or with `orlop volume import`.",
                )
            elif not any(
                state.nodes[copy.node].condition == "lost" for copy in volumes.copies(state, data.name)
            ):
                notes.append(f"volume {data.name} is new, and starts empty")
    hidden = len(notes) - _MOST_ANNOUNCED
    return (
        notes
        if hidden <= 0
        else [*notes[:_MOST_ANNOUNCED], f"so do {hidden:,} more of {service.name}'s volumes"]
    )


def _check_copies(state: State, service: Service, spec: ServiceSpec, slot: int, data: Data) -> None:
    found = volumes.copies(state, data.name)
    if not found[0].pinned:
        tie = volumes.tie_of(state, service, spec, slot)
        if data.name not in tie.written:
            return
        allowed = set(volumes.eligible_nodes(state, service)).intersection(
            volumes.nodes_for(state, tie) or ()
        )
        found = [copy for copy in found if copy.node in allowed] or found
        if len(volumes.machines(state, [copy.node for copy in found])) > 1:
            raise Conflict(
                f"volume {data.name} exists on several nodes: {', '.join(copy.node for copy in found)}",
                f"Choose one with `x-orlop: {{target: NODE}}` on {service.name}, "
                f"or give up the others with `orlop volume forget {data.name} --node NODE`.",
            )
    if found[0].used_by and not data.mount.read_only:
        raise Conflict(
            f"volume {data.name} on {found[0].node} is in use by the container {found[0].used_by}, "
            "which is not Orlop's",
            "Stop that container first, or give the volume another name.",
        )
