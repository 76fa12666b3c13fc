"""How little `pack` wastes, on public traces of GPU pods and of virtual machines.

The traces are read from traces/ in the folder that ORLOP_DATA names. `pack` sees each request only as it
arrives. An audit outside the engine fails the run if a pod did not fit, or was refused though it fitted.
"""

import statistics
from pathlib import Path

from benchmarks import _azure as azure
from benchmarks import _openb as openb
from benchmarks._report import Report, data_folder, options

SEEDS = range(42, 52)
# Percent allocated: our target, and what the authors of FGD published for it and for best fit.
POD_LISTS = {
    "default": (95.9, 95.39, 93.08),
    "gpuspec33": (95.8, 94.55, 93.09),
    "multigpu50": (97.4, 97.18, 95.74),
}
DECISIONS_PER_S = 5_000
AZURE_NODE = azure.Size(cores=64, memory_gb=128)


def gpu_pods(report: Report, node_list: Path, pod_list: Path, seeds: range) -> None:
    name = pod_list.stem.removeprefix("openb_pod_list_")
    target, fgd, best_fit = POD_LISTS.get(name, (None, None, None))
    nodes, pods = openb.read_nodes(node_list), openb.read_pods(pod_list)
    outcomes = [openb.replay(nodes, pods, seed) for seed in seeds]
    allocated = [outcome.allocated for outcome in outcomes]
    rate = sum(outcome.decisions for outcome in outcomes) / sum(outcome.cpu_s for outcome in outcomes)
    report.section(f"openb, {name}: GPUs allocated once 130% has arrived, seeds {seeds[0]} to {seeds[-1]}")
    report.figure("pack, mean", statistics.mean(allocated), "%", target, digits=2)
    if len(allocated) > 1:
        report.figure("pack, standard deviation", statistics.stdev(allocated), "%", digits=2)
    if fgd and best_fit:
        report.figure("FGD, as published", fgd, "%", digits=2)
        report.figure("best fit, as published", best_fit, "%", digits=2)
    report.figure("speed", rate, "decisions per CPU-second", DECISIONS_PER_S)


def virtual_machines(report: Report, path: Path, node: azure.Size) -> None:
    trace = azure.read(path)
    bound = azure.volume_bound(trace, node)
    hours = azure.STEP_S / 3600
    report.section(f"Azure, on nodes of {node.cores:g} cores and {node.memory_gb:g} GB")
    report.figure("volume bound", sum(bound) * hours, "node-hours")
    for name, policy in (("pack", azure.Pack), ("best fit", azure.BestFit)):
        used = sum(azure.nodes_in_use(trace, policy(node, 2 * max(bound) + 8)))
        report.figure(name, used * hours, f"node-hours, {used / sum(bound) - 1:.2%} above the bound")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument(
        "--pods", type=Path, action="append", help="a pod list in openb's format, and no other"
    )
    parser.add_argument("--nodes", type=Path, help="a node list in openb's format")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="how many, from 42 (default 10)")
    parser.add_argument("--only", choices=("openb", "azure"))
    parser.add_argument("--azure-node", type=float, nargs=2, default=AZURE_NODE, metavar=("CORES", "GB"))
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error(f"--seeds must be at least 1, not {arguments.seeds}")
    for path in (*(arguments.pods or ()), arguments.nodes):
        if path and not path.is_file():
            parser.error(f"there is no file {path}")
    report, traces = Report(), data_folder() / "traces"
    if arguments.only != "azure":
        node_list = arguments.nodes or traces / "openb" / openb.NODE_LIST
        for path in arguments.pods or [traces / "openb" / f"openb_pod_list_{name}.csv" for name in POD_LISTS]:
            if absent := next((file for file in (node_list, path) if not file.is_file()), None):
                report.skip(path.stem, f"{absent} is missing; it is published in {openb.SOURCE}")
            else:
                gpu_pods(report, node_list, path, range(SEEDS[0], SEEDS[0] + arguments.seeds))
    if arguments.only == "azure" or not (arguments.only or arguments.pods):
        if (path := traces / "azure" / azure.FILE).is_file():
            virtual_machines(report, path, azure.Size(*arguments.azure_node))
        else:
            report.skip("Azure", f"{path} is missing; it is derived from {azure.SOURCE}")
    report.finish(arguments.check)


if __name__ == "__main__":
    main()
