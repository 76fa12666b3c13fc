"""What in a spec amounts to root on a node, or lets a task push others' work aside."""

from collections.abc import Iterator

from orlop.model.container import ContainerOptions
from orlop.model.spec import Mount, ServiceSpec, TaskSpec

# Every other option is a power, so that one added later is refused until somebody has thought about it.
_HARMLESS_OPTIONS = {
    *("blkio_config", "cap_drop", "container_name", "cpu_period", "cpu_quota", "cpu_shares", "cpuset"),
    *("dns", "dns_opt", "dns_search", "domainname", "expose", "extra_hosts", "gpu_capabilities"),
    *("group_add", "init", "log_options", "mac_address", "mem_swappiness", "memswap_limit", "read_only"),
    *("shm_size", "stdin_open", "storage_opt", "sysctls", "tmpfs", "tty", "ulimits"),
}
_HARMLESS_VALUES = {
    "cgroup": ("private",),
    "ipc": ("none", "private", "shareable"),
    "log_driver": ("json-file", "local", "none"),
    "security_opt": ("no-new-privileges", "no-new-privileges:true", "no-new-privileges=true"),
}
_NODES_NETWORKS = ("host", "bridge", "podman", "docker_gwbridge", "ingress", "00-orlop")
_CONTAINED_DRIVERS = ("docker", "vm")
_NO_OPTIONS = ContainerOptions()


def powers(spec: ServiceSpec) -> list[str]:
    """Each is named as it stands in a Compose file."""
    task = spec.task
    found = [*_option_powers(task.container), *_network_powers(task), *filter(None, map(_reach, task.mounts))]
    if task.driver not in _CONTAINED_DRIVERS:
        found.append(f"the {task.driver} driver")
    if any(hook.privileged for hook in (*task.post_start, *task.pre_stop)):
        found.append("a privileged post_start or pre_stop")
    # The node fetches it, from wherever the node can reach, and the guest can read the answer.
    if task.guest and any(asset.is_url for asset in task.guest.assets.values()):
        found.append("a guest's image from a URL")
    if spec.placement.priority > 0:
        found.append("a priority above 0")
    return found


def _option_powers(options: ContainerOptions) -> Iterator[str]:
    for name in options.__struct_fields__:
        value = getattr(options, name)
        if name in _HARMLESS_OPTIONS or value == getattr(_NO_OPTIONS, name):
            continue
        if not all(_is_harmless(name, item) for item in (value if isinstance(value, tuple) else (value,))):
            yield name


def _is_harmless(name: str, value: object) -> bool:
    if name in ("ipc", "pid", "volumes_from") and str(value).startswith("service:"):
        return True  # A service of the same app, which has been judged in its own right.
    if name == "oom_score_adj":
        return isinstance(value, int) and value > 0
    return value in _HARMLESS_VALUES.get(name, ())


def _network_powers(task: TaskSpec) -> Iterator[str]:
    if task.network_mode not in ("", "none") and not task.network_mode.startswith("service:"):
        yield f"network_mode {task.network_mode}"
    for network in task.networks:
        if network.driver not in ("", "bridge", "overlay") or network.driver_options:
            yield f"the driver settings of network {network.name}"
        elif network.external and network.name in _NODES_NETWORKS:
            yield f"the node's network {network.name}"


def _reach(mount: Mount) -> str:
    if mount.kind == "bind" or mount.local_path:
        return f"the bind mount of {mount.local_path or mount.source}"
    # The options of the plain local driver can mount any of the node's folders or disks.
    if mount.driver not in ("", "local") or mount.driver_options:
        return f"the driver settings of volume {mount.source}"
    if mount.propagation not in ("", "private", "rprivate"):
        return f"the propagation of {mount.target}"
    return ""
