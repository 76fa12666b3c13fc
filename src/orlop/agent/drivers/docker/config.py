"""A task as a request to create a container. Nothing here talks to the engine."""

import math
from dataclasses import dataclass

import msgspec

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.docker import marks, mounts, ports
from orlop.agent.drivers.docker.api import Json, Version
from orlop.agent.drivers.docker.container import Record
from orlop.agent.drivers.docker.images import Image, tagged
from orlop.agent.drivers.docker.networks import Attachment, network_mode
from orlop.agent.drivers.docker.peers import Peer, split_access
from orlop.model.container import BlockIo, ContainerOptions
from orlop.model.network import cluster_networks
from orlop.model.spec import Mount, Port, TaskSpec

_LEAST_MEMORY_BYTES = 6 * 2**20
_ROTATION = {"max-size": "10m", "max-file": "3"}
_UNMASKED = ("systempaths=unconfined", "systempaths:unconfined")

# The options that the engine takes as they are, and its names for them.
_AS_GIVEN = {
    "annotations": "Annotations",
    "cap_add": "CapAdd",
    "cap_drop": "CapDrop",
    "cgroup": "CgroupnsMode",
    "cgroup_parent": "CgroupParent",
    "cpu_period": "CpuPeriod",
    "cpu_quota": "CpuQuota",
    "cpu_rt_period": "CpuRealtimePeriod",
    "cpu_rt_runtime": "CpuRealtimeRuntime",
    "cpu_shares": "CpuShares",
    "cpuset": "CpusetCpus",
    "device_cgroup_rules": "DeviceCgroupRules",
    "dns": "Dns",
    "dns_opt": "DnsOptions",
    "dns_search": "DnsSearch",
    "extra_hosts": "ExtraHosts",
    "group_add": "GroupAdd",
    "init": "Init",
    "isolation": "Isolation",
    "mem_swappiness": "MemorySwappiness",
    "memswap_limit": "MemorySwap",
    "oom_kill_disable": "OomKillDisable",
    "oom_score_adj": "OomScoreAdj",
    "privileged": "Privileged",
    "read_only": "ReadonlyRootfs",
    "runtime": "Runtime",
    "shm_size": "ShmSize",
    "storage_opt": "StorageOpt",
    "sysctls": "Sysctls",
    "userns_mode": "UsernsMode",
    "uts": "UTSMode",
}

# What Podman's Docker-compatible API accepts and then drops, in version 4.3 at least.
_DROPPED_BY_PODMAN = ("cgroup", "device_requests", "domainname", "external_links", "runtime")


@dataclass(frozen=True)
class Dialect:
    version: Version
    podman: bool
    cpus: int

    @property
    def has_several_networks(self) -> bool:
        """At creation, and each with a hardware address of its own."""
        return self.version >= (1, 44)


@dataclass(frozen=True)
class Parts:
    """What the engine holds for a container, found or made beforehand."""

    image: Image
    attachments: list[Attachment]
    peers: dict[str, Peer]
    ties: tuple[str, ...]
    ports: tuple[Port, ...]
    image_volumes: list[Mount]
    files: list[Mount]


