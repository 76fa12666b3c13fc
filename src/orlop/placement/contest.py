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
# The nodes in a contest: their rows in order, the keys of each, the name of every row, the levels, and for
# each level the replicas in each domain. A plain tuple, since one is made for every decision.
Field = tuple[Ints, Keys, NDArray[np.object_], Sequence[Level], Sequence[Ints]]

_BEYOND_ANY_KEY = 2**62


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


def pick_many(field: Field, count: int, capacity: Callable[[Ints], Ints], advance: Advance) -> Record:
    """Picks until there are `count` winners or no node is left.

    `capacity` tells how often each of some rows may win, and `advance` gives a winner's next entry.
    """
    rows, (first, second), names, levels, tallies = field
    short = _shortlist(field, count)
    rows = rows[short]
    columns = first[short], second[short], rows, capacity(rows), names[rows]
    entries = list(zip(*(column.tolist() for column in columns), strict=True))
    return _run(_build(entries, rows, levels, tallies), len(levels), count, advance)


def pick_one(field: Field) -> Record:
    """The commonest case needs no heaps, only the best two."""
    rows, (first, second), names, levels, tallies = field
    # Ties go to the first position anyway, so a ranking may give the rows for want of a second key.
    columns = [first] if second is rows else [first, second]
    if levels:
        columns[:0] = [tally[level.codes[rows]] for level, tally in zip(levels, tallies, strict=True)]
    ranks: list[Any] = [None, None]
    best = _best_two(columns)
    for place, at in enumerate(best):
        row = rows.item(at)
        ranks[place] = first.item(at), second.item(at), row, 1, names[row]
    if not levels:
        return Record(0, ranks)
    for place, at in enumerate(best):
        for depth in reversed(range(len(levels))):
            domain = levels[depth].names[levels[depth].codes[rows[at]]]
            ranks[place] = columns[depth].item(at), ranks[place], None, domain
    trail = ranks[:1]
    for _ in levels:
        trail.append(trail[-1][1])
    return Record(len(levels), [*trail, *[None] * len(levels), ranks[1]])


def _shortlist(field: Field, count: int) -> Ints:
    """The positions in `rows` that could win or come second, best first within each innermost domain."""
    rows, keys, _, levels, tallies = field
    if not levels:
        return _best(keys, count + 1)
    inner = levels[-1].codes[rows]
    order = _order([inner, *keys])
    sizes = np.bincount(inner)
    starts = sizes.cumsum() - sizes
    starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    members = rows[order[starts]]  # One row of each innermost domain tells which domains hold it.
    parents, quotas = np.zeros(len(members), np.int64), np.array([count])
    for level, tally in zip(levels, tallies, strict=True):
        codes = level.codes[members]
        nodes = np.bincount(codes, sizes).astype(np.int64)
        parent_of = np.zeros(len(nodes), np.int64)
        parent_of[codes] = parents
        parents, quotas = codes, _quotas(quotas, parent_of, tally[: len(nodes)], nodes)
    kept = np.minimum(sizes, quotas[parents] + 1)
    positions: Ints = np.arange(kept.sum()) + np.repeat(starts - (kept.cumsum() - kept), kept)
    return order[positions]


def _quotas(of_parents: Ints, parent_of: Ints, tallies: Ints, nodes: Ints) -> Ints:
    """The most replicas that each domain can be given, from the same for their parents.

    Pour a parent's quota into its domains, emptiest first, as if each node took only one. They fill to some
    brim, found here by bisection. Nodes that take more can only lower it.
    """
    above = tallies - tallies.min()
    short = np.zeros(len(of_parents), np.int64)  # The highest level known to hold less than the quota.
    for power in reversed(range(int(above.max() + of_parents.max()).bit_length())):
        level = short + 2**power
        poured = np.minimum(np.maximum(level[parent_of] - above, 0), nodes)
        short = np.where(np.bincount(parent_of, poured, len(short)) < of_parents, level, short)
    quotas: Ints = np.minimum(np.maximum(short[parent_of] + 1 - above, 0), of_parents[parent_of])
    return quotas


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


def _build(entries: list[Entry], rows: Ints, levels: Sequence[Level], tallies: Sequence[Ints]) -> Heap:
    """The heap of heaps, from entries in the order that `_shortlist` gives."""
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


def _run(top: Heap, depth: int, count: int, advance: Advance) -> Record:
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


def _best_two(columns: Sequence[NDArray[Any]]) -> list[int]:
    """The positions of the lowest and the next lowest by several columns, without sorting."""
    column, rest = columns[0], columns[1:]
    if rest and not column.any():  # As for a name that has no replica yet.
        return _best_two(rest)
    if len(column) == 1:
        return [0]
    best = int(column.argmin())
    others = column.copy()
    others[best] = _BEYOND_ANY_KEY
    second = int(others.argmin())
    if not rest:
        return [best, second]
    tied = (column == column.item(second)).nonzero()[0]
    if len(tied) == 1:
        return [best, second]
    if len(tied) == len(column):
        return _best_two(rest)
    found = [tied.item(position) for position in _best_two([later[tied] for later in rest])]
    return found if column[best] == column[second] else [best, found[0]]
