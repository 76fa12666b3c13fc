"""The names under which a slot's data is known."""

from hashlib import sha256
from typing import NamedTuple

from orlop.model.spec import Mount, ServiceSpec
from orlop.model.templates import expand

# Binds of these give a task a view of its node, such as the engine's socket. They hold none of its data.
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/run/", "/var/run/", "/etc/", "/tmp/", "/lib/", "/var/log/")


class Data(NamedTuple):
    name: str
    mount: Mount


def anonymous_name(app: str, service: str, slot: int, target: str) -> str:
    return f"{app}_{service}_{slot}_{sha256(target.encode()).hexdigest()[:8]}"


def slot_values(app: str, service: str, slot: int) -> dict[str, str]:
    """The template fields that are known before a task has a node."""
    return {".Service.ID": f"{app}_{service}", ".Service.Name": f"{app}_{service}", ".Task.Slot": str(slot)}


def is_local_data(mount: Mount) -> bool:
    """Whether what it shows exists on one node only."""
    if mount.shared or mount.kind == "tmpfs":
        return False
    if mount.kind == "volume":
        return True
    if mount.kind == "bind":
        is_system = mount.source == "/" or f"{mount.source}/".startswith(_SYSTEM_FOLDERS)
        return not mount.read_only and not is_system
    return mount.live or not mount.read_only


def writes_local_data(spec: ServiceSpec) -> bool:
    mounts = spec.task.mounts
    return bool(mounts) and any(is_local_data(mount) and not mount.read_only for mount in mounts)


def slot_data(app: str, spec: ServiceSpec, slot: int) -> list[Data]:
    """The data that ties one slot to a node. Slots with a name in common run together."""
    found = []
    for mount in spec.task.mounts:
        # A project folder on the local cluster is the same folder for every node.
        if not is_local_data(mount) or mount.local_path:
            continue
        if spec.task.scratch_volumes and mount.kind == "volume" and not mount.source:
            continue
        source = expand(mount.source, slot_values(app, spec.name, slot), spec.labels)
        if "{{" in source:
            continue  # Named after the task or its node, so no later task could find it.
        if mount.kind == "volume":
            name = source or anonymous_name(app, spec.name, slot, mount.target)
        elif mount.kind == "project":
            name = f"{app}:{source}"
        else:
            name = f"{app}_{spec.name}_{slot}:{source}"
        found.append(Data(name, mount))
    return found


def is_folder(name: str) -> bool:
    """Whether a data name stands for a project folder or a bind, which no engine lists."""
    return ":" in name
