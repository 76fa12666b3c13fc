"""Data stays put: which node has it, and which slots must therefore run there."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from orlop.control.requests import by_pool
from orlop.control.state import State
from orlop.control.tasks import is_lost
from orlop.model.errors import Conflict, NotFound
from orlop.model.node import VolumeReport
from orlop.model.records import Intent, Service, Task, Volume
from orlop.model.spec import ServiceSpec
from orlop.model.volumes import is_local_data, slot_data


class Tie(NamedTuple):
    """Data that must end up on one node, because slots share some of it, and the services of those slots."""

    names: tuple[str, ...]
    written: tuple[str, ...]  # By a service that is not global. Only these are pinned.
    services: tuple[Service, ...]


def names_of(state: State, service: Service, spec: ServiceSpec, slot: int) -> list[str]:
    declared = [volume.name for volume in state.image_volumes_of[service.id] if volume.slot == slot]
    return [data.name for data in slot_data(service.app, spec, slot)] + declared


def has_data(state: State, service: Service, spec: ServiceSpec) -> bool:
    return any(map(is_local_data, spec.task.mounts)) or bool(state.image_volumes_of[service.id])


def has_data_per_slot(state: State, service: Service, spec: ServiceSpec) -> bool:
    return names_of(state, service, spec, 1) != names_of(state, service, spec, 2)


def tie_of(state: State, service: Service, spec: ServiceSpec, slot: int) -> Tie:
    """Follows sharing all the way: were two ends of a chain placed apart, its middle could run nowhere."""
    names = dict.fromkeys(names_of(state, service, spec, slot))
    read_only = {data.name for data in slot_data(service.app, spec, slot) if data.mount.read_only}
    written = set(names) - read_only
    members = [service]
    others = [
        (other, slot_data(other.app, state.spec(other), slot))
        for other in state.services_of[service.app]
        if other.id != service.id
        and other.intent is not Intent.REMOVED
        and other.id not in state.global_services
    ]
    while linked := [(other, data) for other, data in others if any(item.name in names for item in data)]:
        others = [entry for entry in others if entry not in linked]
        for other, data in linked:
            members.append(other)
            names.update(dict.fromkeys(item.name for item in data))
            written.update(item.name for item in data if not item.mount.read_only)
    return Tie(tuple(names), tuple(name for name in names if name in written), tuple(members))


def copies(state: State, name: str) -> list[Volume]:
    """The chosen copy if there is one, and otherwise all that nodes have reported."""
    found = [volume for volume in state.copies_of[name] if not volume.forgotten]
    return [volume for volume in found if volume.pinned] or [volume for volume in found if volume.exists]


def nodes_for(state: State, tie: Tie) -> list[str] | None:
    """The nodes that suit all of a tie's data and all of its services. None is any."""
    allowed: list[str] | None = None
    for name in tie.names:
        found = copies(state, name)
        # Data that nobody here writes, and that nobody has pinned, may be a global service's on every node.
        if found and (name in tie.written or found[0].pinned or not found[0].app):
            allowed = _narrow(allowed, [volume.node for volume in found])
    if tie.written and (allowed is None or len(allowed) > 1):
        for member in tie.services[1:]:
            allowed = _narrow(allowed, eligible_nodes(state, member))
    return allowed


def eligible_nodes(state: State, service: Service) -> list[str]:
    requests = by_pool(state.occupancy.request(service.revision), state.pools, state.spec(service))
    return [name for request in requests for name in state.occupancy.engine.eligible(request)]


def _narrow(allowed: list[str] | None, nodes: list[str]) -> list[str]:
    keep = set(nodes)
    return nodes if allowed is None else [node for node in allowed if node in keep]


def whereabouts(state: State, tie: Tie) -> str:
    places = [
        f"{name} is on {', '.join(v.node for v in found)}"
        for name in tie.names
        if (found := copies(state, name))
    ]
    return f"its data stays put ({'; '.join(places)})" if places else ""


def pinned_node(state: State, service: Service, task: Task) -> str:
    for name in names_of(state, service, state.spec(task), task.slot):
        for volume in state.copies_of[name]:
            if volume.pinned:
                return volume.node
    return ""


