"""A volume that a guest mounts is a disk. It is never attached twice, and nothing else can mount it."""

from collections.abc import Iterator

from orlop.control.state import State
from orlop.model.errors import Conflict
from orlop.model.records import Intent, Service
from orlop.model.spec import Mount
from orlop.model.templates import expand
from orlop.model.volumes import slot_values


def check_disks(state: State, services: list[Service]) -> None:
    """Only a deploy with a disk in it looks beyond its own app."""
    if not any(state.spec(service).task.mounts for service in services):
        return
    ours = {service.id for service in services}
    has_disks = any(state.spec(s).task.guest and state.spec(s).task.mounts for s in services)
    others = state.services.values() if has_disks else state.services_of[services[0].app]
    present = [service for service in others if service.intent is not Intent.REMOVED]
    guests = [service for service in present if state.spec(service).task.guest]
    holders: dict[str, tuple[Service, Mount]] = {}
    for service in guests:
        for name, mount in _volumes(state, service):
            if name in holders and ours & {service.id, holders[name][0].id}:
                _check_readers(name, service, mount, *holders[name])
            holders[name] = (service, mount)
    for service in present if holders else ():
        for name, _ in () if state.spec(service).task.guest else _volumes(state, service):
            if name in holders and ours & {service.id, holders[name][0].id}:
                raise Conflict(
                    f"volume {name} is a disk of the guest {holders[name][0].id}, "
                    f"so {service.id} cannot mount it",
                    "Give each a volume of its own.",
                )


def _check_readers(name: str, service: Service, mount: Mount, other: Service, theirs: Mount) -> None:
    if mount.read_only and theirs.read_only:
        return
    if other.id == service.id:
        raise Conflict(
            f"{service.name} would attach the disk {name} more than once",
            "Give each replica its own, with {{.Task.Slot}} in the volume's name.",
        )
    raise Conflict(
        f"the disk {name} would be attached to both {other.id} and {service.id}",
        "Only guests that mount it read-only may share one.",
    )


def _volumes(state: State, service: Service) -> Iterator[tuple[str, Mount]]:
    """A name comes twice if two of the service's tasks would have the same volume."""
    spec = state.spec(service)
    for mount in spec.task.mounts:
        if mount.kind != "volume" or not mount.source:
            continue
        if spec.mode.is_global:
            slots = [0, 0] if mount.shared else [0]
        else:
            slots = list(
                range(1, 1 + (service.replicas if "{{" in mount.source else min(service.replicas, 2)))
            )
        for slot in slots:
            name = expand(mount.source, slot_values(service.app, spec.name, slot), spec.labels)
            if "{{" not in name:
                yield name, mount
