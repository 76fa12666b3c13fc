"""What the planner is shown, and what it decides. All times are on the clock of `Picture.now`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from orlop.model.scaling import Scaling
from orlop.placement import Node, Request
from orlop.placement.values import UNIT


class Work(NamedTuple):
    """One replica on a node."""

    id: str
    request: Request  # What it takes there, and where else it may run.
    devices: tuple[int, ...] = ()
    stays: str = ""  # Why it must not be moved. Completes "the node stays, because ...".
    is_global: bool = False  # It goes with its node, and does not keep it from being idle.
    choices: tuple[Request, ...] = ()  # In place of `request` for a move, where pools treat it differently.
    is_passing: bool = False  # It takes room, but its successor is the one that counts as demand.


def total_of(work: Iterable[Work]) -> dict[str, float]:
    totals: dict[str, int] = {}
    for each in work:
        for name, amount in each.request.amounts.items():
            totals[name] = totals.get(name, 0) + amount
    return {name: amount / UNIT for name, amount in totals.items()}


class Phase(StrEnum):
    """Every phase counts towards the maximum, since the machine is paid for."""

    READY = "ready"
    COMING = "coming"  # Bought, and not yet able to take work.
    SILENT = "silent"  # It may be back soon, so the minimum is not bought again for it.
    CLOSED = "closed"  # It takes no new work.
    DEAD = "dead"  # Given up on. It is released once whatever replaces it has joined.
    LEAVING = "leaving"  # Being drained or released.


@dataclass(frozen=True)
class Member:
    """A node of any pool, or a machine on its way. One that is passed again is not added up again."""

    node: Node  # For a machine on its way, only the name, the pool and the labels are read.
    phase: Phase = Phase.READY
    work: Sequence[Work] = ()
    owned: bool = False  # Its pool's provider made it. No other is ever released.
    type: str = ""
    slots: float | None = None  # None is worked out from its resources.
    given: Mapping[str, str] = field(default_factory=dict)  # The labels that it got on demand.
    keep: str = ""  # Why it must not be released. Completes "the node stays, because ...".
    joined_at: float = 0
    filled_at: float = 0  # When it last got work.
    freed_at: float = 0  # When work last left it, or else when it was first seen.
    planned: Mapping[str, int] = field(default_factory=dict)  # These two are from its `Buy`.
    replaces: tuple[str, ...] = ()

    @cached_property
    def load(self) -> dict[str, float]:
        return total_of(self.work)

    @cached_property
    def lasting_load(self) -> dict[str, float]:
        lasting = [work for work in self.work if not work.is_passing]
        return self.load if len(lasting) == len(self.work) else total_of(lasting)

    @cached_property
    def own_work(self) -> list[Work]:
        return [work for work in self.work if not work.is_global]

    @cached_property
    def hindrance(self) -> str:
        """Why it can never be emptied as things stand."""
        if not self.owned:
            return "no provider made it"
        return self.keep or next((work.stays for work in self.own_work if work.stays), "")


@dataclass(frozen=True)
class Waiting:
    """Alike replicas that have no node. The most deserving come first."""

    request: Request  # With their count.
    since: float
    gang: str = ""  # Machines are bought for all of a gang or for none of it.
    choices: tuple[Request, ...] = ()  # As in `Work`.


@dataclass(frozen=True)
class Supply:
    """A pool that has a provider."""

    pool: str
    scaling: Scaling
    overcommit: Mapping[str, float] = field(default_factory=dict)
    # Why each cannot be had just now, by type and zone. ("", "") stands for all of them.
    unavailable: Mapping[tuple[str, str], str] = field(default_factory=dict)
    refused: Collection[str] = ()  # The names of requests for which the provider is not to be asked again.
    # By type, a node as it turned out. Members serve too; this is for types that have none at present.
    samples: Mapping[str, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class Picture:
    now: float
    supplies: Sequence[Supply]
    members: Sequence[Member] = ()
    waiting: Sequence[Waiting] = ()
    overhead: Sequence[Request] = ()  # Global services.


@dataclass(frozen=True)
class Buy:
    """One machine of a type or, in a pool without types, so many slots."""

    pool: str
    type: str
    zone: str
    labels: Mapping[str, str]  # All that its node must get: its type's, its zone and `given`.
    given: Mapping[str, str]
    slots: float
    price: float
    reason: str  # Completes "bought ...".
    planned: Mapping[str, int] = field(default_factory=dict)  # Replicas, by the name of their request.
    replaces: tuple[str, ...] = ()  # The nodes that are to go once it has joined.
    boot_timeout_s: float = 600  # Its group's.


class Move(NamedTuple):
    work: str
    source: str
    target: str


@dataclass(frozen=True)
class Release:
    node: str
    reason: str  # Completes "released, because ...".
    moves: tuple[Move, ...] = ()  # Where its work was found to fit.


@dataclass(frozen=True)
class Verdict:
    """How one group stands by the slot rule, before anything in this decision."""

    pool: str
    constraints: tuple[str, ...]
    labels: Mapping[str, str]
    nodes: tuple[str, ...]
    slots: float
    coming: float
    used: float
    waiting: float
    slots_delta: int
    notes: tuple[str, ...]  # Why it does or does not grow.


@dataclass
class Decision:
    buy: list[Buy] = field(default_factory=list)
    release: list[Release] = field(default_factory=list)
    groups: list[Verdict] = field(default_factory=list)
    staying: dict[str, str] = field(default_factory=dict)  # By node: "it stays, because ...".
    waiting: dict[str, str] = field(default_factory=dict)  # By request: what is done for it, or why nothing.
    provided_for: set[str] = field(default_factory=set)  # Requests that have all their nodes on the way.
    growing: tuple[str, ...] = ()  # The pools that could buy yet more.
    next_at: float = float("inf")  # When time alone could change the decision.
