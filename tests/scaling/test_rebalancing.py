from collections import Counter

import pytest

from orlop.control import rebalancing
from orlop.control.scaling import rebalance
from orlop.model.errors import Conflict
from orlop.model.spec import Mode, Mount, UpdatePolicy
from orlop.model.views import RebalanceRequest
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, service
from tests.scaling.support import Elastic


def run(cluster, **fields):
    request = RebalanceRequest(**fields)
    proposals = rebalancing.propose(*rebalance.question(cluster.state, request))
    return cluster.do(rebalance.answer, proposals, request.dry_run)


def test_the_fewest_moves_restore_the_spread_one_at_a_time_and_a_dry_run_makes_none():
    cluster = Elastic(count=2)
    cluster.up(service("web", 7, health=CHECKED))
    cluster.add_node("c", {"cpu": 8})
    before = cluster.running("web")
    planned = run(cluster, dry_run=True)
    cluster.advance(100)
    assert cluster.running("web") == before
    counts = cluster.track(lambda: (cluster.ready("web"), len(cluster.running("web"))))
    assert run(cluster) == planned
    with pytest.raises(Conflict, match="2 earlier moves"):
        run(cluster)
    cluster.advance(100)
    assert sorted(cluster.spread("web").values()) == [2, 2, 3]
    assert len(before.keys() - cluster.running("web").keys()) == len(planned) == 2
    assert (min(ready for ready, _ in counts), max(running for _, running in counts)) == (7, 8)
    assert run(cluster) == []


def test_zones_count_before_nodes():
    cluster = Elastic()
    for name in "abc":
        cluster.add_node(name, {"cpu": 8}, {"zone": "x"})
    cluster.up(service("web", 6))
    cluster.add_node("d", {"cpu": 8}, {"zone": "y"})
    assert [move.node for move in run(cluster)] == ["d"] * 3
    cluster.advance(100)
    assert cluster.spread("web") == {"a": 1, "b": 1, "c": 1, "d": 3}


@pytest.mark.parametrize("strategy", ["spread", "fewest-tasks", "least-loaded"])
def test_single_replicas_are_evened_out(strategy):
    cluster = Elastic(count=1)
    cluster.up(*(service(f"s{n}", cpu=1, strategy=strategy) for n in range(6)))
    cluster.add_node("b", {"cpu": 8})
    cluster.add_node("c", {"cpu": 8})
    assert Counter(move.node for move in run(cluster)) == {"b": 2, "c": 2}


def test_what_must_not_move_or_wants_to_be_packed_stays():
    cluster = Elastic(count=1)
    cluster.submit(
        service("db", 2, mounts=(Mount("volume", "/data"),)),
        service("job", 2, mode=Mode.REPLICATED_JOB),
        service("once", 2, never_twice=True),
        service("down", 2, update=UpdatePolicy(order="stop-first")),
        service("dense", 2, strategy="pack"),
        service("fixed", 2, constraints=("node.name == a",)),
    )
    cluster.advance(10)
    cluster.add_node("b", {"cpu": 8})
    assert run(cluster) == []


def test_only_the_chosen_app_moves():
    cluster = Elastic(count=1)
    for app in ("one", "two"):
        cluster.up(service("web", 2), app=app)
    cluster.add_node("b", {"cpu": 8})
    assert {move.app for move in run(cluster, app="two")} == {"two"}


@pytest.mark.parametrize("unasked", [False, True])
def test_a_move_makes_room_for_a_waiting_task(unasked):
    cluster = Elastic(count=2, cpu=4)
    cluster.set_pool(rebalance=unasked)
    cluster.up(service("web", 2, cpu=2))
    cluster.submit(service("wide", cpu=4), app="other")
    if not unasked:
        cluster.advance(100)
        assert [move.reason for move in run(cluster)] == ["to make room for other/wide"]
    cluster.advance(100)
    assert (cluster.ready("wide", "other"), cluster.ready("web"), len(cluster.events("move"))) == (1, 2, 1)


def test_a_pool_rebalances_itself_when_a_node_returns_but_only_if_asked_to():
    for unasked, spread in ((False, {"a": 4}), (True, {"a": 2, "b": 2})):
        cluster = Elastic(count=2)
        cluster.set_pool(rebalance=unasked)
        cluster.up(service("web", 4))
        cluster.power_off("b")
        cluster.advance(100)
        cluster.restart_agent("b")
        cluster.advance(100)
        assert cluster.spread("web") == spread


def test_a_move_that_fails_is_called_off_and_the_old_task_serves_on():
    cluster = Elastic(count=1)
    cluster.up(service("web", 2))
    before = cluster.running("web")
    cluster.add_node("b", {"cpu": 8})
    cluster.script = lambda task, spec: Behaviour(start_error="no such image")
    assert len(run(cluster)) == 1
    cluster.advance(100)
    assert (cluster.running("web"), len(cluster.tasks("web"))) == (before, 2)
    assert "a move is called off: web." in cluster.events("move")[-1]


def test_moves_outlast_the_server():
    cluster = Elastic(count=1)
    cluster.up(service("web", 6))
    cluster.add_node("b", {"cpu": 8})
    run(cluster)
    cluster.restart_server()
    cluster.advance(100)
    assert cluster.spread("web") == {"a": 3, "b": 3}
