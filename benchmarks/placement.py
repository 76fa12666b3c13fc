"""How fast the placement library decides, through its public API.

Rates are per CPU-second, from an empty cluster, and include building each Request. Each is the median of
several runs. A run in which any replica does not fit is an error, since a refusal is not a placement.
"""

import gc
import statistics
import time
from collections.abc import Callable
from random import Random

from benchmarks._report import Report, options
from orlop.placement import Cluster, Node, Request

GIB = 2**30
SIZES = ((16, 64), (32, 128), (64, 256), (96, 384))  # Cores, and GiB of memory.
SMALL, LARGE = 5_000, 50_000


def make_nodes(count: int, gpus: bool) -> list[Node]:
    random, nodes = Random(1), []
    for index in range(count):
        cores, gib = random.choice(SIZES)
        resources = {"cpu": cores, "memory": gib * GIB, "gpu": cores // 12 if gpus else 0}
        labels = {"zone": f"zone-{index % 5}", "rack": f"rack-{index % (count // 40)}"}
        nodes.append(Node(f"node-{index}", resources, labels))
    return nodes


def services(cluster: Cluster, spread: tuple[str, ...] = ("zone",), reasons: bool = False) -> int:
    random = Random(2)
    for index in range(100):
        resources = {"cpu": random.choice((0.25, 0.5, 1, 2)), "memory": random.choice((1, 2, 4)) * GIB}
        placement = cluster.place(Request(f"service-{index}", resources, 1_000, "spread", spread))
        if placement.unplaced or (reasons and len(placement.reasons) != 1_000):
            raise SystemExit(str(placement.explanation))
    return 100_000


def singles(cluster: Cluster, strategy: str = "pack", gpus: bool = False) -> int:
    """No two ask for the same, so nothing can be cached by shape."""
    random = Random(3)
    for index in range(20_000):
        resources = {"cpu": random.randint(100, 8_000) / 1000, "memory": random.randint(GIB // 8, 16 * GIB)}
        if gpus:
            resources["gpu"] = random.choice((0, 0.1, 0.25, 0.3, 0.5, 0.7, 1, 2))
        placement = cluster.place(Request(f"task-{index}", resources, strategy=strategy))
        if placement.unplaced:
            raise SystemExit(str(placement.explanation))
    return 20_000


def rate(nodes: list[Node], work: Callable[[Cluster], int], runs: int) -> float:
    rates = []
    for _ in range(runs):
        cluster = Cluster(nodes)
        gc.collect()
        start = time.process_time()
        placed = work(cluster)
        rates.append(placed / (time.process_time() - start))
    return statistics.median(rates)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs of each figure (default 3)")
    parser.add_argument("--all", action="store_true", help="also the workloads that have no target")
    arguments = parser.parse_args()
    workloads: list[tuple[str, Callable[[Cluster], int], bool, int | None]] = [
        ("100 services of 1,000 replicas, spread over 5 zones", services, False, 300_000),
        ("20,000 distinct single requests under pack", singles, False, 20_000),
    ]
    if arguments.all:
        workloads += [
            ("The services, reading every reason", lambda c: services(c, reasons=True), False, None),
            (
                "The services, over zones and racks of 40",
                lambda c: services(c, ("zone", "rack")),
                False,
                None,
            ),
            ("The single requests under spread", lambda c: singles(c, "spread"), False, None),
            ("The single requests under pack, with GPUs", lambda c: singles(c, gpus=True), True, None),
        ]
    report = Report()
    for title, work, gpus, target in workloads:
        report.section(title)
        small = rate(make_nodes(SMALL, gpus), work, arguments.runs)
        report.figure(f"{SMALL:,} nodes", small, "replicas/s", target)
        large = rate(make_nodes(LARGE, gpus), work, arguments.runs)
        report.figure(f"{LARGE:,} nodes", large, "replicas/s", target and small / 5)
    report.finish(arguments.check)


if __name__ == "__main__":
    main()
