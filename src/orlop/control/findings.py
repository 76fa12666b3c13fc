"""What the autoscalers and the healer have noticed. None of it is stored: it is soon found out again."""

from collections import Counter, deque
from dataclasses import dataclass, field

from orlop.control.planner import Decision
from orlop.model.node import Usage


@dataclass
class Use:
    """Of one service's tasks."""

    samples: dict[str, tuple[float, Usage]] = field(default_factory=dict)  # By task, with their times.
    wishes: deque[tuple[float, int]] = field(default_factory=deque)  # The replicas that it wanted, and when.
    judged_at: float = 0
    summary: str = ""


class Findings:
    def __init__(self) -> None:
        self.decision = Decision()  # The planner's last.
        self.servers: frozenset[str] = frozenset()  # Their addresses.
        self.failed_starts = Counter[str]()  # By node, in a row.
        self.avoided: dict[str, float] = {}  # By node, until when.
        self.unmovable: dict[str, float] = {}  # By service, until when, after a move was called off.
        self.uses: dict[str, Use] = {}  # By service.

    def avoided_until(self, node: str, now: float) -> float:
        until = self.avoided.get(node, 0)
        return until if until > now else 0
