"""How cheap a fleet `cheapest_fleet` finds in one second.

The bin packing instances are read from traces/vbp in the folder that ORLOP_DATA names. The mixed fleets are
generated, and held against a lower bound that is worked out here, with exact pricing. Each fleet is audited.
"""

import csv
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import highspy
import numpy as np

from benchmarks._report import Report, data_folder, options
from orlop.placement import Fleet, MachineType, Request, cheapest_fleet

MOST_BINS = 2_350
MOST_ABOVE_BOUND = 2.0
SOURCE = "github.com/Vectorpack/experiments_vector_paper"
GIB = 2**30

Instance = tuple[list[Request], list[MachineType]]


def read_vbp(path: Path) -> Instance:
    dimensions, *numbers = map(int, path.read_text().split())
    names = [f"r{index}" for index in range(dimensions)]
    rows = np.array(numbers[dimensions + 1 :]).reshape(numbers[dimensions], dimensions + 1).tolist()
    requests = [Request(f"i{n}", dict(zip(names, row, strict=False)), row[-1]) for n, row in enumerate(rows)]
    return requests, [MachineType("bin", dict(zip(names, numbers, strict=False)))]


def mixed(seed: int, replicas: int = 1000, shapes: int = 30, types: int = 10) -> Instance:
    """Machines of 4 to 64 cores with 2 to 8 GiB a core, at prices within 10% of linear."""
    draw = random.Random(seed)
    sizes = draw.sample(
        [(cores, cores * ratio) for cores in (4, 8, 16, 32, 64) for ratio in (2, 4, 8)], types
    )
    kinds = [
        MachineType(
            f"{cores}x{gib}",
            {"cpu": cores, "memory": gib * GIB},
            price=round((0.033 * cores + 0.0045 * gib) * draw.uniform(0.9, 1.1), 4),
        )
        for cores, gib in sizes
    ]
    counts = Counter(draw.choices(range(shapes), [draw.random() for _ in range(shapes)], k=replicas - shapes))
    requests = []
    for shape in range(shapes):
        cores = draw.randint(1, 32) / 4
        gib = max(round(cores * 2 ** draw.uniform(0, 3) * 4), 1) / 4
        requests.append(Request(f"s{shape}", {"cpu": cores, "memory": gib * GIB}, 1 + counts[shape]))
    return requests, kinds


def audit(fleet: Fleet, requests: list[Request], types: list[MachineType]) -> None:
    asked, offered = {r.name: r.resources for r in requests}, {t.name: t.resources for t in types}
    placed = Counter(name for node in fleet.nodes for name in node.requests)
    if placed != {request.name: request.count for request in requests}:
        raise SystemExit("the fleet does not hold each replica once")
    for node in fleet.nodes:
        for resource, capacity in offered[node.type].items():
            if sum(asked[name][resource] for name in node.requests) > capacity:
                raise SystemExit(f"a machine of type {node.type} has too little {resource}")


def lp_bound(requests: list[Request], types: list[MachineType], fleet: Fleet) -> float:
    """The optimum of the linear program over all fillings. The fleet only supplies the first columns."""
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    rows = {request.name: row for row, request in enumerate(requests)}
    sizes = [_quarters(request.resources) for request in requests]
    for request in requests:
        highs.addRow(request.count, np.inf, 0, np.zeros(0, np.int32), np.zeros(0))

    def add(price: float, load: Counter[int]) -> None:
        highs.addCol(
            price, 0, np.inf, len(load), np.array(list(load), np.int32), np.array([*load.values()], float)
        )

    prices = {kind.name: kind.price for kind in types}
    for node in fleet.nodes:
        add(prices[node.type], Counter(rows[name] for name in node.requests))
    corner = tuple(map(max, zip(*(_quarters(kind.resources) for kind in types), strict=True)))
    while True:
        highs.run()
        duals = list(highs.getSolution().row_dual)
        best = _knapsack(sizes, duals, corner)
        bargains = [kind for kind in types if best[_quarters(kind.resources)] > kind.price * (1 + 1e-6)]
        if not bargains:
            return highs.getObjectiveValue()
        for kind in bargains:
            add(kind.price, _filling(best, sizes, duals, _quarters(kind.resources)))


