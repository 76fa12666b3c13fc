import pytest

from orlop.control import apps, nodes, volumes
from orlop.model.scaling import MachineSpec
from orlop.model.spec import Mode, Mount, RestartPolicy
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, service
from tests.scaling.support import LARGE, SMALL, Elastic


def test_a_pool_returns_to_zero_after_its_idle_time_and_global_tasks_do_not_hold_it():
    cluster = Elastic(SMALL)
    cluster.submit(service("logs", mode=Mode.GLOBAL), app="infra")
    cluster.up(service("web", 4, cpu=1))
    cluster.do(apps.remove, "app")
    cluster.advance(115)
    assert cluster.fleet() == {"small": 2}
    assert "has not been idle for 2m yet" in cluster.why_node(next(iter(cluster.state.nodes)))
    cluster.advance(15)
    assert (cluster.fleet(), cluster.state.nodes, cluster.state.machines) == ({}, {}, {})


def test_idle_time_begins_anew_after_any_work():
    cluster = Elastic(SMALL)
    for _ in range(4):
        cluster.up(
            service("job", cpu=1, image="brief", mode=Mode.REPLICATED_JOB, restart=RestartPolicy("no"))
        )
        cluster.do(apps.remove, "app")
        cluster.advance(100)
    assert (cluster.provider.bought, cluster.fleet()) == (1, {"small": 1})


def test_the_minimum_stays_and_zones_shrink_evenly():
    cluster = Elastic(SMALL, zones=("x", "y"), min_nodes=2)
    cluster.up(service("web", 6, cpu=2))
    cluster.do(apps.remove, "app")
    cluster.advance(2000)
    assert cluster.zones() == {"x": 1, "y": 1}
    assert cluster.why_pool().count("min_nodes keeps 2 nodes") == 2


def half_empty(spec):
    """Two small nodes, each with one replica of `spec` and room for another."""
    cluster = Elastic(SMALL)
    cluster.up(service("filler", 2, cpu=1, max_per_node=1), app="filler")
    cluster.submit(spec)
    cluster.advance(10)
    cluster.do(apps.remove, "filler")
    assert list(cluster.spread(spec.name).values()) == [1, 1]
    return cluster


def test_an_overcommit_ratio_that_leaves_none_of_a_resource_does_not_stop_the_planner():
    cluster = Elastic(MachineSpec("m", {"cpu": 2, "licences": 1}), pool={"overcommit": {"licences": 0.0001}})
    cluster.up(service("web", cpu=1))
    cluster.advance(1000)
    assert "web fits nowhere else" in cluster.why_pool()


def test_work_is_merged_onto_fewer_nodes_without_a_gap_in_service():
    cluster = half_empty(service("web", 2, cpu=1, health=CHECKED))
    serving = cluster.track(lambda: cluster.ready("web"))
    cluster.advance(250)
    assert cluster.fleet() == {"small": 2}
    cluster.advance(5000)
    assert (cluster.fleet(), cluster.provider.bought, min(serving)) == ({"small": 1}, 2, 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mounts": (Mount("volume", "/data"),)}, "it holds the data"),
        ({"mode": Mode.REPLICATED_JOB}, "it runs the job app/web"),
        ({"never_twice": True}, "must never run twice"),
        ({"max_per_node": 1}, "app/web fits nowhere else"),
        ({"anti_affinity": ("web",)}, "app/web fits nowhere else"),
    ],
)
def test_a_node_stays_if_its_work_cannot_move(fields, cause):
    cluster = half_empty(service("web", 2, cpu=1, **fields))
    before = cluster.running("web")
    cluster.advance(5000)
    assert cluster.running("web") == before
    assert cluster.why_pool().count(cause) == 2


def test_data_keeps_its_node_after_its_app_has_gone_until_an_operator_gives_it_up():
    cluster = Elastic(SMALL)
    cluster.up(service("db", cpu=1, mounts=(Mount("volume", "/data", "app_data"),)))
    cluster.do(apps.remove, "app")
    cluster.advance(5000)
    assert cluster.fleet() == {"small": 1}
    cluster.do(volumes.forget, "app_data")
    cluster.advance(5)
    assert cluster.fleet() == {}


