"""Orlop beside Nomad, Kubernetes and Swarm, back to back on the same work.

It needs root, for network namespaces that nothing can leave, the packages of `scripts/test --all`, and the
peers:

    micromamba create -y -p .tools/peers -c conda-forge nomad kubernetes-server etcd
"""

import asyncio
import os
import signal
import statistics
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from benchmarks._peers import placing, running
from benchmarks._peers.kubernetes import Kubernetes
from benchmarks._peers.nomad import Nomad
from benchmarks._peers.orlop import Orlop, OrlopOnZooKeeper
from benchmarks._peers.placing import Figures
from benchmarks._peers.scheduler import PROGRAMS, Scheduler
from benchmarks._report import Report, options
from orlop.agent.drivers.process.keeper.spawn import become_subreaper

Sides = dict[str, Callable[[], Awaitable[Figures]]]

RATE = "tasks a second"
_ISOLATED = "ORLOP_BENCH_ISOLATED"


def on(work: Callable[..., Awaitable[Figures]], *kinds: type[Scheduler], **arguments: Any) -> Sides:
    async def run(kind: type[Scheduler]) -> Figures:
        async with kind() as scheduler:
            return await work(scheduler, **arguments)

    return {kind.name: partial(run, kind) for kind in kinds}


class Comparison:
    def __init__(self, runs: int, only: list[str]) -> None:
        self.report = Report()
        self._runs = runs
        self._only = only
        self._batch_rate = 0.0

    def measure(self, title: str, sides: Sides) -> dict[str, Figures]:
        """Sides take turns, so that a slow spell of the machine falls on all of them."""
        self.report.section(title)
        found: dict[str, list[Figures]] = {name: [] for name in sides if name in self._only or not self._only}
        for _ in range(self._runs):
            for name, runs in found.items():
                runs.append(asyncio.run(sides[name]()))
        medians = {}
        for name, runs in found.items():
            medians[name] = {unit: statistics.median(run[unit] for run in runs) for unit in runs[0]}
            shown = ", ".join(f"{_number(value)} {unit}" for unit, value in medians[name].items())
            each = ", ".join(_number(next(iter(run.values()))) for run in runs)
            print(f"  {name:22}{shown}  (runs: {each})", flush=True)
        return medians

    def hold(self, found: dict[str, Figures], unit: str, peers: list[str], **target: float) -> None:
        """Holds Orlop's figure, as a multiple of the best peer's, against the target."""
        if all(name in found for name in ("Orlop", *peers)):
            best = (max if unit == RATE else min)(peers, key=lambda name: found[name][unit])
            ratio = found["Orlop"][unit] / found[best][unit]
            self.report.figure(f"Orlop's {unit}", ratio, f"times that of {best}", digits=3, **target)

    def batch(self) -> None:
        sides = on(
            placing.rate, Orlop, OrlopOnZooKeeper, Nomad, Kubernetes, nodes=5_000, services=100, replicas=100
        )
        found = self.measure("10,000 tasks in services of 100 onto 5,000 nodes", sides)
        self.hold(found, RATE, ["Nomad", "Kubernetes"], at_least=20)
        self._batch_rate = found.get("Orlop", {}).get(RATE, 0)

    def singles(self) -> None:
        sides = on(placing.rate, Orlop, Nomad, Kubernetes, nodes=1_000, services=2_000, replicas=1)
        found = self.measure("2,000 one-task services onto 1,000 nodes", sides)
        self.hold(found, RATE, ["Nomad", "Kubernetes"], at_least=3)

    def latency(self) -> None:
        found = self.measure("One task, until durably placed", on(placing.latency, Orlop, Nomad, Kubernetes))
        self.hold(found, "ms", ["Nomad", "Kubernetes"], at_most=1)

    def processes(self) -> None:
        found = self.measure("200 processes running", on(running.processes, Orlop, Nomad))
        self.hold(found, "s", ["Nomad"], at_most=1 / 4)
        self.hold(found, "MiB", ["Nomad"], at_most=1 / 20)

    def containers(self) -> None:
        for where, network in (("the default bridge", ""), ("a network of their own", running.NETWORK)):
            names = "Orlop", "Swarm", "Engine API"
            sides: Sides = {name: partial(running.containers, name, network) for name in names}
            self.hold(
                self.measure(f"50 containers running on {where}", sides), "s", ["Engine API"], at_most=1.1
            )

    def recovery(self) -> None:
        sides: Sides = {name: partial(running.recovery, name) for name in ("Orlop", "Swarm")}
        self.hold(self.measure("A killed container running again", sides), "s", ["Swarm"], at_most=1)

    def scale(self) -> None:
        found = self.measure("100,000 tasks on 5,000 nodes, and a restart", on(placing.scale, Orlop))["Orlop"]
        self.report.figure("memory at its peak", found["MiB"] * 2**20 / 1e6, "MB", at_most=1000)
        self.report.figure("nodes falsely lost", found["nodes lost"], "", at_most=0)
        if self._batch_rate:
            share = found[RATE] / self._batch_rate
            self.report.figure("rate", share, "times that of 10,000 tasks", at_least=0.5, digits=2)


PARTS = ("batch", "singles", "latency", "processes", "containers", "recovery", "scale")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _isolate() -> None:
    """Runs this again where there is only loopback, so that fixed ports are free and no peer can call
    home."""
    if os.geteuid():
        sys.exit("this benchmark needs root, to make network namespaces")
    os.environ[_ISOLATED] = "1"
    again = [sys.executable, "-m", "benchmarks", "peers", *sys.argv[1:]]
    os.execvp(
        "unshare", ["unshare", "--net", "--mount", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh", *again]
    )


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="only this work; may be repeated")
    parser.add_argument("--side", action="append", default=[], help="only this side, such as Orlop")
    parser.add_argument("--runs", type=int, default=3, help="a figure is the median of so many")
    given = parser.parse_args()
    if given.check and given.side:
        parser.error("--check needs every side")
    if given.side != ["Orlop"] and not (PROGRAMS / "nomad").exists():
        sys.exit(f"the peers are not in {PROGRAMS}; see --help, or set ORLOP_PEERS to their folder")
    if not os.environ.get(_ISOLATED):
        _isolate()
    become_subreaper()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    comparison = Comparison(given.runs, given.side)
    for part in given.part or PARTS:
        getattr(comparison, part)()
    comparison.report.finish(given.check)


if __name__ == "__main__":
    main()