def _quarters(resources: dict[str, float]) -> tuple[int, int]:
    return round(resources["cpu"] * 4), round(resources["memory"] / GIB * 4)


def _knapsack(sizes: list[tuple[int, int]], worth: list[float], corner: tuple[int, ...]) -> np.ndarray:
    """The most worth that fits in each amount of cores and memory, with any number of each shape."""
    best = np.zeros((corner[0] + 1, corner[1] + 1))
    for (cores, memory), value in zip(sizes, worth, strict=True):
        for start in range(cores, len(best), cores) if value > 0 and memory <= corner[1] else ():
            block = best[start : start + cores, memory:]
            np.maximum(block, best[start - cores : start, :-memory][: len(block)] + value, out=block)
    return best


def _filling(
    best: np.ndarray, sizes: list[tuple[int, int]], worth: list[float], room: tuple[int, int]
) -> Counter[int]:
    load: Counter[int] = Counter()
    while best[room] > 1e-12:
        rests = {
            i: (room[0] - c, room[1] - m) for i, (c, m) in enumerate(sizes) if c <= room[0] and m <= room[1]
        }
        shape = max(rests, key=lambda index: best[rests[index]] + worth[index])
        load[shape] += 1
        room = rests[shape]
    return load


def solve(instance: Instance, limits: dict[str, float], cpu_s: list[float]) -> Fleet:
    start = time.process_time()
    fleet = cheapest_fleet(*instance, **limits)
    cpu_s.append(time.process_time() - start)
    audit(fleet, *instance)
    return fleet


def bin_packing(report: Report, folder: Path, limits: dict[str, float]) -> None:
    with (folder / "best_known.csv").open() as file:
        known = list(csv.DictReader(file))
    report.section(f"Vector bin packing, {len(known)} instances")
    total, cpu_s = 0, []
    for row in known:
        bins = len(solve(read_vbp(folder / row["file"]), limits, cpu_s).nodes)
        best = f"optimum {row['optimum']}" if row["optimum"] else f"at least {row['lower_bound']}"
        report.figure(row["file"], bins, f"bins; {best}, published {row['best_published_heuristic']}")
        total += bins
    report.figure("in all", total, "bins", at_most=MOST_BINS)
    report.figure("best published heuristics", sum(int(r["best_published_heuristic"]) for r in known), "bins")
    report.figure("longest", max(cpu_s), "CPU-seconds", digits=2)


def mixed_fleets(report: Report, seeds: range, limits: dict[str, float]) -> None:
    report.section(f"1,000 replicas of 30 shapes over 10 machine types, seeds {seeds[0]} to {seeds[-1]}")
    gaps, cpu_s = [], []
    for seed in seeds:
        instance = mixed(seed)
        fleet = solve(instance, limits, cpu_s)
        gaps.append(100 * (fleet.price / lp_bound(*instance, fleet) - 1))
    report.figure("above the LP bound, mean", statistics.mean(gaps), "%", digits=2, at_most=MOST_ABOVE_BOUND)
    report.figure("above the LP bound, worst", max(gaps), "%", digits=2)
    report.figure("longest", max(cpu_s), "CPU-seconds", digits=2)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--only", choices=("vbp", "mixed"))
    parser.add_argument("--seeds", type=int, default=10, help="how many mixed fleets (default 10)")
    parser.add_argument("--effort", type=float, help="a work budget in place of the second, for equal runs")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error(f"--seeds must be at least 1, not {arguments.seeds}")
    limits = {"time_limit_s": 1.0} if arguments.effort is None else {"effort": arguments.effort}
    report, folder = Report(), data_folder() / "traces" / "vbp"
    if arguments.only != "mixed":
        if (folder / "best_known.csv").is_file():
            bin_packing(report, folder, limits)
        else:
            report.skip("vector bin packing", f"{folder} is missing; it is published in {SOURCE}")
    if arguments.only != "vbp":
        mixed_fleets(report, range(arguments.seeds), limits)
    report.finish(arguments.check)


if __name__ == "__main__":
    main()
