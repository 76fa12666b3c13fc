"""Settings that only a container engine understands, under their Compose names."""

from msgspec import Struct


class _Options(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Device(_Options, frozen=True):
    source: str  # A path, or a CDI name such as vendor.com/device=all.
    target: str = ""
    permissions: str = "rwm"


class DeviceRequest(_Options, frozen=True):
    """Devices handed over as asked. GPUs that are counted are the reservation `gpu` instead."""

    driver: str = ""
    count: int = 0  # -1 is all.
    device_ids: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    options: dict[str, str] = {}


class BlockIo(_Options, frozen=True):
    weight: int = 0
    # Each maps a device's path to a weight or rate.
    weight_device: dict[str, int] = {}
    device_read_bps: dict[str, int] = {}
    device_write_bps: dict[str, int] = {}
    device_read_iops: dict[str, int] = {}
    device_write_iops: dict[str, int] = {}


class ContainerOptions(_Options, frozen=True):
    annotations: dict[str, str] = {}
    blkio_config: BlockIo | None = None
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    cgroup: str = ""
    cgroup_parent: str = ""
    container_name: str = ""
    cpu_period: int = 0  # This and the next three are in microseconds.
    cpu_quota: int = 0
    cpu_rt_period: int = 0
    cpu_rt_runtime: int = 0
    cpu_shares: int = 0
    cpuset: str = ""
    device_cgroup_rules: tuple[str, ...] = ()
    device_requests: tuple[DeviceRequest, ...] = ()
    devices: tuple[Device, ...] = ()
    dns: tuple[str, ...] = ()
    dns_opt: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    domainname: str = ""
    expose: tuple[str, ...] = ()  # Such as 80/tcp.
    external_links: tuple[str, ...] = ()
    extra_hosts: tuple[str, ...] = ()  # NAME:ADDRESS
    gpu_capabilities: tuple[str, ...] = ()  # Of reserved GPUs. Empty is ("gpu",).
    group_add: tuple[str, ...] = ()
    init: bool | None = None
    ipc: str = ""  # This and pid may be service:NAME.
    isolation: str = ""
    log_driver: str = ""
    log_options: dict[str, str] = {}
    mac_address: str = ""
    mem_swappiness: int | None = None
    memswap_limit: int = 0
    oom_kill_disable: bool = False
    oom_score_adj: int = 0
    pid: str = ""
    privileged: bool = False
    read_only: bool = False
    runtime: str = ""
    security_opt: tuple[str, ...] = ()
    shm_size: int = 0
    stdin_open: bool = False
    storage_opt: dict[str, str] = {}
    sysctls: dict[str, str] = {}
    tmpfs: dict[str, str] = {}  # Path to mount options.
    tty: bool = False
    ulimits: dict[str, tuple[int, int]] = {}  # Soft and hard.
    userns_mode: str = ""
    uts: str = ""
    volumes_from: tuple[str, ...] = ()  # service:NAME or container:NAME, and maybe :ro or :rw.
