"""Why replicas did not fit, as data and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from orlop.model.units import plural


@dataclass(frozen=True)
class Rejection:
    """The nodes that one rule turned away. A node counts under the first rule that it fails."""

    rule: str
    nodes: int
    text: str  # Completes "3 nodes ...".

    def __str__(self) -> str:
        return f"{plural(self.nodes, 'node')} {self.text}"


@dataclass(frozen=True)
class Obstacle:
    """One thing that keeps a replica off a node."""

    rule: str
    text: str  # Completes "node a ...".
    fix: str
    resource: str = ""
    asked: float | None = None
    free: float | None = None


@dataclass(frozen=True)
class Miss:
    node: str
    obstacles: tuple[Obstacle, ...]

    def __str__(self) -> str:
        return f"{self.node} {' and '.join(obstacle.text for obstacle in self.obstacles)}"


@dataclass(frozen=True)
class Explanation:
    """A decision as the cluster stood at the time. All but `notes` is empty if every replica was placed."""

    request: str
    placed: int
    unplaced: int = 0
    rejections: tuple[Rejection, ...] = ()  # Most nodes first.
    nearest: Miss | None = None
    cause: str = ""  # Set if there was no node to try, as with an empty pool.
    fixes: tuple[str, ...] = ()  # Together, these would make one more replica fit.
    notes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        if not self.unplaced:
            return f"placed {plural(self.placed, 'replica')}"
        if self.cause:
            return self.cause
        if sum(rejection.nodes for rejection in self.rejections) == 1:
            return f"no node fits: {self.nearest}"
        return f"no node fits: {', '.join(map(str, self.rejections))}; nearest: {self.nearest}"

    def __str__(self) -> str:
        lines = [
            f"{self.request}: placed {self.placed:,} of {plural(self.placed + self.unplaced, 'replica')}"
        ]
        if self.cause:
            lines.append(self.cause)
        lines += [f"turned away: {rejection}" for rejection in self.rejections]
        if self.nearest:
            lines.append(f"nearest miss: {self.nearest}")
        lines += [f"to make it fit: {fix}" for fix in self.fixes]
        lines += [f"note: {note}" for note in self.notes]
        return "\n  ".join(lines)

    def to_dict(self) -> dict[str, Any]:
        nearest = self.nearest
        return {
            "request": self.request,
            "placed": self.placed,
            "unplaced": self.unplaced,
            "summary": self.summary,
            "rejections": [asdict(rejection) for rejection in self.rejections],
            "nearest": nearest and {"node": nearest.node, "obstacles": list(map(asdict, nearest.obstacles))},
            "fixes": list(self.fixes),
            "notes": list(self.notes),
        }
