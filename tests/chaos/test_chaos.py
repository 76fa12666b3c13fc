import subprocess

import pytest

from tests.chaos.checks import stale_orders
from tests.conftest import ROOT
from tests.support import missing


@pytest.mark.docker
@pytest.mark.zookeeper
@pytest.mark.timeout(600)
def test_a_few_real_faults_cost_nothing():
    with subprocess.Popen([ROOT / "scripts/chaos", "--quick"], stdout=subprocess.PIPE, text=True) as chaos:
        try:
            said = chaos.stdout.read()
        except BaseException:
            chaos.terminate()  # Not killed, so that it takes its machines down.
            raise
    if chaos.returncode == 2 and said.startswith("missing: "):
        missing(said.removeprefix("missing: ").strip())
    assert chaos.returncode == 0 and "6 faults" in said, said


def test_orders_of_a_deposed_leader_are_told_from_late_ones():
    starts = {1: 0, 2: 10, 4: 15}
    assert not list(stale_orders([("a", 2, 11), ("b", 1, 10), ("b", 4, 99), ("b", 4, None)], starts))
    assert list(stale_orders([("a", 2, None), ("a", 1, 5), ("b", 2, 16)], starts)) == [
        "a took orders of epoch 1 after those of epoch 2",
        "b took order 16 of epoch 2, which had ended at 15",
    ]
