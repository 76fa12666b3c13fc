"""What a server and its agents say to each other, as MessagePack over WebSockets.

An agent keeps one stream open for orders and reports. Anything bulky or slow, such as logs, gets a channel:
a further connection that the agent opens when asked, so that it never stands in the way of a heartbeat.
"""

import struct
from enum import IntEnum

from msgspec import Struct

from orlop.model.network import News
from orlop.model.node import NodeFacts, Stranger, Usage, VolumeReport
from orlop.model.spec import RegistryLogin, ServiceSpec
from orlop.model.status import Desired, Freeze, TaskStatus
from orlop.model.views import Check, ExecRequest

PROTOCOL = 1
OLDEST_PROTOCOL = 1  # That a server still speaks, so that agents can be upgraded after it.


class Part(Struct, frozen=True, omit_defaults=True):
    pass


class Message(Part, frozen=True, tag=True):
    pass


class Fence(Part, frozen=True, array_like=True):
    """Who gave an order, and when."""

    cluster: str
    incarnation: str
    epoch: int
    sequence: int


class Bundle(Part, frozen=True):
    """A revision, with the secrets that its tasks need."""

    app: str
    spec: ServiceSpec
    contents: dict[str, bytes] = {}
    login: RegistryLogin | None = None


class Assignment(Part, frozen=True):
    id: str
    revision: str
    driver: str
    slot: int
    desired: Desired = Desired.RUN
    devices: tuple[int, ...] = ()
    status: TaskStatus | None = None  # As the server has it, for an agent that has lost its own record.
    freeze: Freeze = Freeze()
    resumes: str = ""  # The task whose saved guest it carries on.


class Orders(Message, frozen=True):
    fence: Fence
    whole: bool = False  # This is all of the node's assignment, not a change to it.
    tasks: tuple[Assignment, ...] = ()
    dropped: tuple[str, ...] = ()  # Tasks that the server no longer has.
    bundles: dict[str, Bundle] = {}
    directory: News = {}
    heartbeat_s: float = 0


class Heartbeat(Message, frozen=True):
    pass


class Servers(Message, frozen=True):
    """Where else to turn, should this server fail."""

    addresses: tuple[str, ...]


class Hello(Message, frozen=True):
    protocol: int
    facts: NodeFacts
    fence: Fence | None = None  # Of the latest order that it obeyed.


class Report(Message, frozen=True):
    statuses: dict[str, TaskStatus] = {}
    removed: tuple[str, ...] = ()
    # None means unchanged.
    facts: NodeFacts | None = None
    volumes: tuple[VolumeReport, ...] | None = None
    strangers: tuple[Stranger, ...] | None = None
    usage: dict[str, Usage] = {}  # By task, for services that autoscale.
    measured: dict[str, Usage] | None = None  # Every running task. It is only shown, and decides nothing.

    def then(self, later: "Report") -> "Report":
        """One report that says what both do."""
        return Report(
            self.statuses | later.statuses,
            tuple(dict.fromkeys(self.removed + later.removed)),
            later.facts or self.facts,
            self.volumes if later.volumes is None else later.volumes,
            self.strangers if later.strangers is None else later.strangers,
            self.usage | later.usage,
            self.measured if later.measured is None else later.measured,
        )


class Refusal(Message, frozen=True):
    """An error, as it crosses a stream or a channel."""

    code: str
    message: str
    hint: str = ""


class ReadLogs(Message, frozen=True):
    tasks: tuple[str, ...]
    follow: bool = False
    tail: int | None = None
    after_ns: int = 0


class Execute(Message, frozen=True):
    task: str
    request: ExecRequest


class Trial(Message, frozen=True):
    """Finds out whether a revision could start here, and changes nothing but the image cache."""

    bundle: Bundle
    ports: tuple[tuple[str, int, str], ...] = ()  # Each must be free: address, port and protocol.


class TryPorts(Message, frozen=True):
    """For balanced ports, which every node takes whether or not it gets a task."""

    ports: tuple[tuple[str, int, str], ...]


class ListVolumes(Message, frozen=True):
    pass


class ExportVolume(Message, frozen=True):
    name: str


class ImportVolume(Message, frozen=True):
    name: str
    driver: str = ""


class RemoveVolume(Message, frozen=True):
    name: str


class RemoveStrangers(Message, frozen=True):
    pass


class Examine(Message, frozen=True):
    """Runs the checks of `orlop doctor`."""


class Examination(Part, frozen=True):
    checks: list[Check]
    began_at: float  # By the node's clock.
    took_s: float


Errand = (
    ReadLogs
    | Execute
    | Trial
    | TryPorts
    | ListVolumes
    | ExportVolume
    | ImportVolume
    | RemoveVolume
    | RemoveStrangers
    | Examine
)


class OpenChannel(Message, frozen=True):
    id: str
    errand: Errand


ToAgent = Orders | Heartbeat | Servers | OpenChannel | Refusal
ToServer = Hello | Heartbeat | Report


class Frame(IntEnum):
    """The first byte of each message on a channel."""

    INPUT = 0  # Empty at the end of the input.
    STDOUT = 1
    STDERR = 2
    RESIZE = 3  # JSON: [rows, columns].
    DATA = 4
    DONE = 5  # JSON: the errand's result. Always last, unless ERROR is.
    ERROR = 6  # JSON: a Refusal.


# On an HTTP stream, which has no messages, each frame's kind and length go before it.
FRAME_HEAD = struct.Struct(">BI")
MAX_FRAME_BYTES = 2**20


def pack_frame(kind: int, data: bytes) -> bytes:
    return FRAME_HEAD.pack(kind, len(data)) + data


class LogEntry(Part, frozen=True, array_like=True):
    task: str
    time_ns: int
    stream: int
    data: bytes
