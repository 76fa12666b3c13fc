"""The outcome of a decision, and the reason for each of its replicas."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from orlop.placement.contest import Record
from orlop.placement.explanation import Explanation
from orlop.placement.rankings import Entry
from orlop.placement.values import Devices


class Round(NamedTuple):
    """The replicas that one contest placed. Nothing in it refers to the cluster's present state."""

    record: Record
    why: Callable[[Entry, Entry], str]
    alone: str  # The reason of a winner that had no rival.
    remark: str = ""  # What every reason of the round ends with.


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
        rounds: list[Round],
        explain: Callable[[], Explanation],
    ) -> None:
        self.nodes = nodes
        self.devices = devices
        self.unplaced = unplaced
        self._rounds = rounds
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
        return [reason + each.remark for each in self._rounds for reason in _reasons(each)]


def _reasons(placed: Round) -> Iterator[str]:
    depth, trail, why = placed.record.depth, placed.record.trail, placed.why
    if not depth:
        for winner, rival in zip(trail[::2], trail[1::2], strict=True):
            yield why(winner, rival) if rival else placed.alone
        return
    width = 2 * depth + 2
    for start in range(0, len(trail), width):
        rival = trail[start + depth + 1]
        for level in range(depth - 1, -1, -1):
            branch, other = trail[start + level], trail[start + width - 1 - level]
            if rival:  # It shares the winner's domain at this level, so it has the same count.
                rival = (branch[0], rival, None, branch[3])
            if other and (not rival or other < rival):
                rival = other
        yield _compare(trail[start], rival, depth, why) if rival else placed.alone


def _compare(winner: Any, rival: Any, depth: int, why: Callable[[Entry, Entry], str]) -> str:
    for level in range(depth):
        if winner[0] != rival[0]:
            entry = rival
            for _ in range(level, depth):
                entry = entry[1]
            return (
                f"emptiest domain: {winner[0]} in {winner[3]} against {rival[0]} in {rival[3]}, on {entry[4]}"
            )
        replicas, domain = winner[0], winner[3]
        winner, rival = winner[1], rival[1]
    return f"{why(winner, rival)}; {domain} had {replicas}"
