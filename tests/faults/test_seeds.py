"""The first few hundred seeds. `scripts/faults --tell SEED` shows what happened in one that fails."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.conftest import ROOT
from tests.faults import nemesis
from tests.faults.run import Run

SEEDS = 200
# Paths that a change to the simulation could easily stop reaching, while every seed still passed.
RARE = (
    "fenced commit",
    "lost message",
    "stale order refused",
    "slot taken down",
    *(f"event: {kind}" for kind in ("lost", "replaced", "preempted", "held", "stop-first", "rollback")),
    *(f"event: {kind}" for kind in ("resumed", "healing", "not-joined", "released", "clock")),
)


def play(seed):
    run = Run(seed)
    try:
        run.play()
    except Exception as error:
        error.add_note(f"See `scripts/faults --tell {seed}`.")
        raise
    return run.seen


@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + 10))
def test_a_seed_stays_safe_and_converges(seed):
    play(seed)


@pytest.mark.slow
def test_hundreds_of_seeds_stay_safe_and_converge_and_meet_every_fault():
    seen = sum(map(play, range(SEEDS)), Counter())
    assert [what for what in (*nemesis.CHANCES, *nemesis.ACTS, *RARE) if not seen[what]] == []


@pytest.mark.slow
def test_a_seed_replays_exactly_whatever_the_hash_seed_and_whatever_ran_before_it():
    here = [f"seed {seed}: {Run(seed).play()}" for seed in reversed(range(8))][::-1]
    assert len({line.split()[-1] for line in here}) == 8
    for hash_seed in ("1", "2"):
        command = [sys.executable, "-m", "tests.faults", "--seeds=8", "--jobs=1", "--digests"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        assert subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines() == here
