"""What the store holds. A field added here needs a default, so that older records still load."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from orlop.model.costs import CostPoint
from orlop.model.hooks import HookEvent, HookSpec, HookTask
from orlop.model.network import NetworkSettings
from orlop.model.node import NodeFacts, Stranger
from orlop.model.scaling import Scaling
from orlop.model.spec import ServiceSpec
from orlop.model.status import FINISHED, Desired, Freeze, TaskState, TaskStatus

DEFAULT_POOL = "default"
NETWORK_ID = "network"


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Record(Value, frozen=True):
    id: str


class Cluster(Record, frozen=True):
    incarnation: str  # New whenever the store may have gone back in time.
    # For recent epochs, the last sequence number before it began. An agent that has seen more of an epoch
    # than the store holds shows that the store is an old copy.
    epoch_starts: dict[int, int] = {}
    scan_from: str = ""  # The node after the last that `fewest-tasks` or `most-tasks` chose. Ties go round.
    servers: tuple[str, ...] = ()  # Their addresses, when the store is ZooKeeper.


class App(Record, frozen=True):
    owner: str
    logins: dict[str, str] = {}  # Image to Content id.


class Revision(Record, frozen=True):
    service: str
    number: int
    spec: ServiceSpec
    shape: str  # Equal for revisions whose running tasks would be the same.
    created_at: float
    author: str = ""
    restarts: int = 0  # Raised to replace the tasks of an unchanged spec.
    note: str = ""
    rolled_out: bool = False


class Intent(StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"
    REMOVED = "removed"


class Rollout(Value, frozen=True):
    """The way to the wanted tasks, after a deploy or a change of scale."""

    state: Literal["rolling", "done", "failed"] = "rolling"
    back: bool = False  # Returning to an earlier revision.
    failed_tasks: tuple[str, ...] = ()
    failure: str = ""  # With `back`, this is why; it is empty if an operator asked.
    last_output: str = ""


class Progress(Value, frozen=True):
    """Slots counted by what their task is doing. `running` to `failed` count the current revision only."""

    wanted: int = 0
    pending: int = 0
    running: int = 0
    ready: int = 0
    completed: int = 0
    failed: int = 0
    outdated: int = 0
    leaving: int = 0  # Tasks, on nodes that are not lost.
    blocked: str = ""  # What it waits for, other than room.
    trouble: str = ""  # The latest word from a task that is not well.
    paused: int = 0  # Among those that are running and ready.
    suspended: int = 0
    # Ready, but outdated or retiring. Time alone makes a task ready, and nodes hear of it only by a commit.
    still_ready: int = 0


class Service(Record, frozen=True):
    """Its id is APP/NAME."""

    app: str
    name: str
    revision: str
    replicas: int
    owner: str
    intent: Intent = Intent.RUNNING
    good_revision: str = ""  # The last one that rolled out in full.
    rollout: Rollout = field(default_factory=Rollout)
    progress: Progress = field(default_factory=Progress)
    waiting: str = ""  # Why no node would take it, when last tried.
    supply: str = ""  # What the autoscaler does about that, or why it does nothing.
    run: int = 0  # A job's current run.
    next_run_at: float = 0
    run_queued: bool = False
    one_off: bool = False  # Made by `orlop run`.
    leased: bool = False  # Removed if its caller goes away.
    framework_task: str = ""  # Set if a Mesos framework launched it. Its one task is then never replaced.


class Setback(Value, frozen=True):
    """A pause, suspend or resume that failed, and left the task as it was."""

    message: str
    time: float
    node: str = ""  # That could not resume it.


class Task(Record, frozen=True):
    service: str
    revision: str
    slot: int  # 0 in a global service, whose slots are its nodes.
    created_at: float
    node: str = ""
    desired: Desired = Desired.RUN
    status: TaskStatus = TaskStatus()
    since: float = 0  # When its state or health last changed.
    placed_at: float = 0
    devices: tuple[int, ...] = ()
    reserved: dict[str, float] | None = None  # Its pool's default, where it reserves nothing itself.
    bound_to: str = ""  # A global task's node.
    held_on: str = ""  # Where room is kept for it while it waits.
    replaces: str = ""  # Its predecessor, while the change counts against the disruption budget.
    run: int = 0
    reason: str = ""  # Why it is on its node.
    cause: str = ""  # Why it is leaving.
    move_to: str = ""  # The node for its successor, once the disruption budget allows one.
    move_cause: str = ""
    resumes: str = ""  # The task whose saved guest it carries on.
    freeze: Freeze = Freeze()
    setback: Setback | None = None

    @property
    def finished(self) -> bool:
        return self.status.state in FINISHED

    @property
    def is_saved(self) -> bool:
        """It is a suspended guest, whose memory is still wanted."""
        return self.status.state is TaskState.SUSPENDED and not self.leaving

    @property
    def leaving(self) -> bool:
        return self.desired is Desired.REMOVE or self.desired is Desired.STOP


class NodeState(StrEnum):
    READY = "ready"
    SUSPECT = "suspect"
    LOST = "lost"


class Availability(StrEnum):
    ACTIVE = "active"
    CORDONED = "cordoned"
    DRAINING = "draining"


class Node(Record, frozen=True):
    """Its id is its name."""

    token: str
    facts: NodeFacts
    pool: str = DEFAULT_POOL
    role: str = "worker"
    labels: dict[str, str | None] = {}  # The operator's, over the agent's. None hides one of the agent's.
    state: NodeState = NodeState.READY
    availability: Availability = Availability.ACTIVE
    stop_pinned: bool = False  # The drain may stop tasks that cannot move.
    reserved_for: tuple[str, ...] = ()
    strangers: tuple[Stranger, ...] = ()

    @property
    def all_labels(self) -> dict[str, str]:
        return {key: value for key, value in (self.facts.labels | self.labels).items() if value is not None}

    @property
    def condition(self) -> str:
        """`ready` if it takes new work, and otherwise why not."""
        if self.state is not NodeState.READY:
            return self.state.value
        if self.availability is not Availability.ACTIVE:
            return self.availability.value
        return self.facts.problem or "ready"


class Pool(Record, frozen=True):
    strategy: str = "spread"
    overcommit: dict[str, float] = {}
    exclusive: bool = False
    default_reservation: dict[str, float] = {}
    ceiling: dict[str, float] = {}  # The most cpu and memory that one task may ask for.
    allow_privileged: bool = False  # Those who are not admins may have what amounts to root on its nodes.
    rebalance: bool = False
    scaling: Scaling | None = None


class Purchase(Record, frozen=True):
    """An order to a provider. Its id is the order's key."""

    pool: str
    name: str  # The one proposed for the node.
    type: str  # Empty where the provider is asked for slots.
    zone: str
    labels: dict[str, str]
    given: dict[str, str]  # Those of the labels that it gets on demand.
    slots: float
    reason: str
    since: float
    boot_timeout_s: float
    planned: dict[str, int] = {}  # Waiting tasks, by service.
    replaces: tuple[str, ...] = ()
    state: Literal["ordering", "answered", "abandoned"] = "ordering"
    tokens: tuple[str, ...] = ()
    joins: int = 0
    attempts: int = 0
    retry_at: float = 0
    trouble: str = ""


