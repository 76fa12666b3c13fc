"""The calls of the Mesos v1 scheduler API, as far as Orlop reads them. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from orlop.model.errors import Invalid

MAX_CALL_BYTES = 8 * 2**20
MAX_TASKS_IN_CALL = 1_000
YEAR_S = 365 * 86_400

Text = Annotated[str, Meta(max_length=4096)]
PortNumber = Annotated[int, Meta(ge=0, le=65535)]
Number = Annotated[float, Meta(ge=-1e300, le=1e300)]  # Neither infinite nor NaN.


class Message(Struct, frozen=True):
    pass


class Id(Message, frozen=True):
    value: Text


class Typed(Message, frozen=True):
    type: Text = "UNKNOWN"


class FrameworkInfo(Message, frozen=True):
    user: Text
    name: Text
    id: Id | None = None
    failover_timeout: Number = 0
    checkpoint: bool = False
    principal: Text = ""
    role: Text = "*"
    roles: Annotated[tuple[Text, ...], Meta(max_length=1000)] = ()
    capabilities: Annotated[tuple[Typed, ...], Meta(max_length=100)] = ()


class Scalar(Message, frozen=True):
    value: float


class Range(Message, frozen=True):
    begin: int
    end: int


class Ranges(Message, frozen=True):
    range: tuple[Range, ...] = ()


class Resource(Message, frozen=True):
    name: Text
    type: Literal["SCALAR", "RANGES", "SET", "TEXT"]
    scalar: Scalar | None = None
    ranges: Ranges | None = None
    role: Text = "*"
    reservation: Any = None
    reservations: tuple[Any, ...] = ()
    disk: Any = None
    revocable: Any = None


class Variable(Message, frozen=True):
    name: str
    value: str = ""
    type: Text = "VALUE"


class Environment(Message, frozen=True):
    variables: tuple[Variable, ...] = ()


class Command(Message, frozen=True):
    value: str = ""
    shell: bool = True
    arguments: tuple[str, ...] = ()
    environment: Environment = field(default_factory=Environment)
    uris: tuple[Any, ...] = ()
    user: Text = ""


class Pair(Message, frozen=True):
    key: str
    value: str = ""


class Labels(Message, frozen=True):
    labels: tuple[Pair, ...] = ()


class PortMapping(Message, frozen=True):
    host_port: PortNumber
    container_port: PortNumber
    protocol: Text = "tcp"


class Docker(Message, frozen=True):
    image: Text
    network: Literal["HOST", "BRIDGE", "NONE", "USER"] = "HOST"
    port_mappings: tuple[PortMapping, ...] = ()
    privileged: bool = False
    parameters: tuple[Pair, ...] = ()
    force_pull_image: bool = False
    volume_driver: Text = ""


class ImageName(Message, frozen=True):
    name: Text


class Image(Message, frozen=True):
    docker: ImageName | None = None
    cached: bool = True


class MesosContainer(Message, frozen=True):
    image: Image | None = None


class Volume(Message, frozen=True):
    container_path: Text
    mode: Literal["RW", "RO"] = "RW"
    host_path: Text = ""
    image: Any = None
    source: Any = None


class Container(Message, frozen=True):
    type: Literal["DOCKER", "MESOS"]
    docker: Docker | None = None
    mesos: MesosContainer = field(default_factory=MesosContainer)
    volumes: tuple[Volume, ...] = ()
    hostname: Text = ""
    network_infos: tuple[Any, ...] = ()
    linux_info: Any = None
    rlimit_info: Any = None
    tty_info: Any = None


class Probe(Message, frozen=True):
    port: PortNumber
    path: Text = "/"
    scheme: Text = "http"


class HealthCheck(Message, frozen=True):
    command: Command | None = None
    http: Probe | None = None
    tcp: Probe | None = None
    delay_seconds: Number = 15
    interval_seconds: Number = 10
    timeout_seconds: Number = 20
    grace_period_seconds: Number = 10
    consecutive_failures: Annotated[int, Meta(ge=0, lt=2**32)] = 3


class Duration(Message, frozen=True):
    nanoseconds: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class KillPolicy(Message, frozen=True):
    grace_period: Duration | None = None


class TaskInfo(Message, frozen=True):
    name: Text
    task_id: Id
    agent_id: Id | None = None
    slave_id: Id | None = None  # Its older name, which avmesos still writes.
    resources: tuple[Resource, ...] = ()
    command: Command | None = None
    executor: Any = None
    container: Container | None = None
    health_check: HealthCheck | None = None
    check: Any = None
    kill_policy: KillPolicy = field(default_factory=KillPolicy)
    max_completion_time: Duration | None = None
    labels: Labels = field(default_factory=Labels)
    limits: dict[str, Scalar] = {}

    @property
    def node(self) -> str:
        agent = self.agent_id or self.slave_id
        return agent.value if agent else ""


class Launch(Message, frozen=True):
    task_infos: tuple[TaskInfo, ...] = ()


class TaskGroup(Message, frozen=True):
    tasks: tuple[TaskInfo, ...] = ()


class LaunchGroup(Message, frozen=True):
    task_group: TaskGroup = field(default_factory=TaskGroup)


class Operation(Typed, frozen=True):
    id: Id | None = None
    launch: Launch = field(default_factory=Launch)
    launch_group: LaunchGroup = field(default_factory=LaunchGroup)

    @property
    def tasks(self) -> tuple[TaskInfo, ...]:
        by_type = {"LAUNCH": self.launch.task_infos, "LAUNCH_GROUP": self.launch_group.task_group.tasks}
        return by_type.get(self.type, ())


class Filters(Message, frozen=True):
    refuse_seconds: float = -1


class Subscribe(Message, frozen=True):
    framework_info: FrameworkInfo
    suppressed_roles: tuple[Text, ...] = ()


class Accept(Message, frozen=True):
    offer_ids: tuple[Id, ...] = ()
    operations: tuple[Operation, ...] = ()
    filters: Filters = field(default_factory=Filters)


class Decline(Message, frozen=True):
    offer_ids: tuple[Id, ...] = ()
    filters: Filters = field(default_factory=Filters)


class Roles(Message, frozen=True):
    roles: tuple[Text, ...] = ()


class TaskName(Message, frozen=True):
    task_id: Id
    agent_id: Id = Id("")
    kill_policy: KillPolicy = field(default_factory=KillPolicy)


class Acknowledge(Message, frozen=True):
    agent_id: Id
    task_id: Id
    uuid: Annotated[bytes, Meta(min_length=16, max_length=16)]


class Reconcile(Message, frozen=True):
    tasks: Annotated[tuple[TaskName, ...], Meta(max_length=100_000)] = ()


class OperationName(Message, frozen=True):
    operation_id: Id


class ReconcileOperations(Message, frozen=True):
    operations: Annotated[tuple[OperationName, ...], Meta(max_length=100_000)] = ()


class Shutdown(Message, frozen=True):
    executor_id: Id
    agent_id: Id


_PAYLOADS: dict[str, type[Message]] = {
    "SUBSCRIBE": Subscribe,
    "UPDATE_FRAMEWORK": Subscribe,
    "ACCEPT": Accept,
    "DECLINE": Decline,
    "SUPPRESS": Roles,
    "REVIVE": Roles,
    "KILL": TaskName,
    "SHUTDOWN": Shutdown,
    "ACKNOWLEDGE": Acknowledge,
    "RECONCILE": Reconcile,
    "RECONCILE_OPERATIONS": ReconcileOperations,
    **dict.fromkeys(("TEARDOWN", "UNKNOWN", "MESSAGE", "REQUEST", "ACKNOWLEDGE_OPERATION_STATUS"), Message),
    **dict.fromkeys(("ACCEPT_INVERSE_OFFERS", "DECLINE_INVERSE_OFFERS"), Message),
}
_NEED_NO_PAYLOAD = ("TEARDOWN", "UNKNOWN", "SUPPRESS", "REVIVE")


class Call(Struct, frozen=True):
    type: str
    framework_id: str
    payload: Any


class _Envelope(Message, frozen=True):
    type: Text
    framework_id: Id = Id("")


def parse_call(body: bytes) -> Call:
    try:
        fields = _without_nulls(msgspec.json.decode(body))
        envelope = msgspec.convert(fields, _Envelope)
        kind, key = envelope.type, envelope.type.lower()
        if kind not in _PAYLOADS:
            raise Invalid(f"{kind[:80]!r} is not a type of call")
        if key not in fields and kind not in _NEED_NO_PAYLOAD:
            raise Invalid(f"a call of type {kind} needs the field {key}")
        # Not strict, since protobuf's JSON may write a number as a string.
        call = Call(
            kind,
            envelope.framework_id.value,
            msgspec.convert(fields.get(key, {}), _PAYLOADS[kind], strict=False),
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(f"the call cannot be read: {error}") from None
    _check(call)
    return call


def _check(call: Call) -> None:
    if call.type != "SUBSCRIBE" and not call.framework_id:
        raise Invalid(f"a call of type {call.type} needs a framework_id")
    if isinstance(call.payload, Subscribe):
        named = call.payload.framework_info.id
        if call.framework_id != (named.value if named else ""):
            raise Invalid("framework_id differs from framework_info.id")
    if isinstance(call.payload, Accept):
        count = sum(len(operation.tasks) or 1 for operation in call.payload.operations)
        if count > MAX_TASKS_IN_CALL:
            raise Invalid(f"the call launches {count:,} tasks", f"One may launch {MAX_TASKS_IN_CALL:,}.")


def _without_nulls(value: Any) -> Any:
    """In protobuf's JSON, a field that is null is absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def check_id(kind: str, text: str) -> None:
    if not 0 < len(text) <= 255 or text in (".", "..") or any(c in "/\\\x7f" or c < " " for c in text):
        raise Invalid(
            f"{text[:300]!r} cannot be the id of {kind}",
            "Use 1 to 255 characters, and no slash, backslash or control character.",
        )
