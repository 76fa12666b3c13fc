"""The bodies of `/v1`, which are also the fields of `--json`. All of this is public: add, never change."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from orlop.model.network import NetworkMode
from orlop.model.node import NodeFacts, Stranger
from orlop.model.scaling import Scaling
from orlop.model.spec import Deployment


class View(Struct, frozen=True):
    pass


class Body(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class ClusterView(View, frozen=True):
    id: str
    version: str
    local: bool
    nodes: int


class Address(View, frozen=True):
    target: int
    protocol: str
    address: str


class TaskView(View, frozen=True):
    id: str
    app: str
    service: str
    slot: int
    node: str | None
    state: str
    health: str
    revision: int
    attempt: int
    address: str | None  # The first of `addresses`.
    addresses: list[Address]
    gpus: list[int]
    exit_code: int | None
    failure: str
    message: str
    since: float
    pid: int | UnsetType = UNSET
    moving_to: str | UnsetType = UNSET  # The node that is to have its successor.
    ip: str | UnsetType = UNSET  # Its own address on the cluster's network.


ServiceState = Literal[
    "starting",
    "updating",
    "waiting",
    "rolling-back",
    "stopping",
    "removing",
    "ready",
    "degraded",
    "completed",
    "scheduled",
    "paused",
    "suspended",
    "stopped",
    "failed",
    "rolled-back",
]


class ServiceView(View, frozen=True):
    app: str
    name: str
    mode: str
    image: str
    revision: int
    state: ServiceState
    settled: bool  # The last deploy, scale or stop has run its course, well or badly.
    replicas: int
    pending: int
    running: int
    ready: int
    completed: int
    failed: int
    outdated: int
    ports: list[str]
    message: str
    last_output: str
    one_off: bool
    owner: str


class AppView(View, frozen=True):
    name: str
    version: int  # Pass it as `after` to wait for a change.
    services: list[ServiceView]


class RevisionView(View, frozen=True):
    number: int
    created_at: float
    author: str
    image: str
    note: str
    current: bool


class ServiceDetail(View, frozen=True):
    service: ServiceView
    spec: dict[str, Any]
    revisions: list[RevisionView]
    tasks: list[TaskView]


class NodeNetwork(View, frozen=True):
    state: str  # joined, joining, off (it takes no task that needs the network) or unused.
    mode: str
    encrypted: bool
    subnet: str
    problem: str


class NetworkView(View, frozen=True):
    mode: str
    encrypted: bool
    range: str
    node_prefix: int
    port: int
    mtu: int
    allow_public: bool
    publish_on: list[str]
    subnets: dict[str, str]  # By node.
    addresses: dict[str, str]  # By APP/SERVICE, and for guests by APP/SERVICE/SLOT.


class Check(View, frozen=True):
    """One finding of `orlop doctor`."""

    subject: str
    verdict: Literal["ok", "warning", "fault"]
    message: str
    remedy: str = ""


class Diagnosis(View, frozen=True):
    node: str  # Empty for what concerns the cluster as a whole.
    checks: list[Check]


class NodeView(View, frozen=True):
    name: str
    state: str
    availability: str
    problem: str
    pool: str
    role: str
    address: str
    platform: str
    labels: dict[str, str]
    drivers: list[str]
    resources: dict[str, float]
    reserved: dict[str, float]
    reserved_for: list[str]
    tasks: int
    strangers: list[Stranger]
    version: str
    network: NodeNetwork
    connected: bool = False  # Its agent has a stream to the server at this moment.


class DrainView(View, frozen=True):
    node: str
    moving: list[TaskView]
    jobs: list[TaskView]
    pinned: list[TaskView]
    stuck: dict[str, str]  # Why a service's tasks cannot move yet.


class PoolView(View, frozen=True):
    name: str
    strategy: str
    overcommit: dict[str, float]
    exclusive: bool
    default_reservation: dict[str, float]
    ceiling: dict[str, float]
    nodes: int
    allow_privileged: bool = False
    rebalance: bool = False
    provider: str = ""


class MoveView(View, frozen=True):
    task: str
    app: str
    service: str
    slot: int
    from_node: str
    node: str
    reason: str


class VolumeView(View, frozen=True):
    name: str
    node: str
    app: str
    state: Literal["pinned", "in-use", "found", "forgotten"]
    used_by: str


class EventView(View, frozen=True):
    id: str
    time: float
    kind: str
    message: str
    app: str
    service: str
    task: str
    node: str
    author: str


class LogLine(View, frozen=True):
    time: float
    service: str
    slot: int
    task: str
    node: str
    stream: Literal["stdout", "stderr", "notice"]  # A notice is Orlop's own word about the logs.
    text: str  # With its line feed, where it had one.


class Placed(View, frozen=True):
    task: TaskView
    reason: str


class Why(View, frozen=True):
    subject: str
    summary: str
    details: list[str]
    tasks: list[Placed]
    waiting: dict[str, Any] | None = None  # The placement engine's explanation.


class Step(View, frozen=True):
    action: Literal["start", "stop", "replace", "move", "preempt", "wait"]
    app: str
    service: str
    slot: int
    node: str | None
    from_node: str | None
    reason: str


class Changes(View, frozen=True):
    """What a deploy did, or would do."""

    app: str
    services: dict[str, str]  # created, updated, scaled, unchanged, stopped, started or removed.
    revisions: dict[str, int]
    notes: list[str]
    steps: list[Step] = []  # In a plan only.


class RunView(View, frozen=True):
    version: int
    task: TaskView
    no_room: str  # Why no node takes it, unless room is being made.


class NewToken(View, frozen=True):
    token: str
    expires_at: float


class Problem(View, frozen=True):
    """The body of every answer that is not a success."""

    code: str
    message: str
    hint: str


class DeployRequest(Body, frozen=True):
    deployment: Deployment
    remove_orphans: bool = False
    check: bool = False  # First have nodes fetch the images and try the ports, and refuse if they cannot.


class RunRequest(Body, frozen=True):
    deployment: Deployment  # With one service, which becomes the task.
    queue: bool = False  # It may outlive its caller from the start.


class ScaleRequest(Body, frozen=True):
    replicas: dict[str, int]


class ServicesRequest(Body, frozen=True):
    services: tuple[str, ...] = ()  # Empty is all.


class RollbackRequest(Body, frozen=True):
    revision: int | None = None


class NodeChange(Body, frozen=True):
    availability: Literal["active", "cordoned", "draining"] | None = None
    stop_pinned: bool = False
    labels: dict[str, str | None] = {}  # None removes one.
    reserved_for: tuple[str, ...] | None = None
    pool: str | None = None


class PoolChange(Body, frozen=True):
    strategy: str | None = None
    overcommit: dict[str, float] | None = None
    exclusive: bool | None = None
    default_reservation: dict[str, float] | None = None
    ceiling: dict[str, float] | None = None
    allow_privileged: bool | None = None
    rebalance: bool | None = None
    scaling: Scaling | UnsetType | None = UNSET  # None takes the provider away.


class RebalanceRequest(Body, frozen=True):
    pool: str = ""
    app: str = ""
    labels: dict[str, str] = {}
    dry_run: bool = False


class NetworkChange(Body, frozen=True):
    mode: NetworkMode | None = None
    range: str | None = None
    node_prefix: int | None = None
    port: int | None = None
    mtu: int | None = None
    allow_public: bool | None = None
    publish_on: tuple[str, ...] | None = None


class DiscoveryTokenRequest(Body, frozen=True):
    ttl_s: float = 0


class JoinTokenRequest(Body, frozen=True):
    pool: str = "default"
    role: Literal["", "manager", "worker"] = ""
    ttl_s: float = 86400


class ExecRequest(Body, frozen=True):
    command: tuple[str, ...]
    tty: bool = False
    stdin: bool = False
    user: str = ""
    working_dir: str = ""
    environment: dict[str, str] = {}
    size: tuple[int, int] | None = None  # Rows and columns.


class JoinRequest(Body, frozen=True):
    name: str
    token_hash: str  # Of a secret that the agent made, and keeps to itself until it connects.
    facts: NodeFacts
