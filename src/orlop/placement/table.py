"""The nodes, each in a numbered row, so that a question about all of them is one array operation."""

import heapq
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from orlop.placement.node import Node
from orlop.placement.values import Ints, Mask, grown

T = TypeVar("T")

_MAX_CODINGS = 64
_MAX_DERIVED = 256


class Coding:
    """One property of every node, as a number for each distinct value. Rows without a node have any."""

    def __init__(self, read: Callable[[Node], Hashable], nodes: list[Node | None]) -> None:
        self.read = read
        self.values: list[Any] = []
        self.index: dict[Any, int] = {}
        self.codes: Ints = np.array([self.code(node) if node else 0 for node in nodes], np.int64)

    def code(self, node: Node) -> int:
        value = self.read(node)
        if value not in self.index:
            self.index[value] = len(self.values)
            self.values.append(value)
        return self.index[value]


class NodeTable:
    """A row has a name and, unless that node is absent, a node. Spare rows have neither."""

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.nodes: list[Node | None] = []
        self.names: NDArray[np.object_] = np.zeros(0, object)
        self.present: Mask = np.zeros(0, bool)
        self._spare: list[int] = []
        self._codings: dict[Hashable, Coding] = {}
        self._derived: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.nodes)

    def node(self, name: str) -> Node | None:
        row = self.rows.get(name)
        return None if row is None else self.nodes[row]

    def rows_of(self, names: Iterable[str]) -> Ints:
        """In order, leaving out the names that have no node."""
        return np.array(sorted(self.rows[name] for name in names if self.node(name)), np.int64)

    def grow(self, size: int) -> None:
        self._spare.extend(range(len(self), size))
        self.nodes.extend([None] * (size - len(self)))
        self.names = grown(self.names, size)
        self.present = grown(self.present, size)
        for coding in self._codings.values():
            coding.codes = grown(coding.codes, size)
        self._derived.clear()

    def claim(self, name: str) -> int:
        if name not in self.rows:
            if not self._spare:
                # Every search reads the spare rows too, so grow by less than the usual doubling.
                self.grow(len(self) + len(self) // 8 + 4)
            self.rows[name] = heapq.heappop(self._spare)
            self.names[self.rows[name]] = name
        return self.rows[name]

    def release(self, row: int) -> None:
        del self.rows[self.names[row]]
        self.names[row] = ""
        heapq.heappush(self._spare, row)

    def put(self, row: int, node: Node | None) -> None:
        self.nodes[row] = node
        self.present[row] = node is not None
        self._derived.clear()
        if node is None:
            return
        for key, coding in list(self._codings.items()):
            coding.codes[row] = coding.code(node)
            if len(coding.values) > 2 * len(self):
                del self._codings[key]  # Most of its values left with their nodes.

    def coding(self, key: Hashable, read: Callable[[Node], Hashable]) -> Coding:
        """`read` of every node, kept current from now on."""
        if key not in self._codings:
            _make_room(self._codings, _MAX_CODINGS)
            self._codings[key] = Coding(read, self.nodes)
        return self._codings[key]

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` returns, kept until any node changes."""
        if key not in self._derived:
            built = build()
            _make_room(self._derived, _MAX_DERIVED)
            self._derived[key] = built
        kept: T = self._derived[key]
        return kept


def _make_room(cache: dict[Hashable, Any], limit: int) -> None:
    if len(cache) >= limit:
        del cache[next(iter(cache))]
