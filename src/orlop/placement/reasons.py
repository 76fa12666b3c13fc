"""Turns the record of a contest into a sentence for each winner."""

from collections.abc import Callable, Iterator
from typing import Any

from orlop.placement.contest import Record
from orlop.placement.rankings import Entry

Why = Callable[[Entry, Entry], str]
# The replicas that one contest placed: its record, how to compare two entries, the reason of a winner that
# had no rival, and what every reason ends with. Nothing in it refers to the cluster's present state.
Round = tuple[Record, Why, str, str]


def reasons(rounds: list[Round]) -> list[str]:
    return [
        reason + remark for record, why, alone, remark in rounds for reason in _reasons(record, why, alone)
    ]


def _reasons(record: Record, why: Why, alone: str) -> Iterator[str]:
    depth, trail = record.depth, record.trail
    if not depth:
        for winner, rival in zip(trail[::2], trail[1::2], strict=True):
            yield why(winner, rival) if rival else alone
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
        yield _compare(trail[start], rival, depth, why) if rival else alone


def _compare(winner: Any, rival: Any, depth: int, why: Why) -> str:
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
