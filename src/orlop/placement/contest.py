"""Picks nodes one replica at a time, at a cost per replica that does not grow with the cluster.

A node's rank is the replicas in each domain that it lies in, outermost first, and then its entry. A replica
changes the rank of a whole domain, so one heap of nodes would not do. Each domain has a heap of what lies
directly within it, and stands in its parent's heap as a branch:

    (replicas in the domain, the top of its heap, its heap, its name)

Array operations first cut the nodes down to those that could win or come second, which is about as many as
there are replicas.
"""

from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orlop.placement.domains import Level
from orlop.placement.rankings import Entry, Keys
from orlop.placement.values import Ints

Heap = list[Any]  # Of branches or, innermost, of entries.
Advance = Callable[[Entry], Entry]


class Record:
    """A contest's winners, and what each had to beat.

    For each winner, `trail` has its branch or entry at every depth, from the outermost, and then the best of
    the rest at every depth, from the innermost. Finding the runner-up in that is left until someone asks.
    """

    __slots__ = ("depth", "trail")

    def __init__(self, depth: int, trail: list[Any]) -> None:
        self.depth, self.trail = depth, trail

    @property
    def winners(self) -> list[Entry]:
        return self.trail[self.depth :: 2 * self.depth + 2]


def shortlist(rows: Ints, keys: Keys, levels: Sequence[Level], tallies: Sequence[Ints], count: int) -> Ints:
    """The positions in `rows` that could win or come second, best first within each innermost domain."""
    if not levels:
        return _best(keys, count + 1)
    inner = levels[-1].codes[rows]
    order = _order([inner, *keys])
    sizes = np.bincount(inner)
    starts = sizes.cumsum() - sizes
    domains = sizes.nonzero()[0]
    sizes, starts = sizes[domains], starts[domains]
    outer = levels[0].codes[rows[order[starts]]]
    # No replica goes to an outermost domain that holds more than `brim`, which bounds how many each takes.
    brim = _brim(tallies[0][: outer.max() + 1], np.bincount(outer, sizes).astype(np.int64), count)
    kept = np.minimum(sizes, np.maximum(brim - tallies[0][outer], 0) + 1)
    positions: Ints = np.arange(kept.sum()) + np.repeat(starts - (kept.cumsum() - kept), kept)
    return order[positions]


def _brim(tallies: Ints, nodes: Ints, count: int) -> int:
    """The level that domains would be filled to by `count` replicas, if each node took only one."""
    low, high = 0, int(tallies.max() - tallies.min()) + count
    if nodes.sum() > count:
        above = tallies - tallies.min()
        while low < high:
            middle = (low + high) // 2
            if np.minimum(np.maximum(middle - above, 0), nodes).sum() >= count:
                high = middle
            else:
                low = middle + 1
    return int(tallies.min()) + high


def _best(keys: Keys, count: int) -> Ints:
    first, second = keys
    if first.dtype.kind != "f" or len(first) <= count:
        return _order(keys)[:count]
    near: Ints = (first <= np.partition(first, count - 1)[count - 1]).nonzero()[0]
    return near[_order([first[near], second[near]])[:count]]


def _order(columns: Sequence[NDArray[Any]]) -> Ints:
    """A stable sort by several columns. NumPy sorts 16-bit integers in linear time, so those are tried."""
    keys = []
    for column in reversed(columns):
        low, high = column.min(), column.max()
        if column.dtype.kind == "i" and high - low < 2**16:
            column = (column - low).astype(np.uint8 if high - low < 2**8 else np.uint16)
        if low != high:
            keys.append(column)
    return np.lexsort(keys) if keys else np.arange(len(columns[0]))


def build(entries: list[Entry], rows: Ints, levels: Sequence[Level], tallies: Sequence[Ints]) -> Heap:
    """The heap of heaps, from entries in the order that `shortlist` gives."""
    if not levels:
        return entries  # A sorted list is a heap.
    inner = levels[-1].codes[rows]
    edges = [0, *((inner[1:] != inner[:-1]).nonzero()[0] + 1).tolist(), len(rows)]
    heaps: list[tuple[int, Heap]] = [(entries[a][2], entries[a:b]) for a, b in pairwise(edges)]
    for depth in reversed(range(len(levels))):
        parents: dict[int, tuple[int, Heap]] = {}
        for row, heap in heaps:  # Any row of a domain tells which domains hold it.
            code = levels[depth].codes.item(row)
            parent = levels[depth - 1].codes.item(row) if depth else 0
            branch = (tallies[depth].item(code), heap[0], heap, levels[depth].names[code])
            parents.setdefault(parent, (row, []))[1].append(branch)
        heaps = list(parents.values())
        for _, heap in heaps:
            heapify(heap)
    return heaps[0][1]


def run(top: Heap, depth: int, count: int, advance: Advance) -> Record:
    """Picks until there are `count` winners or no node is left. `advance` gives a winner's next entry."""
    trail: list[Any] = []
    note = trail.append

    def take_entry(heap: Heap) -> None:
        entry = heappop(heap)
        note(entry)
        note(heap[0] if heap else None)
        entry = advance(entry)
        if entry[3]:
            heappush(heap, entry)

    def outside(take_within: Callable[[Heap], None]) -> Callable[[Heap], None]:
        def take_branch(heap: Heap) -> None:
            replicas, _, within, name = branch = heappop(heap)
            note(branch)
            take_within(within)
            note(heap[0] if heap else None)
            if within:
                heappush(heap, (replicas + 1, within[0], within, name))

        return take_branch

    take: Callable[[Heap], None] = take_entry
    for _ in range(depth):
        take = outside(take)
    for _ in range(count):
        if not top:
            break
        take(top)
    return Record(depth, trail)


def best_two(columns: Sequence[NDArray[Any]]) -> list[int]:
    """The positions of the lowest and the next lowest by several columns, without sorting."""
    column, *rest = columns
    if len(column) == 1:
        return [0]
    best = int(column.argmin())
    tied = (column == column[best]).nonzero()[0]
    if len(tied) > 1:
        if not rest:
            return [best, int(tied[1])]
        return [int(tied[position]) for position in best_two([later[tied] for later in rest])]
    # The winner stands alone, so the runner-up is the best of those on the next value.
    others = column.copy()
    others[best] = np.inf if column.dtype.kind == "f" else np.iinfo(column.dtype).max
    second = int(others.argmin())
    if rest and len(tied := (others == others[second]).nonzero()[0]) > 1:
        second = int(tied[best_two([later[tied] for later in rest])[0]])
    return [best, second]
