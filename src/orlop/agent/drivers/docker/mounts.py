"""A task's mounts, as the engine takes them."""

import os
import posixpath
from collections.abc import Iterable

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.docker.api import Api, Json
from orlop.agent.drivers.docker.images import Image
from orlop.agent.drivers.docker.peers import Peer, split_access
from orlop.model.errors import CouldNotStart
from orlop.model.spec import Mount, TaskSpec
from orlop.model.volumes import anonymous_name


def check(api: Api, spec: TaskSpec) -> None:
    for mount in spec.mounts:
        if mount.kind == "bind" and api.address.socket and _is_absent(mount.source):
            raise CouldNotStart(
                f"{mount.source}, to be mounted at {mount.target}, is not on the node",
                "Create it there, or keep the service to nodes that have it",
            )
        # An older engine would mount the whole volume, and the task would write in the wrong place.
        if mount.subpath and (api.podman or api.version < (1, 45)):
            raise CouldNotStart(
                f"this engine cannot mount a `subpath` at {mount.target}", "That takes Docker 26 or later"
            )


def for_image(launch: Launch, image: Image, peers: dict[str, Peer]) -> list[Mount]:
    """Named volumes for the image's VOLUMEs. The engine's own would not pass to the next container."""
    spec = launch.spec
    if spec.scratch_volumes:
        return []
    covered = {*(mount.target for mount in spec.mounts), *spec.container.tmpfs}
    for entry in spec.container.volumes_from:
        covered |= peers[split_access(entry)[0]].mounted
    covered = set(map(posixpath.normpath, covered))
    return [
        Mount("volume", target, anonymous_name(launch.app, launch.service, launch.slot, target))
        for target in image.volumes
        if target not in covered
    ]


def host_config(mounts: Iterable[Mount], tmpfs: dict[str, str]) -> Json:
    config: Json = {"Mounts": [], "Binds": [], "Tmpfs": dict(tmpfs)}
    for mount in mounts:
        if mount.kind == "tmpfs":
            config["Tmpfs"][mount.target] = _tmpfs_options(mount)
        elif mount.selinux:
            config["Binds"].append(_relabelled(mount))
        else:
            config["Mounts"].append(_mount(mount))
    return config


def _mount(mount: Mount) -> Json:
    result: Json = {"Type": mount.kind, "Source": mount.source, "Target": mount.target}
    if mount.read_only:
        result["ReadOnly"] = True
    if mount.kind == "bind" and mount.propagation:
        result["BindOptions"] = {"Propagation": mount.propagation}
    if mount.kind == "volume" and (mount.no_copy or mount.subpath):
        result["VolumeOptions"] = {"NoCopy": mount.no_copy, "Subpath": mount.subpath}
    return result


def _relabelled(mount: Mount) -> str:
    """Only the older form can relabel. It would also create a missing source, but `check` comes first."""
    if ":" in mount.source + mount.target:
        raise CouldNotStart(f"the mount at {mount.target} cannot have both `selinux` and a colon in a path")
    options = ["ro" if mount.read_only else "rw", mount.selinux, mount.propagation]
    return f"{mount.source}:{mount.target}:{','.join(filter(None, options))}"


def _tmpfs_options(mount: Mount) -> str:
    options = ["ro" if mount.read_only else "rw"]
    if mount.tmpfs_bytes:
        options.append(f"size={mount.tmpfs_bytes}")
    if mount.tmpfs_mode is not None:
        options.append(f"mode={mount.tmpfs_mode:o}")
    return ",".join(options)


def _is_absent(path: str) -> bool:
    try:
        os.stat(path)
    except PermissionError:
        return False  # The engine can see more than we can, and judges for itself.
    except (OSError, ValueError):
        return True
    return False
