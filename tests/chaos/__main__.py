"""Runs faults against a real cluster under a stream of deploys, and exits 1 on any violation."""

import argparse
import contextlib
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from orlop.client import OrlopError
from tests.chaos.checks import Checks
from tests.chaos.faults import Faults
from tests.chaos.rig import Rig, inside
from tests.chaos.work import Work
from tests.lab import Lab
from tests.support import until

QUICK = (
    "stop the leader",
    "pause the leader",
    "partition the leader",
    "kill ZooKeeper's leader",
    "kill an agent",
)
LAST = "kill the leader, and lose its disk"


def parse_arguments():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="six faults and 1,000 tasks; no time is judged")
    parser.add_argument("--faults", type=int, default=50, help="how many (50)")
    parser.add_argument("--tasks", type=int, help="how many the stand-in nodes hold (10,000)")
    parser.add_argument("--only", action="append", metavar="FAULT", help="this fault alone, by its name")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="picks the faults")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the logs there, even if all is well")
    return parser.parse_args()


def choose(options, catalogue, rng):
    """Every kind comes up before any comes again, and the leader's twice as often as the others."""
    if unknown := set(options.only or ()) - set(catalogue):
        sys.exit(f"there is no fault {unknown.pop()!r}; there are: {', '.join(catalogue)}")
    if options.quick and not options.only:
        return list(QUICK)
    deck = options.only or [*catalogue, *(name for name in catalogue if " the leader" in name)]
    chosen = []
    while len(chosen) < options.faults - 1:
        chosen += rng.sample(deck, len(deck))
    return chosen[: max(0, options.faults - 1)]


def recover(rig):
    def is_whole():
        with contextlib.suppress(OrlopError):
            epoch = max(
                int(e) for s in rig.servers for e in re.findall(r"leading +epoch=(\d+)", s.log.read_text())
            )
            connected = all(rig.epochs_obeyed(agent)[-1:] == [epoch] for agent in rig.agents.values())
            return connected and all(node.state == "ready" for node in rig.client().nodes())
        return False

    rig.ensemble.wait()
    rig.leader()
    until(is_whole, "every node to be ready, and with the leader", 180)


def run(rig, options):
    rng, work = random.Random(options.seed), Work(rig)
    faults = Faults(rig, work, rng)
    names = [*choose(options, faults.catalogue, rng), LAST]
    work.lay_out(options.tasks or (1_000 if options.quick else 10_000))
    print(f"seed {options.seed}: {len(names)} faults, {len(work.steady):,} steady tasks", flush=True)
    checks, violations, late, slowest = Checks(rig, work), [], 0, {}
    with work.streaming():
        for number, name in enumerate(names, 1):
            time.sleep(rng.uniform(0.5, 1.5))
            faults.catalogue.get(name, faults.lose_leaders_disk)()
            recover(rig)
            what, took_s, limit_s = faults.timing
            found = checks.all()
            is_late = limit_s and took_s > limit_s and not options.quick
            late += bool(is_late)
            slowest[name] = max(took_s, slowest.get(name, 0))
            remark = f", LATE for the limit of {limit_s:g} s" if is_late else ""
            print(f"{number:3}. {name}: {what} after {took_s:.2f} s{remark}", flush=True)
            print(*(f"     VIOLATION: {text}\n" for text in found), sep="", end="", flush=True)
            violations += found
    work.clear()
    print(
        "\nThe slowest of each kind:",
        *(f"{s:7.2f} s  {name}" for name, s in sorted(slowest.items())),
        sep="\n",
    )
    print(f"\n{len(names)} faults, {work.writes:,} writes, {len(violations)} violations, {late} late")
    return not (violations or late)


def run_in(lab, options):
    passed, rig = False, Rig(lab, process_agents=1 if options.quick else 3)
    try:
        with rig:
            passed = run(rig, options)
    except (AssertionError, OrlopError, subprocess.TimeoutExpired) as error:
        print(f"VIOLATION: {error}")
    finally:
        if options.logs or not passed:
            kept = options.logs or Path(tempfile.mkdtemp(prefix="orlop-chaos-"))
            kept.mkdir(exist_ok=True)
            for log in filter(Path.exists, rig.logs()):
                shutil.copy(log, kept / f"{log.parent.name}-{log.name}")
            print(f"The logs are in {kept}.")
    return passed


def main():
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Lab(2, registry=False) as lab, inside(lab.hub):
            return 0 if run_in(lab, options) else 1
    except (pytest.skip.Exception, pytest.fail.Exception) as reason:
        print("missing:", re.sub("^(needs|missing:) |; .*", "", str(reason)))
        return 2


if __name__ == "__main__":
    sys.exit(main())
