"""What the user asks for. A spec is stored as given, and a field left at its default is not stored."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from orlop.model.container import ContainerOptions
from orlop.model.guest import Guest


class Spec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Mode(StrEnum):
    REPLICATED = "replicated"
    GLOBAL = "global"
    REPLICATED_JOB = "replicated-job"
    GLOBAL_JOB = "global-job"

    def __init__(self, value: str) -> None:
        self.is_job = value.endswith("-job")
        self.is_global = value.startswith("global")


class Port(Spec, frozen=True):
    target: int
    published: int = 0  # 0 lets the node choose.
    published_end: int = 0  # Above 0, the node chooses from published..published_end.
    protocol: Literal["tcp", "udp", "sctp"] = "tcp"
    mode: Literal["ingress", "host"] = "ingress"
    host_ip: str = ""

    @property
    def balanced(self) -> bool:
        """Answers on every node. The task itself then listens on a port that its node chooses."""
        return self.mode == "ingress" and self.published > 0 and not self.published_end

    @property
    def fixed(self) -> bool:
        """Takes exactly `published` on the task's node."""
        return self.mode == "host" and self.published > 0 and not self.published_end


class Mount(Spec, frozen=True):
    """Storage seen at `target`. What `source` holds depends on the kind.

    volume: the engine's name for it, as Compose gives it. Empty means anonymous, and each slot gets its own.
    bind: an absolute path, which must exist on the node.
    project: a path relative to the project, shipped as `blob` or, on the local cluster, at `local_path`.
    tmpfs: nothing.
    """

    kind: Literal["volume", "bind", "project", "tmpfs"]
    target: str
    source: str = ""
    read_only: bool = False
    shared: bool = False  # The same data is there on every node, as with NFS, so it pins nothing.
    external: bool = False
    driver: str = ""
    driver_options: dict[str, str] = {}
    labels: dict[str, str] = {}
    no_copy: bool = False
    subpath: str = ""
    propagation: str = ""
    selinux: str = ""
    blob: str = ""  # The SHA-256 of a tar whose one top-level entry, "root", is the file or folder.
    local_path: str = ""
    live: bool = False  # Another mount in the app writes this project folder, and this one must see that.
    tmpfs_bytes: int = 0
    tmpfs_mode: int | None = None
    disk_bytes: int = 0  # The size of a volume that is a guest's disk. 0 is the usual one.


class File(Spec, frozen=True):
    """A config or secret. `content` is a key of `Deployment.contents`; the server swaps it for a keyed
    digest, so that new content makes a new revision."""

    name: str
    target: str
    content: str
    secret: bool = False
    uid: int = 0
    gid: int = 0
    mode: int = 0o444


class Network(Spec, frozen=True):
    """One network that a task is on, under the name Compose gives it, such as `shop_default`."""

    name: str
    aliases: tuple[str, ...] = ()  # Besides the service's name.
    external: bool = False
    internal: bool = False
    ipv6: bool = False
    driver: str = ""
    driver_options: dict[str, str] = {}
    labels: dict[str, str] = {}
    subnets: tuple[dict[str, str], ...] = ()  # Each with subnet, and maybe gateway and ip_range.
    ipv4_address: str = ""
    ipv6_address: str = ""
    mac_address: str = ""


class HealthCheck(Spec, frozen=True):
    """Kind `image` is the image's own check, if it has one. A setting left None comes from the image, or
    else is Docker's default."""

    kind: Literal["image", "none", "command", "http", "tcp"] = "image"
    command: tuple[str, ...] = ()  # An argv; a shell line is ("/bin/sh", "-c", line).
    port: int = 0  # A target port. 0 is the first of `ports`.
    path: str = "/"
    interval_s: float | None = None
    timeout_s: float | None = None
    retries: int | None = None
    start_period_s: float | None = None
    start_interval_s: float | None = None


class Limits(Spec, frozen=True):
    """Enforced on the node. 0 is no limit."""

    cpu: float = 0
    memory_bytes: int = 0
    pids: int = 0


class Hook(Spec, frozen=True):
    """A command run inside the task: Compose's `post_start` and `pre_stop`."""

    command: tuple[str, ...]
    user: str = ""
    working_dir: str = ""
    environment: dict[str, str] = {}
    privileged: bool = False


