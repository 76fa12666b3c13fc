"""What a simulation found. These are the fields of `orlop simulate --json`: add, never change."""

from msgspec import Struct


class Waits(Struct, frozen=True):
    """Seconds from submission to a node. A task that still waits at the end counts with its wait so far."""

    p50_s: float
    p90_s: float
    p99_s: float
    max_s: float


class Share(Struct, frozen=True):
    """How much of one resource was reserved, from 0 to 1. Lost nodes do not count."""

    mean: float
    peak: float
    of_nodes_in_use: float


class Spread(Struct, frozen=True):
    """Of services with several tasks, the share that their fullest node and fullest zone have."""

    node: float | None
    zone: float | None


class Recovery(Struct, frozen=True):
    fault: str
    time_s: float
    hit: int  # Slots.
    not_recovered: int
    recovery_s: float | None
    note: str  # Why the fault did nothing.


class Unplaced(Struct, frozen=True):
    service: str
    tasks: int
    reason: str


class Outcome(Struct, frozen=True):
    strategy: str
    placed: int
    left_waiting: int
    waits: Waits
    reserved: dict[str, Share]
    nodes_in_use_mean: float
    nodes_in_use_peak: int
    node_hours: float
    spread: Spread
    preemptions: int
    moves: int
    faults: list[Recovery]
    unplaced: list[Unplaced]  # The services with the most tasks left waiting.
    cost: float | None = None  # Of the machines that were bought, with prices taken as for an hour.
    machines_bought: int | None = None


class Comparison(Struct, frozen=True):
    nodes: int
    resources: dict[str, float]
    duration_s: float
    seed: int
    outcomes: list[Outcome]
