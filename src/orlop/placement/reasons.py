"""Turns the record of a contest into a sentence for each winner."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from orlop.placement.contest import Record
from orlop.placement.rankings import Entry


class Round(NamedTuple):
    """The replicas that one contest placed. Nothing in it refers to the cluster's present state."""

    record: Record
    why: Callable[[Entry, Entry], str]
    alone: str  # The reason of a winner that had no rival.
    remark: str = ""  # What every reason of the round ends with.


def reasons(rounds: list[Round]) -> list[str]:
    return [reason + each.remark for each in rounds for reason in _reasons(each)]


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
