"""Alibaba's openb GPU trace, replayed by the protocol of "Beware of Fragmentation" (USENIX ATC 2023)."""

import csv
import time
from pathlib import Path
from random import Random
from typing import NamedTuple

from orlop.placement import Cluster, Node, Request

SOURCE = "data/csv of https://github.com/hkust-adsl/kubernetes-scheduler-simulator"
NODE_LIST = "openb_node_list_gpu_node.csv"
ARRIVING = 1.3  # Of the cluster's GPU capacity.


class Pod(NamedTuple):
    cpu_milli: int
    memory_mib: int
    gpus: int
    gpu_milli: int  # Of each device.
    models: tuple[str, ...]

    @property
    def demand(self) -> int:
        return self.gpus * self.gpu_milli


class Outcome(NamedTuple):
    allocated: float  # Percent of the GPU capacity.
    decisions: int
    cpu_s: float


def read_nodes(path: Path) -> list[Node]:
    with path.open() as file:
        return [
            Node(
                row["sn"],
                {
                    "cpu": int(row["cpu_milli"]) / 1000,
                    "memory": int(row["memory_mib"]) * 2**20,
                    "gpu": int(row["gpu"]),
                },
                {"model": row["model"]},
            )
            for row in csv.DictReader(file)
        ]


def read_pods(path: Path) -> list[Pod]:
    with path.open() as file:
        return [
            Pod(
                int(row["cpu_milli"]),
                int(row["memory_mib"]),
                int(row["num_gpu"]),
                int(row["gpu_milli"]),
                tuple(filter(None, (row.get("gpu_spec") or "").split("|"))),
            )
            for row in csv.DictReader(file)
        ]


def arrivals(pods: list[Pod], capacity: int, random: Random) -> list[Pod]:
    """The list shuffled, and then grown or cut at random until it asks for 130% of the capacity."""
    arriving, target = random.sample(pods, len(pods)), ARRIVING * capacity
    total = sum(pod.demand for pod in arriving)
    if not total:
        raise SystemExit("no pod in the list asks for a GPU")
    if total > target:
        while total > target:
            total -= arriving.pop(random.randrange(len(arriving))).demand
        return arriving
    while total + (pod := random.choice(pods)).gpu_milli <= target:
        arriving.append(pod)
        total += pod.demand
    return arriving


def replay(nodes: list[Node], pods: list[Pod], seed: int) -> Outcome:
    random = Random(seed)
    capacity = sum(int(node.resources["gpu"]) for node in nodes) * 1000
    arriving = arrivals(pods, capacity, random)
    cluster = Cluster(random.sample(nodes, len(nodes)))
    start = time.process_time()
    placements = []
    for index, pod in enumerate(arriving):
        placement = cluster.place(_request(f"pod-{index}", pod))
        placements.append((placement.nodes[0], placement.devices[0]) if placement.nodes else None)
    cpu_s = time.process_time() - start
    return Outcome(100 * _audit(nodes, arriving, placements) / capacity, len(arriving), cpu_s)


def _request(name: str, pod: Pod) -> Request:
    resources = {"cpu": pod.cpu_milli / 1000, "memory": pod.memory_mib * 2**20, "gpu": pod.demand / 1000}
    constraints = (f"node.labels.model in ({', '.join(pod.models)})",) if pod.models else ()
    return Request(name, resources, strategy="pack", constraints=constraints)


class _Books:
    """One node's free capacity, kept apart from the engine."""

    def __init__(self, node: Node) -> None:
        self.cpu_milli = round(node.resources["cpu"] * 1000)
        self.memory_mib = int(node.resources["memory"]) // 2**20
        self.devices = [1000] * int(node.resources["gpu"])
        self.model = node.labels["model"]

    def fits(self, pod: Pod) -> bool:
        return (
            pod.cpu_milli <= self.cpu_milli
            and pod.memory_mib <= self.memory_mib
            and (not pod.models or self.model in pod.models)
            and sum(free >= pod.gpu_milli for free in self.devices) >= pod.gpus
        )


def _audit(nodes: list[Node], pods: list[Pod], placements: list[tuple[str, tuple[int, ...]] | None]) -> int:
    """The GPU thousandths allocated, once it is sure that all fitted and nothing that fitted was refused."""
    books = {node.name: _Books(node) for node in nodes}
    hopeless: set[Pod] = set()  # Nothing leaves, so what once fitted nowhere never will.
    allocated = 0
    for pod, placement in zip(pods, placements, strict=True):
        if placement is None:
            if pod not in hopeless and any(node.fits(pod) for node in books.values()):
                raise SystemExit(f"{pod} was refused, though it fitted")
            hopeless.add(pod)
            continue
        node, devices = books[placement[0]], placement[1]
        valid = node.fits(pod) and len(set(devices)) == (pod.gpus if pod.demand else 0)
        if not valid or any(node.devices[index] < pod.gpu_milli for index in devices):
            raise SystemExit(f"{pod} does not fit at {placement}")
        node.cpu_milli -= pod.cpu_milli
        node.memory_mib -= pod.memory_mib
        for index in devices:
            node.devices[index] -= pod.gpu_milli
        allocated += pod.demand
    return allocated
