"""Azure's trace on a pool that grows and shrinks: Orlop's autoscaler beside Galaxy's slot rule.

Both run in the simulator, on the real scheduler with the strategy `pack`, at their defaults. A machine
boots in 120 s, has 4 GB for each vCPU, and costs its vCPUs for as long as it exists. Orlop may mix the sizes.
The slot rule is run with each size, and its cheapest is the one to beat. The whole trace takes minutes a run.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import _azure as azure
from benchmarks._report import Report, data_folder, options
from orlop.control import nodes
from orlop.control.core import Plan
from orlop.control.planner import Buy, Decision, Phase, Release
from orlop.control.planner.groups import slot_delta
from orlop.control.scaling.autoscaler import Answer, Question, think
from orlop.model.records import DEFAULT_POOL, Task
from orlop.model.scaling import MachineSpec, Scaling
from orlop.model.views import PoolChange
from orlop.simulation.agents import Behaviour
from orlop.simulation.replay import Replay
from orlop.simulation.traces import Arrival
from orlop.simulation.world import World

SIZES = (32, 64, 96)
BOOT_S = 120
GB = 10**9


class Result(NamedTuple):
    cost: float  # In vCPU-hours.
    waits: Counter[float]  # A VM that still waits at the end counts with its wait so far.
    left_waiting: int
    moves: int
    machines: int
    cpu_s: float

    def wait_s(self, rank: float) -> float:
        left = math.ceil(self.waits.total() * rank / 100)
        for seconds in sorted(self.waits):
            if (left := left - self.waits[seconds]) <= 0:
                return seconds
        return 0.0


def slot_rule(question: Question) -> Answer:
    """Galaxy's rule without its defects: a slot is a CPU, and neither memory nor fit is looked at."""
    picture, decision = question.picture, Decision()
    ((pool, rules),) = ((supply.pool, supply.scaling) for supply in picture.supplies)
    (kind,) = rules.types
    size = kind.resources["cpu"]
    ready = [member for member in picture.members if member.phase is Phase.READY]
    coming = sum(member.phase is Phase.COMING for member in picture.members)

    def has_passed(moment: float) -> bool:
        if picture.now <= moment:
            decision.next_at = min(decision.next_at, moment + 0.001)
        return picture.now > moment

    used = sum(member.load.get("cpu", 0) for member in ready)
    if picture.waiting and has_passed(min(each.since for each in picture.waiting) + rules.wait_time_s):
        used += sum(each.request.count * each.request.resources["cpu"] for each in picture.waiting)
    delta = slot_delta(rules, used, len(ready) * size, coming * size)
    decision.buy = [Buy(pool, kind.name, "", {}, {}, size, kind.price, "by the slot rule")] * math.ceil(
        delta / size
    )
    if coming or decision.buy:
        decision.provided_for = {each.request.name for each in picture.waiting}
    idle = [m for m in ready if not m.work and has_passed(m.freed_at + rules.idle_time_s)]
    decision.release = [
        Release(member.node.name, "it is idle") for member in idle[: max(0, int(-delta // size))]
    ]
    return Answer(question, [], decision)


def arrivals(trace: list[list[azure.Batch]], kind: str) -> Iterator[Arrival]:
    """Alike VMs of one step are one service."""
    for step, batches in enumerate(trace):
        alike = Counter[tuple[azure.Size, int | None]]()
        for batch in batches:
            alike[batch.size, batch.steps] += batch.vms
        for (size, steps), count in alike.items():
            resources = {"cpu": size.cores, "memory": size.memory_gb * GB}
            yield Arrival(step * azure.STEP_S, resources, steps and steps * azure.STEP_S, count, kind=kind)


def replay(
    trace: list[list[azure.Batch]], sizes: tuple[int, ...], policy: Callable[[Question], Answer], kind: str
) -> Result:
    began = time.process_time()
    world = World(lambda task, spec: Behaviour(start_s=0, stop_s=0))
    world.provider.boot_s, world.scaler.think = BOOT_S, policy
    types = tuple(
        MachineSpec(f"m{size}", {"cpu": size, "memory": 4 * size * GB}, price=size) for size in sizes
    )
    settings = PoolChange("pack", scaling=Scaling("fake", types=types))
    world.write(partial(nodes.set_pool, name=DEFAULT_POOL, change=settings, create=False))
    waits, moves = Counter[float](), Counter[str]()

    def count(plan: Plan) -> None:
        for what, _, before, after in plan.changes:
            if what is Task and after and after.node and not (before and before.node):
                if after.replaces:
                    moves[after.service] += 1
                else:
                    waits[round(after.placed_at - after.created_at)] += 1

    world.on_commit.append(count)
    Replay(world, arrivals(trace, kind)).run_to(len(trace) * azure.STEP_S)
    left = [task for task in world.state.tasks.values() if not (task.node or task.replaces)]
    waits.update(round(world.now - task.created_at) for task in left)
    provider = world.provider
    return Result(
        provider.cost(world.now),
        waits,
        len(left),
        moves.total(),
        provider.bought,
        time.process_time() - began,
    )


def show(report: Report, title: str, result: Result, rival: Result | None = None) -> None:
    report.section(title)
    report.figure("cost", result.cost, "vCPU-hours", at_most=rival and math.ceil(rival.cost) - 1)
    report.figure(
        "wait, mean", sum(s * n for s, n in result.waits.items()) / result.waits.total(), "s", digits=1
    )
    report.figure("wait, 95th percentile", result.wait_s(95), "s", at_most=rival and rival.wait_s(95))
    report.figure("wait, 99th percentile", result.wait_s(99), "s")
    report.figure("wait, longest", result.wait_s(100), "s")
    report.figure("still waiting at the end", result.left_waiting, "VMs")
    report.figure("moves", result.moves, "")
    report.figure("machines bought", result.machines, "")
    report.figure("time to simulate", result.cpu_s, "CPU-seconds")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--hours", type=float, help="replay only the first so many hours")
    parser.add_argument("--pinned", action="store_true", help="run the VMs as jobs, which are never moved")
    parser.add_argument("--only", choices=("orlop", *map(str, SIZES)), help="one run, and no comparison")
    arguments, report = parser.parse_args(), Report()
    path = data_folder() / "traces" / "azure" / azure.FILE
    if not path.is_file():
        report.skip("Azure", f"{path} is missing; it is derived from {azure.SOURCE}")
        return
    trace, kind = azure.read(path), "job" if arguments.pinned else "service"
    if arguments.hours:
        trace = trace[: max(1, int(arguments.hours * 3600 / azure.STEP_S))]
    report.section(f"{sum(batch.vms for step in trace for batch in step):,} VMs")
    poured = sum(azure.volume_bound(trace, azure.Size(1, 4))) * azure.STEP_S / 3600
    report.figure("cost, if VMs could be poured and none waited", poured, "vCPU-hours")
    rivals = []
    for size in (size for size in SIZES if arguments.only in (None, str(size))):
        rivals.append(replay(trace, (size,), slot_rule, kind))
        show(report, f"The slot rule, with {size} vCPUs", rivals[-1])
    if arguments.only in (None, "orlop"):
        best = min(rivals, key=lambda rival: rival.cost, default=None)
        show(report, "Orlop", replay(trace, SIZES, think, kind), best)
    report.finish(arguments.check)


if __name__ == "__main__":
    main()
