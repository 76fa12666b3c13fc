"""Azure's 2017 trace of VMs that come and go, and the node-hours that it takes to run them.

A node counts for as long as it holds a VM. A VM lives for the lower edge of its lifetime's bin and one more
step, so that the shortest count too. At each step, departures come before arrivals.
"""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from orlop.placement import Cluster, Node, Request

SOURCE = "the v1.dev extract in https://github.com/huaweicloud/trace_generation_rnn"
FILE = "azure_2017_vms.csv"
STEP_S = 300


class Size(NamedTuple):
    cores: float
    memory_gb: float


class Batch(NamedTuple):
    size: Size
    vms: int
    steps: int | None  # None outlives the trace.


class Policy(Protocol):
    def start(self, batch: Batch) -> list[str]: ...
    def stop(self, batch: Batch, nodes: list[str]) -> None: ...


class Pack:
    def __init__(self, node: Size, nodes: int) -> None:
        self._cluster = Cluster(Node(str(index), _resources(node)) for index in range(nodes))

    def start(self, batch: Batch) -> list[str]:
        placement = self._cluster.place(Request("vm", _resources(batch.size), batch.vms, "pack"))
        if placement.unplaced:
            raise SystemExit(str(placement.explanation))
        return placement.nodes

    def stop(self, batch: Batch, nodes: list[str]) -> None:
        self._cluster.remove(Request("vm", _resources(batch.size)), nodes)


class BestFit:
    """The node with the least left, as the sum of its free fractions of cores and memory."""

    def __init__(self, node: Size, nodes: int) -> None:
        self._node = node
        self._cores, self._memory = np.full(nodes, float(node.cores)), np.full(nodes, float(node.memory_gb))

    def start(self, batch: Batch) -> list[str]:
        (cores, memory), nodes = batch.size, []
        while len(nodes) < batch.vms:
            left = self._cores / self._node.cores + self._memory / self._node.memory_gb
            best = int(np.where((self._cores >= cores) & (self._memory >= memory), left, np.inf).argmin())
            # The best node stays the best until it is full.
            fit = int(min(self._cores[best] // cores, self._memory[best] // memory, batch.vms - len(nodes)))
            if not fit:
                raise SystemExit(f"best fit has no room for {batch.size}")
            self._cores[best] -= fit * cores
            self._memory[best] -= fit * memory
            nodes += [str(best)] * fit
        return nodes

    def stop(self, batch: Batch, nodes: list[str]) -> None:
        for node in nodes:
            self._cores[int(node)] += batch.size.cores
            self._memory[int(node)] += batch.size.memory_gb


def read(path: Path) -> list[list[Batch]]:
    """What arrives at each step."""
    steps: defaultdict[int, list[Batch]] = defaultdict(list)
    with path.open() as file:
        for row in csv.DictReader(file):
            life = int(row["lifetime_s"]) // STEP_S + 1 if row["lifetime_s"] else None
            size = Size(float(row["vcpus"]), float(row["memory_gb"]))
            steps[int(row["arrive_s"]) // STEP_S].append(Batch(size, int(row["count"]), life))
    return [steps[step] for step in range(max(steps) + 1)]


def volume_bound(trace: list[list[Batch]], node: Size) -> list[int]:
    """At each step, the nodes that the running VMs would fill if they could be poured."""
    change = np.zeros((len(trace) + 1, 2))
    for step, batches in enumerate(trace):
        for batch in batches:
            change[step] += np.multiply(batch.size, batch.vms)
            change[min(step + (batch.steps or len(trace)), len(trace))] -= np.multiply(batch.size, batch.vms)
    return [math.ceil(need) for need in (change.cumsum(0)[:-1] / node).max(1)]


def nodes_in_use(trace: list[list[Batch]], policy: Policy) -> Iterator[int]:
    ending: defaultdict[int, list[tuple[Batch, list[str]]]] = defaultdict(list)
    held: Counter[str] = Counter()
    for step, batches in enumerate(trace):
        for batch, nodes in ending.pop(step, ()):
            policy.stop(batch, nodes)
            held.subtract(nodes)
        for batch in batches:
            nodes = policy.start(batch)
            held.update(nodes)
            if batch.steps:
                ending[step + batch.steps].append((batch, nodes))
        yield len(+held)


def _resources(size: Size) -> dict[str, float]:
    return {"cpu": size.cores, "memory": size.memory_gb * 10**9}