def creation(owner: str, launch: Launch, parts: Parts, dialect: Dialect) -> Json:
    spec, options = launch.spec, launch.spec.container
    record = Record(
        ports=parts.ports,
        networks=tuple(attachment.name for attachment in parts.attachments),
        ties=parts.ties,
        image_health=parts.image.health,
        image_volumes=tuple(mount.source for mount in parts.image_volumes),
        warnings=(*_unhonoured(spec, dialect), *_local_only(launch)),
    )
    labels = {
        **spec.labels,
        **marks.labels(owner, launch),
        marks.RECORD: msgspec.json.encode(record).decode(),
    }
    published = () if network_mode(spec) == "host" else parts.ports
    return {
        "Image": tagged(spec.image),
        **_program(spec, parts.image, dialect),
        "Env": [f"{name}={value}" for name, value in spec.environment.items()],
        "WorkingDir": spec.working_dir,
        "User": spec.user,
        "Hostname": spec.hostname,
        "Domainname": options.domainname,
        "Labels": labels,
        "Tty": options.tty,
        "OpenStdin": options.stdin_open,
        "StopSignal": spec.stop_signal,
        "StopTimeout": math.ceil(spec.stop_grace_s),  # For when the engine itself shuts down.
        "Healthcheck": {"Test": ["NONE"]},
        "ExposedPorts": {key: {} for key in (*_exposed(options), *map(ports.key, published))},
        **_networking(options, parts.attachments, dialect),
        "HostConfig": {
            **_as_given(options),
            **_resources(spec, dialect),
            **_devices(launch, dialect),
            **_sharing(spec, parts),
            **_security(options),
            **mounts.host_config([*spec.mounts, *parts.image_volumes, *parts.files], options.tmpfs),
            "PortBindings": ports.bindings(published),
            "LogConfig": _logging(options),
            "RestartPolicy": {"Name": "no"},
        },
    }


def _program(spec: TaskSpec, image: Image, dialect: Dialect) -> Json:
    entrypoint = spec.entrypoint
    if entrypoint is None and spec.command == ():
        entrypoint = image.entrypoint  # The only way to be rid of the image's command is to name this.
    if entrypoint == () and dialect.podman:
        entrypoint = ("",)
    return {"Entrypoint": entrypoint, "Cmd": spec.command}


def _exposed(options: ContainerOptions) -> list[str]:
    keys = []
    for entry in options.expose:
        numbers, _, protocol = entry.partition("/")
        first, _, last = numbers.partition("-")
        each = (
            range(int(first), min(int(last), 65535) + 1)
            if first.isdecimal() and last.isdecimal()
            else [numbers]
        )
        keys += [f"{number}/{protocol or 'tcp'}" for number in each]
    return keys


def _networking(options: ContainerOptions, attachments: list[Attachment], dialect: Dialect) -> Json:
    joined = attachments if dialect.has_several_networks else attachments[:1]
    endpoints = {attachment.name: dict(attachment.settings) for attachment in joined}
    result: Json = {"NetworkingConfig": {"EndpointsConfig": endpoints}}
    first = next(iter(endpoints.values()), {})
    if address := first.get("MacAddress") or options.mac_address:
        by_network = first and (dialect.podman or dialect.has_several_networks)
        (first if by_network else result)["MacAddress"] = address
    return result


def _as_given(options: ContainerOptions) -> Json:
    given = msgspec.to_builtins(options)  # It leaves out what is at its default.
    return {theirs: given[ours] for ours, theirs in _AS_GIVEN.items() if ours in given}


def _resources(spec: TaskSpec, dialect: Dialect) -> Json:
    limits, options = spec.limits, spec.container
    reserved = int(spec.reservations.get("memory", 0))
    reserved = min(reserved, limits.memory_bytes or reserved)
    result = {
        # Docker refuses a limit above the machine's CPUs, though the machine keeps to it anyway.
        "NanoCpus": round(min(limits.cpu, dialect.cpus or limits.cpu) * 1e9),
        "Memory": limits.memory_bytes,
        "MemoryReservation": reserved if reserved >= _LEAST_MEMORY_BYTES else 0,
        "PidsLimit": limits.pids,
        "Ulimits": [
            {"Name": name, "Soft": soft, "Hard": hard} for name, (soft, hard) in options.ulimits.items()
        ],
        **(_block_io(options.blkio_config) if options.blkio_config else {}),
    }
    return {key: value for key, value in result.items() if value}


def _block_io(settings: BlockIo) -> Json:
    def by_path(values: dict[str, int], field: str = "Rate") -> list[Json]:
        return [{"Path": path, field: value} for path, value in values.items()]

    return {
        "BlkioWeight": settings.weight,
        "BlkioWeightDevice": by_path(settings.weight_device, "Weight"),
        "BlkioDeviceReadBps": by_path(settings.device_read_bps),
        "BlkioDeviceWriteBps": by_path(settings.device_write_bps),
        "BlkioDeviceReadIOps": by_path(settings.device_read_iops),
        "BlkioDeviceWriteIOps": by_path(settings.device_write_iops),
    }