def test_a_node_that_no_provider_made_takes_work_and_is_never_released():
    cluster = Elastic(SMALL)
    cluster.up(service("web", cpu=1))
    cluster.add_node("mine", {"cpu": 2})
    cluster.add_node("spare", {"cpu": 0.5})
    cluster.advance(5000)
    assert (cluster.fleet(), cluster.spread("web")) == ({}, {"mine": 1})
    assert "it stays, because no provider made it" in cluster.why_node("spare")


def test_a_node_that_runs_a_server_or_is_cordoned_stays():
    cluster = Elastic(SMALL)
    cluster.up(service("web", 2, cpu=2))
    first, second = cluster.state.nodes
    cluster.state.findings.servers = frozenset([first])
    cluster.change_node(second, availability="cordoned")
    cluster.do(apps.remove, "app")
    cluster.advance(1000)
    assert "a server runs there" in cluster.why_node(first)
    assert "an operator has left it cordoned" in cluster.why_node(second)


def test_a_spread_that_was_asked_for_is_not_given_up():
    cluster = Elastic(SMALL, zones=("x", "y"))
    cluster.up(service("filler", 2, cpu=1, max_per_node=1), app="filler")
    cluster.up(service("web", 2, cpu=1, spread=("zone",)))
    cluster.do(apps.remove, "filler")
    cluster.advance(5000)
    assert cluster.zones() == {"x": 1, "y": 1}


def test_a_large_node_is_swapped_for_a_small_one_and_several_small_for_a_large():
    cluster = Elastic(SMALL, LARGE)
    cluster.up(service("web", 8, cpu=1))
    cluster.do(apps.scale, "app", {"web": 2})
    serving = cluster.track(lambda: cluster.ready("web"))
    cluster.advance(3000)
    assert (cluster.fleet(), cluster.provider.bought, min(serving)) == ({"small": 1}, 2, 2)
    for count in (4, 6, 8):
        cluster.do(apps.scale, "app", {"web": count})
        cluster.advance(100)
    assert cluster.fleet() == {"small": 4}
    cluster.advance(20_000)
    assert (cluster.fleet(), cluster.provider.bought, cluster.ready("web")) == ({"large": 1}, 6, 8)


def test_a_swap_is_seen_through_though_its_new_node_is_idle_at_first():
    cluster = Elastic(SMALL, LARGE, idle_time_s=0, settle_time_s=0)
    cluster.up(service("web", 8, cpu=1))
    cluster.do(apps.scale, "app", {"web": 2})
    cluster.advance(1000)
    assert (cluster.fleet(), cluster.provider.bought) == ({"small": 1}, 2)


def test_slots_that_the_slot_rule_would_buy_back_are_not_merged_away():
    cluster = Elastic(wait_count=0)
    cluster.submit(service("web", 2, cpu=1), service("huge", cpu=5))
    cluster.advance(3000)
    assert cluster.provider.bought == 2


def test_a_release_is_called_off_if_the_work_does_not_start_elsewhere():
    cluster = half_empty(service("web", 2, cpu=1))
    before = cluster.running("web")
    cluster.script = lambda task, spec: Behaviour(start_error="the registry is down")
    cluster.until(lambda: cluster.events("kept"), 1000)
    cluster.advance(10)
    assert (cluster.running("web"), len(cluster.tasks("web")), cluster.fleet()) == (before, 2, {"small": 2})
    assert all(node.condition == "ready" for node in cluster.state.nodes.values())


def test_removing_a_node_releases_its_machine():
    cluster = Elastic(SMALL, min_nodes=1)
    cluster.until(lambda: cluster.state.nodes)
    (name,) = cluster.state.nodes
    cluster.do(nodes.remove_node, name)
    cluster.advance(100)
    assert name not in cluster.provider.machines
    assert cluster.fleet() == {"small": 1}
