"""What the autoscaler must still know after a restart. It is one file, replaced as a whole."""

from pathlib import Path

import msgspec
from msgspec import Struct

from orlop.model.errors import Invalid
from orlop.model.files import write_private

POOL = "swarm"
# Labels on our nodes. They let an autoscaler that has lost its books, or has moved, know its nodes again.
TYPE_LABEL, GIVEN_LABEL = "orlop.type", "orlop.given"
KEEP_LABEL = "orlop.keep"  # A node that has it is never released. Its value says why.

_FIRST_WAIT_S, _LONGEST_WAIT_S = 5, 300


class Purchase(Struct, omit_defaults=True):
    """An order to the provider. Each machine that comes of it keeps a copy, with its own name and slots."""

    key: str
    name: str
    at: float
    type: str = ""
    zone: str = ""
    labels: dict[str, str] = {}
    given: dict[str, str] = {}
    slots: float = 0
    is_sized: bool = False  # The provider has said so. Otherwise `slots` is only what we asked for.
    planned: dict[str, int] = {}  # Replicas, by the name of their service.
    replaces: tuple[str, ...] = ()
    service_ids: tuple[str, ...] = ()
    image: str = ""
    cpus: float = 0
    boot_timeout_s: float = 0


class Setback(Struct, omit_defaults=True):
    """Each failure in a row doubles the wait."""

    reason: str = ""
    count: int = 0
    until: float = 0

    def suffer(self, reason: str, now: float) -> None:
        self.reason, self.until = reason, now + min(_FIRST_WAIT_S * 2 ** min(self.count, 10), _LONGEST_WAIT_S)
        self.count += 1


class Departure(Struct, omit_defaults=True):
    reason: str
    at: float
    moving: tuple[str, ...] = ()  # The tasks that were found to fit elsewhere,
    services: tuple[str, ...] = ()  # and their services.
    drained_at: float = 0
    is_called_off: bool = False
    is_final: bool = False  # The provider has been, or is about to be, told.
    is_gone: bool = False
    setback: Setback = msgspec.field(default_factory=Setback)


class Owned(Struct, omit_defaults=True):
    purchase: Purchase
    node_id: str = ""
    joined_at: float = 0  # When its node was first seen ready and labelled.
    down_at: float = 0
    keep: str = ""  # As its label last said.
    departure: Departure | None = None
    # The newest change to its own tasks, how many were running, and when we saw either move.
    version: int = 0
    running: int = 0
    changed_at: float = 0


class Sample(Struct):
    """A machine of some type, as it turned out."""

    resources: dict[str, float]
    platform: str
    attributes: dict[str, str]


class Books(Struct, omit_defaults=True):
    swarm_id: str = ""
    seen_at: float = 0  # Roughly when the Swarm was last read.
    orders: dict[str, Purchase] = {}  # Not yet answered. By key.
    doubtful: dict[str, Purchase] = {}  # They failed, and may have bought something all the same.
    machines: dict[str, Owned] = {}  # By name.
    refused: set[str] = set()  # Services, by id.
    shortages: dict[str, Setback] = {}  # By TYPE/ZONE.
    samples: dict[str, Sample] = {}  # By type.
    healed_at: float = 0
    stranded_at: float = 0  # When Swarm last found no room for work that we had moved.

    def shortage(self, purchase: Purchase) -> Setback:
        return self.shortages.setdefault(f"{purchase.type}/{purchase.zone}", Setback())

    def end_shortage(self, purchase: Purchase) -> None:
        self.shortages.pop(f"{purchase.type}/{purchase.zone}", None)


class BooksFile:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "state.json"
        self._saved = b""

    def load(self) -> Books:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=Books)
        except FileNotFoundError:
            return Books()
        except msgspec.DecodeError as error:
            hint = "Delete it: nodes are known again by their labels, though machines yet to join are not."
            raise Invalid(f"{self.path} is damaged: {error}", hint) from error

    def save(self, books: Books) -> None:
        if (content := msgspec.json.encode(books, order="deterministic")) != self._saved:
            write_private(self.path, content)
            self._saved = content