class TaskSpec(Spec, frozen=True):
    """All that a running task embodies. A change to any of it replaces the task."""

    driver: str = "docker"
    image: str = ""
    image_blob: str = ""  # The SHA-256 of a saved image, for one that is in no registry.
    pull: Literal["missing", "always", "never"] = "missing"
    platform: str = ""
    command: tuple[str, ...] | None = None
    entrypoint: tuple[str, ...] | None = None
    environment: dict[str, str] = {}
    working_dir: str = ""
    user: str = ""
    hostname: str = ""
    labels: dict[str, str] = {}
    ports: tuple[Port, ...] = ()
    mounts: tuple[Mount, ...] = ()
    scratch_volumes: bool = False  # Anonymous volumes, and the image's own, go with the container.
    files: tuple[File, ...] = ()
    networks: tuple[Network, ...] = ()
    network_mode: str = ""  # In place of networks: host, none, bridge, service:NAME or container:NAME.
    reservations: dict[str, float] = {}  # cpu in cores, memory in bytes, gpu in devices, or any other name.
    limits: Limits = field(default_factory=Limits)
    health: HealthCheck = field(default_factory=HealthCheck)
    stop_signal: str = ""
    stop_grace_s: float = 10
    post_start: tuple[Hook, ...] = ()
    pre_stop: tuple[Hook, ...] = ()
    container: ContainerOptions = field(default_factory=ContainerOptions)
    guest: Guest | None = None

    @property
    def blobs(self) -> list[str]:
        """All that its node must fetch from the server."""
        parts = (*self.mounts, *(self.guest.assets.values() if self.guest else ()))
        return [blob for blob in (self.image_blob, *(part.blob for part in parts)) if blob]

    def allotted(self, resource: str) -> float:
        """Of cpu or memory: its reservation, or else its limit."""
        limit = self.limits.cpu if resource == "cpu" else self.limits.memory_bytes
        return self.reservations.get(resource) or limit


class RestartPolicy(Spec, frozen=True):
    condition: Literal["any", "on-failure", "no"] = "any"
    delay_s: float = 0  # The least wait. Repeated failures back off beyond it.
    max_attempts: int | None = None  # Restarts allowed.
    window_s: float = 0  # A run this long wins the allowance back. 0: it is never won back.


class UpdatePolicy(Spec, frozen=True):
    parallelism: int = 1  # Also the disruption budget of drains and other moves. 0 is all at once.
    delay_s: float = 0
    monitor_s: float | None = None
    failure_action: Literal["pause", "continue", "rollback"] = "pause"
    max_failure_ratio: float = 0
    order: Literal["start-first", "stop-first"] | None = None  # None: start-first, unless never-twice.


class PlacementSpec(Spec, frozen=True):
    strategy: str = ""  # Empty: the pool's.
    constraints: tuple[str, ...] = ()
    spread: tuple[str, ...] = ()  # Label keys, outermost first.
    infer_domains: bool = False
    max_per_node: int = 0
    pools: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # An allow-list.
    target: str = ""
    target_fallback: bool = False
    affinity: tuple[str, ...] = ()  # Services of this app, or APP/SERVICE, that must be on the node.
    anti_affinity: tuple[str, ...] = ()
    priority: int = 0
    preemptible: bool | None = None  # None: yes, unless never-twice.
    gang: str = ""  # An app's services that name one gang start all together or not at all.


class Dependency(Spec, frozen=True):
    service: str
    condition: Literal["started", "healthy", "completed"] = "started"
    required: bool = True
    restart: bool = False


class Schedule(Spec, frozen=True):
    cron: str
    time_zone: str = "UTC"
    overlap: Literal["skip", "queue", "replace", "allow"] = "skip"


class Autoscale(Spec, frozen=True):
    max_replicas: int
    min_replicas: int = 1
    # For cpu, memory or both, the mean use to aim at, as a fraction of what a task is allotted.
    targets: dict[str, float] = {}
    window_s: float = 300  # It shrinks only to the most that it has wanted in this time.


class ServiceSpec(Spec, frozen=True):
    name: str
    task: TaskSpec
    mode: Mode = Mode.REPLICATED
    replicas: int = 1
    restart: RestartPolicy = field(default_factory=RestartPolicy)
    update: UpdatePolicy = field(default_factory=UpdatePolicy)
    rollback: UpdatePolicy = field(default_factory=UpdatePolicy)
    placement: PlacementSpec = field(default_factory=PlacementSpec)
    depends_on: tuple[Dependency, ...] = ()
    labels: dict[str, str] = {}
    never_twice: bool = False  # Jobs, guests and slots with data are never-twice without asking.
    endpoint_mode: Literal["vip", "dnsrr"] = "vip"
    schedule: Schedule | None = None
    max_concurrent: int = 0  # Of a job's tasks. 0 is all.
    time_limit_s: float = 0
    autoscale: Autoscale | None = None


class AppSpec(Spec, frozen=True):
    name: str
    services: tuple[ServiceSpec, ...]


class RegistryLogin(Spec, frozen=True):
    username: str = ""
    password: str = ""
    identity_token: str = ""


class Deployment(Spec, frozen=True):
    """An app as it is submitted, with what must not be stored in the clear."""

    app: AppSpec
    contents: dict[str, bytes] = {}
    logins: dict[str, RegistryLogin] = {}  # By image.
    keep: tuple[str, ...] = ()  # Services that the app's file has but leaves out, such as by profile.