class Machine(Record, frozen=True):
    """One that a provider made, until it is known to be gone. Its id is its node's name."""

    pool: str
    purchase: str
    state: Literal["booting", "joined", "dead", "draining", "releasing"]
    since: float
    bought: str  # Why.
    type: str
    slots: float
    given: dict[str, str] = {}
    replaces: tuple[str, ...] = ()
    handle: str = ""  # The provider's name for it, once the provider has answered.
    token: str = ""  # Its node's.
    joined_at: float = 0
    reason: str = ""  # Why it is released.
    attempts: int = 0
    retry_at: float = 0
    trouble: str = ""


class Shortage(Value, frozen=True):
    until: float
    for_s: float
    cause: str


class Supplier(Record, frozen=True):
    """What has been learnt of a pool's provider. Its id is the pool's."""

    shortages: dict[str, Shortage] = {}  # By TYPE/ZONE.
    refused: dict[str, str] = {}  # By service, the revision for which it would supply nothing.
    samples: dict[str, NodeFacts] = {}  # By type.
    sampled_at: dict[str, float] = {}
    healed_at: tuple[float, ...] = ()
    strays: list[str] = []  # Machines that it has, and that are not on record.


class Spending(Record, frozen=True):
    """How a pool's size and price have changed. Its id is the pool's."""

    points: tuple[CostPoint, ...]


class ClusterNetwork(Record, frozen=True):
    """There is one, once an operator has changed the settings or a node has joined the network."""

    settings: NetworkSettings