def _devices(launch: Launch, dialect: Dialect) -> Json:
    options = launch.spec.container
    devices = [
        {
            "PathOnHost": each.source,
            "PathInContainer": each.target or each.source,
            "CgroupPermissions": each.permissions,
        }
        for each in options.devices
        if each.source.startswith("/")
    ]
    named = [each.source for each in options.devices if not each.source.startswith("/")]
    if dialect.podman:
        named += [f"nvidia.com/gpu={gpu}" for gpu in launch.gpus]
        return {"Devices": devices + [{"PathOnHost": name} for name in named]}
    requests: list[Json] = [
        {
            "Driver": each.driver,
            "Count": each.count,
            "DeviceIDs": each.device_ids,
            "Capabilities": [each.capabilities],
            "Options": each.options,
        }
        for each in options.device_requests
    ]
    if named:
        requests.append({"Driver": "cdi", "DeviceIDs": named})
    if launch.gpus:
        requests.append(
            {"DeviceIDs": launch.gpus, "Capabilities": [sorted({"gpu", *options.gpu_capabilities})]}
        )
    return {"Devices": devices, "DeviceRequests": requests}


def _sharing(spec: TaskSpec, parts: Parts) -> Json:
    def resolved(mode: str) -> str:
        return f"container:{parts.peers[mode].id}" if mode in parts.peers else mode

    options = spec.container
    sources = map(split_access, options.volumes_from)
    return {
        "NetworkMode": parts.attachments[0].name
        if parts.attachments
        else resolved(network_mode(spec)) or "bridge",
        "Links": None if parts.attachments else options.external_links,
        "IpcMode": resolved(options.ipc),
        "PidMode": resolved(options.pid),
        "VolumesFrom": [f"{parts.peers[reference].id}:{access}" for reference, access in sources],
    }


def _security(options: ContainerOptions) -> Json:
    result: Json = {"SecurityOpt": [each for each in options.security_opt if each not in _UNMASKED]}
    if set(options.security_opt) & set(_UNMASKED):  # The engine leaves this one to its clients.
        result |= {"MaskedPaths": [], "ReadonlyPaths": []}
    return result


def _logging(options: ContainerOptions) -> Json:
    driver = options.log_driver or "json-file"
    defaults = _ROTATION if driver == "json-file" else {}
    return {"Type": driver, "Config": {**defaults, **options.log_options}}


def _unhonoured(spec: TaskSpec, dialect: Dialect) -> list[str]:
    """An engine ignores in silence the fields that it does not know."""
    given = msgspec.to_builtins(spec.container)
    warnings = []
    if dialect.podman:
        warnings += [f"Podman may ignore `{name}`" for name in _DROPPED_BY_PODMAN if name in given]
        if "mac_address" in given and (network_mode(spec) or not spec.networks):
            warnings.append("Podman ignores `mac_address` on its default network")
    if "annotations" in given and dialect.version < (1, 43):
        warnings.append("this engine is too old for `annotations`")
    if not dialect.has_several_networks and any(network.mac_address for network in spec.networks[1:]):
        warnings.append("this engine ignores `mac_address` on all networks but the first")
    return warnings


def _local_only(launch: Launch) -> list[str]:
    """What the cluster's network leaves to the engine's."""
    warnings = []
    for network in cluster_networks(launch.spec) if launch.address else ():
        if network.subnets or network.ipv6 or network.ipv4_address:
            warnings.append(f"IPv6 and the fixed addresses of {network.name} reach only this node's tasks")
        elif network.driver_options:
            warnings.append(f"the cluster's network ignores the `driver_opts` of {network.name}")
    return warnings
