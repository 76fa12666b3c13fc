"""The outcome of a decision."""

from collections.abc import Callable
from functools import cached_property

from orlop.placement.explanation import Explanation
from orlop.placement.values import Devices


class Placement:
    """Where a request's replicas go.

    nodes: a node's name for each placed replica.
    devices: for each placed replica, its GPU indices on that node.
    unplaced: how many did not fit.
    """

    def __init__(
        self,
        nodes: list[str],
        devices: list[Devices],
        unplaced: int,
        give_reasons: Callable[[], list[str]],
        explain: Callable[[], Explanation],
    ) -> None:
        self.nodes = nodes
        self.devices = devices
        self.unplaced = unplaced
        self._give_reasons = give_reasons
        self._explain = explain

    def __repr__(self) -> str:
        return f"Placement(nodes={self.nodes!r}, devices={self.devices!r}, unplaced={self.unplaced})"

    @cached_property
    def explanation(self) -> Explanation:
        """Why the unplaced replicas did not fit, as the cluster stood once the others were placed."""
        return self._explain()

    @cached_property
    def reasons(self) -> list[str]:
        """For each placed replica, what set its node apart from the runner-up, with the numbers of then."""
        return self._give_reasons()