class Lease(Record, frozen=True):
    """A node's subnet, a service's virtual address, or the address of a guest's slot. Its id is theirs."""

    addresses: str


class User(Record, frozen=True):
    role: Literal["viewer", "deployer", "admin"]
    pools: tuple[str, ...] = ()  # The only ones that the user's apps may use. Empty is any.
    quota: dict[str, float] = {}


class Token(Record, frozen=True):
    """Its id is the hash of its secret."""

    role: Literal["user", "join", "node", "discovery", "framework", "sign-in"]
    name: str = ""  # The user or the node.
    expires_at: float = 0
    pool: str = DEFAULT_POOL  # This and node_role are what a join token gives its nodes.
    node_role: str = ""
    created_at: float = 0
    note: str = ""
    parent: str = ""  # The token that a browser was signed in with.
    purchase: str = ""  # Set for the join token of machines that were bought. Each may use it once.


class Volume(Record, frozen=True):
    """Data on one node. Its id is NODE/NAME."""

    name: str
    node: str
    app: str = ""  # Empty until one of our tasks uses it.
    pinned: bool = False  # This is the copy that slots follow.
    exists: bool = False  # The node has reported it.
    forgotten: bool = False
    used_by: str = ""
    service: str = ""  # With `slot`, set for a volume that the image declares.
    slot: int = 0
    owner: str = ""  # Its app's, which it outlasts.


class Content(Record, frozen=True):
    """A secret, config or registry login. Its id is APP/DIGEST."""

    sealed: bytes


class Framework(Record, frozen=True):
    """A Mesos framework. One that was removed stays a while, so that its id can be refused."""

    name: str
    owner: str
    user: str = ""  # Whom its commands run as.
    roles: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    failover_timeout_s: float = 0
    checkpoint: bool = False
    away_since: float = 0  # 0 while it is subscribed.
    removed_at: float = 0


class Update(Value, frozen=True):
    """News of a framework's task, in the words of Mesos."""

    state: str
    time: float
    uuid: bytes = b""  # With one, it is sent until it is acknowledged.
    source: str = "SOURCE_MASTER"
    reason: str = ""
    message: str = ""
    healthy: bool | None = None


class FrameworkTask(Record, frozen=True):
    """A task as its framework knows it, until that has acknowledged its end. Its id is FRAMEWORK/NAME."""

    service: str
    node: str
    state: str = "TASK_STAGING"
    healthy: bool | None = None
    updates: tuple[Update, ...] = ()  # Not yet acknowledged, the oldest first.

    @property
    def framework(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


class TaskHook(Record, frozen=True):
    """Its id is its name."""

    spec: HookSpec  # Without the values of its settings and headers.
    sealed: Content  # The whole spec.
    removed: bool = False  # It lingers for the destroy calls that it is owed.


class HookRun(Record, frozen=True):
    """The hook calls of one task. Its id is that of the task that it began with."""

    service: str
    task: HookTask
    event: HookEvent = "create"
    ahead: tuple[str, ...] = ()  # The hooks still to be called for the event. The first may be at work.
    owed: tuple[str, ...] = ()  # Those whose create call may have been made, in that order.
    starts: int = 0
    failures: int = 0  # Of the call in hand.
    error: str = ""


class Event(Record, frozen=True):
    time: float
    kind: str
    message: str
    app: str = ""
    service: str = ""
    task: str = ""
    node: str = ""
    author: str = ""


class Receipt(Record, frozen=True):
    """The answer to a write, kept so that a retry is not applied again."""

    time: float
    answer: bytes


# Stored names, in an order in which each record finds those that it refers to.
KINDS: dict[str, type[Record]] = {
    "cluster": Cluster,
    "user": User,
    "token": Token,
    "pool": Pool,
    "supplier": Supplier,
    "spending": Spending,
    "purchase": Purchase,
    "machine": Machine,
    "network": ClusterNetwork,
    "lease": Lease,
    "node": Node,
    "app": App,
    "content": Content,
    "revision": Revision,
    "service": Service,
    "volume": Volume,
    "task": Task,
    "hook": TaskHook,
    "hook-run": HookRun,
    "framework": Framework,
    "framework-task": FrameworkTask,
    "event": Event,
    "receipt": Receipt,
}
KIND_NAMES = {kind: name for name, kind in KINDS.items()}