def claim(state: State, app: str, node: str, names: Iterable[str], *, pin: bool) -> None:
    for name in names:
        volume = state.volumes.get(f"{node}/{name}") or Volume(f"{node}/{name}", name, node)
        if volume.forgotten or not volume.app:
            volume = replace(volume, app=app, owner=state.apps[app].owner)
        claimed = replace(volume, pinned=volume.pinned or pin, forgotten=False)
        if claimed != state.volumes.get(volume.id):
            state.put(claimed)


def note_image_volumes(state: State, task: Task) -> None:
    """The volumes that an image declares become known only once a node has the image."""
    names = task.status.image_volumes
    for volume in list(state.image_volumes_of[task.service]):
        if (volume.slot, volume.node) == (task.slot, task.node) and volume.name not in names:
            state.put(replace(volume, service="", slot=0))
    for name in names:
        # A start-first successor can get here before it was known that its slot had data.
        is_first = not any(volume.pinned and volume.node != task.node for volume in state.copies_of[name])
        claim(state, task.service.partition("/")[0], task.node, [name], pin=is_first and not task.bound_to)
        volume = state.volumes[f"{task.node}/{name}"]
        if (volume.service, volume.slot) != (task.service, task.slot):
            state.put(replace(volume, service=task.service, slot=task.slot))


def note_reported(state: State, node: str, reports: Iterable[VolumeReport]) -> None:
    reported = {report.name: report for report in reports}
    for volume in list(state.volumes_on[node]):
        if volume.exists and volume.name not in reported:
            if volume.pinned:
                state.record("volume", f"volume {volume.name} has gone from the node", node=node)
                state.put(replace(volume, exists=False, used_by=""))
            else:
                state.delete(volume)
    for name, report in reported.items():
        volume = state.volumes.get(f"{node}/{name}") or Volume(f"{node}/{name}", name, node)
        if not volume.exists or volume.used_by != report.used_by:
            state.put(replace(volume, exists=True, used_by=report.used_by))


def find(state: State, name: str, node: str = "") -> Volume:
    found = [volume for volume in state.copies_of[name] if volume.node == node or not node]
    if not found:
        raise NotFound(f"there is no volume {name}{f' on {node}' if node else ''}", "See `orlop volume ls`.")
    chosen = [volume for volume in found if volume.pinned] or found
    if len(machines(state, [volume.node for volume in chosen])) > 1:
        nodes = ", ".join(volume.node for volume in chosen)
        raise Conflict(f"volume {name} is on several nodes: {nodes}", "Choose one with --node.")
    return chosen[0]


def machines(state: State, nodes: Iterable[str]) -> set[str]:
    """Agents that share an engine report the same volumes, which are then one copy and not several."""
    return {state.nodes[node].facts.engine_id or node for node in nodes}


def users_of(state: State, volume: Volume) -> list[Task]:
    """The tasks on its node that have it mounted, or may have."""
    return [
        task
        for task in state.tasks_on[volume.node]
        if (task.is_saved or not task.finished)
        and volume.name in names_of(state, state.services[task.service], state.spec(task), task.slot)
    ]


def check_unused(state: State, volume: Volume) -> None:
    if users := users_of(state, volume):
        raise Conflict(
            f"{users[0].service} is using volume {volume.name}", "Stop it first, with `orlop stop`."
        )


def forget(state: State, name: str, node: str = "", *, removed: bool = False) -> None:
    """Gives up a copy, so that its slots may start elsewhere, empty. Nothing on the node is touched."""
    volume = find(state, name, node)
    for task in users_of(state, volume):
        if is_lost(state, task):
            state.delete(task)  # This is the operator's word that it may be replaced.
    check_unused(state, volume)
    machine = machines(state, [volume.node])
    for copy in [copy for copy in state.copies_of[name] if machines(state, [copy.node]) == machine]:
        if copy.exists and not removed:
            state.put(replace(copy, pinned=False, forgotten=True, service="", slot=0))
        else:
            state.delete(copy)
    state.record("volume", f"volume {name} was {'removed' if removed else 'given up'}", node=volume.node)
