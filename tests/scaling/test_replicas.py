import pytest

from orlop.control import apps
from orlop.control.reports import apply_report
from orlop.model.errors import Invalid
from orlop.model.node import Usage
from orlop.model.spec import Autoscale
from orlop.model.wire import Report
from tests.control.harness import Cluster, service, with_image

RULE = Autoscale(10, 2, {"cpu": 0.5, "memory": 0.8}, window_s=60)
WEB = service("web", reservations={"cpu": 1, "memory": 1000}, autoscale=RULE)


def load(cluster, seconds, cpu, memory=0, silent=0):
    """The load is shared out over the tasks that run. Returns the replicas at the end."""
    for _ in range(seconds // 3):
        running = list(cluster.running("web"))
        usage = dict.fromkeys(running[silent:], Usage(cpu / len(running), memory // len(running)))
        cluster.do(apply_report, "a", Report(usage=usage))
        cluster.advance(3)
    return cluster.state.services["app/web"].replicas


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.add_node("a", {"cpu": 64, "memory": 10**6})
    assert cluster.up(WEB).ready == 2
    return cluster


def test_it_follows_the_load_between_its_bounds(cluster):
    assert load(cluster, 30, cpu=2) == 4
    assert "50% of their cpu (target 50%)" in cluster.why("web")
    assert load(cluster, 30, cpu=2, memory=4800) == 6
    assert load(cluster, 90, cpu=40) == 10
    assert load(cluster, 90, cpu=0) == 2


def test_neither_a_spike_nor_a_lull_nor_a_small_drift_moves_it(cluster):
    assert load(cluster, 60, cpu=2) == 4
    sizes = cluster.track(lambda: cluster.state.services["app/web"].replicas)
    for seconds, cpu in ((9, 9), (30, 2), (45, 0.1), (30, 2), (90, 2.15), (90, 1.85)):
        load(cluster, seconds, cpu)
    assert set(sizes) <= {4}
    assert len(cluster.events("scaled")) == 1


def test_tasks_that_report_nothing_are_not_taken_for_idle(cluster):
    assert load(cluster, 60, cpu=3) == 6
    assert load(cluster, 120, cpu=3, silent=4) == 6
    cluster.advance(1000)
    assert "no task has reported" in cluster.why("web")
    assert load(cluster, 30, cpu=0) == 6


def test_a_restarted_server_waits_out_the_window_before_it_shrinks(cluster):
    assert load(cluster, 60, cpu=3) == 6
    cluster.restart_server()
    assert load(cluster, 45, cpu=0) == 6
    assert load(cluster, 30, cpu=0) == 2


def test_a_deploy_keeps_the_size_and_scaling_by_hand_keeps_to_the_bounds(cluster):
    assert load(cluster, 60, cpu=3) == 6
    assert cluster.up(with_image(WEB, "v2")).ready == 6
    with pytest.raises(Invalid, match="autoscales from 2 to 10"):
        cluster.do(apps.scale, "app", {"web": 11})
