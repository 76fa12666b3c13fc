import psutil
import pytest

from tests.local.harness import sleeper

pytestmark = pytest.mark.slow


def test_a_process_is_paused_and_unpaused_and_a_wrong_order_names_its_state(cluster):
    def stopped():
        return [psutil.Process(task["pid"]).status() == psutil.STATUS_STOPPED for task in cluster.ps("shop")]

    cluster.up("shop", worker=sleeper(2))
    cluster.orlop("pause", "-p", "shop", "worker.2")
    assert [task["state"] for task in cluster.ps("shop")] == ["running", "paused"]
    assert stopped() == [False, True]
    assert "worker.2 is paused" in cluster.orlop("pause", "-p", "shop", "worker.2", check=1).stderr
    assert "worker is not a guest" in cluster.orlop("vm", "suspend", "-p", "shop", check=1).stderr
    cluster.orlop("unpause", "-p", "shop")
    assert stopped() == [False, False]
