"""Pools, affinity, priorities, gangs, held room, explanations and plans."""

import pytest
from msgspec.structs import replace

from orlop.control import apps, nodes, why
from orlop.control.apps import Sealed
from orlop.control.dry_run import plan_deploy
from orlop.model.errors import Invalid
from orlop.model.spec import AppSpec, Dependency, Mode, RestartPolicy
from orlop.model.views import PoolChange
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, Cluster, service, with_image

JOB = {"mode": Mode.REPLICATED_JOB, "restart": RestartPolicy("no")}


def set_pool(cluster, name, **settings):
    cluster.do(nodes.set_pool, name, PoolChange(**settings), create=name != "default")


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("spread", [2, 2]),
        ("fewest-tasks", [2, 2]),
        ("least-loaded", [2, 2]),
        ("most-tasks", [4]),
        ("pack", [4]),
    ],
)
@pytest.mark.parametrize("set_on", ["pool", "service"])
def test_the_strategy_comes_from_the_service_or_else_its_pool(strategy, expected, set_on):
    cluster = Cluster(2)
    set_pool(cluster, "default", strategy=strategy if set_on == "pool" else "most-tasks")
    cluster.up(service("web", 4, cpu=1, strategy=strategy if set_on == "service" else ""))
    assert list(cluster.spread("web").values()) == expected


def test_short_lived_tasks_take_turns_under_fewest_tasks():
    cluster = Cluster(3)
    used = []
    for number in range(3):
        cluster.up(service("job", image="brief", strategy="fewest-tasks", **JOB), app=f"app{number}")
        used += cluster.spread("job", f"app{number}")
        cluster.advance(10)
    assert sorted(used) == ["a", "b", "c"]


def test_an_exclusive_pool_is_for_those_who_name_it():
    cluster = Cluster(1)
    set_pool(cluster, "fast", exclusive=True)
    cluster.add_node("f", {"cpu": 8}, pool="fast")
    cluster.up(service("web", 2), service("search", 2, pools=("fast",)))
    assert (cluster.spread("web"), cluster.spread("search")) == ({"a": 2}, {"f": 2})
    with pytest.raises(Invalid, match="Did you mean fast"):
        cluster.submit(service("web", pools=("fats",)))


def test_a_pools_overcommit_and_default_reservation_gate_placement():
    cluster = Cluster(1, cpu=2)
    set_pool(cluster, "default", default_reservation={"cpu": 1})
    cluster.submit(service("web", 5))
    cluster.advance(5)
    assert len(cluster.running("web")) == 2
    set_pool(cluster, "default", overcommit={"cpu": 2})
    cluster.restart_server()
    cluster.advance(5)
    assert len(cluster.running("web")) == 4


def test_gpu_shares_fill_a_device_and_are_remembered_across_a_restart():
    cluster = Cluster()
    cluster.add_node("g", {"cpu": 8, "gpu": 2})
    cluster.up(service("infer", 2, reservations={"gpu": 0.5}))
    cluster.restart_server()
    cluster.up(service("train", reservations={"gpu": 1}), app="train")
    shared = {task.devices for task in cluster.tasks("infer")}
    assert len(shared) == 1 and cluster.tasks("train", "train")[0].devices not in shared
    assert {task.devices for task in cluster.agents["g"].supervisor.tasks.values()} == {(0,), (1,)}


def test_affinity_follows_and_anti_affinity_avoids():
    cluster = Cluster(3)
    cache = service("cache", affinity=("api",))
    cluster.up(cache, service("api", target="b"), service("batch", 4, anti_affinity=("api",)))
    assert cluster.spread("cache") == {"b": 1} and "b" not in cluster.spread("batch")
    cluster.add_node("d", {"cpu": 8})
    cluster.up(service("api", target="d"))
    cluster.until(lambda: cluster.spread("cache") == {"d": 1}, limit_s=20)


@pytest.mark.parametrize(
    "constraint",
    ["node.ip == 10.0.1.0/24", "node.hostname == big", "node.role == manager", "engine.labels.disk == ssd"],
)
def test_constraints_see_what_the_agent_reports(constraint):
    cluster = Cluster(2)
    node = cluster.state.nodes["b"]
    facts = replace(node.facts, address="10.0.1.7", hostname="big", engine_labels={"disk": "ssd"})
    cluster.write(lambda state: state.put(replace(node, facts=facts, role="manager")))
    cluster.submit(service("web", 2, constraints=(constraint,)))
    assert [task.node for task in cluster.tasks("web")] == ["b", "b"]


def test_a_changed_constraint_moves_only_the_tasks_that_break_it():
    cluster = Cluster(3)
    cluster.up(service("web", 3))
    staying = {key for key, node in cluster.running("web").items() if node != "a"}
    cluster.up(service("web", 3, constraints=("node.hostname != a",)))
    assert "a" not in cluster.spread("web") and staying < cluster.running("web").keys()


def test_scaling_down_takes_the_unwell_and_the_stranded_first():
    cluster = Cluster(4)
    cluster.script = lambda task, spec: Behaviour(healthy=task.slot != 1)
    cluster.up(service("web", 4, health=CHECKED))
    by_slot = {task.slot: task for task in cluster.tasks("web")}
    cluster.change_node(by_slot[2].node, availability="cordoned")
    cluster.do(apps.scale, "app", {"web": 2})
    cluster.advance(5)
    assert sorted(task.slot for task in cluster.tasks("web")) == [3, 4]


def test_preemption_stops_the_least_work_that_suffices_and_the_victim_returns_later():
    cluster = Cluster(2, cpu=4)
    cluster.up(service("big", cpu=4, target="a"), service("small", 4, cpu=1, target="b"))
    cluster.up(service("urgent", cpu=2, priority=10), app="urgent")
    assert cluster.spread("urgent", "urgent") == {"b": 1}
    assert (len(cluster.running("big")), len(cluster.running("small"))) == (1, 2)
    assert len(cluster.events("preempted")) == 2
    cluster.do(apps.remove, "urgent")
    cluster.until(lambda: len(cluster.running("small")) == 4, limit_s=5)


def test_room_made_by_preemption_is_not_taken_back_as_it_comes_free():
    cluster = Cluster(1, cpu=4)
    cluster.script = lambda task, spec: Behaviour(stop_s=task.slot * 3)
    cluster.up(service("small", 4, cpu=1))
    cluster.submit(service("urgent", cpu=4, priority=1), app="urgent")
    assert "making room on a" in cluster.why("urgent", "urgent")
    cluster.until(lambda: cluster.running("urgent", "urgent"), limit_s=14)
    assert len(cluster.events("preempted")) == 4


def test_the_lowest_priority_goes_first_and_an_equal_one_never():
    cluster = Cluster(1, cpu=6)
    cluster.up(service("low", cpu=3, priority=-5), service("mid", cpu=1), service("peer", cpu=2, priority=5))
    cluster.up(service("urgent", cpu=1, priority=5), app="urgent")
    assert not cluster.running("low") and cluster.running("mid")
    cluster.submit(service("huge", cpu=5, priority=5), app="huge")
    cluster.advance(20)
    assert cluster.running("mid") and cluster.running("peer") and not cluster.running("huge", "huge")


@pytest.mark.parametrize(("preemptible", "is_preempted"), [(None, False), (True, True)])
def test_never_twice_work_is_preempted_only_if_it_opts_in(preemptible, is_preempted):
    cluster = Cluster(1, cpu=2)
    cluster.up(service("job", cpu=2, preemptible=preemptible, **JOB))
    cluster.submit(service("urgent", cpu=2, priority=1), app="urgent")
    cluster.advance(10)
    assert bool(cluster.running("urgent", "urgent")) == is_preempted


def gang(priority=0):
    return [
        service(name, count, cpu=2, gang="train", priority=priority)
        for name, count in (("chief", 1), ("worker", 3))
    ]


def test_a_gang_starts_all_together_or_not_at_all():
    cluster = Cluster(3, cpu=2)
    placed = cluster.track(
        lambda: sum(bool(t.node) for t in cluster.tasks("chief") + cluster.tasks("worker"))
    )
    cluster.submit(*gang())
    cluster.advance(100)
    assert "gang" in cluster.why("chief") and "gang" in cluster.why("worker")
    assert cluster.up(service("small", cpu=1, image="brief", **JOB), app="small").state == "ready"
    cluster.add_node("d", {"cpu": 2})
    cluster.until(lambda: len(cluster.running("worker")) == 3, limit_s=20)
    assert set(placed) == {0, 4}


@pytest.mark.parametrize(("node_count", "preempted"), [(3, 0), (4, 4)])
def test_a_gang_preempts_only_if_all_of_it_then_fits(node_count, preempted):
    cluster = Cluster(node_count, cpu=2)
    cluster.up(service("filler", node_count, cpu=2), app="filler")
    cluster.submit(*gang(priority=1))
    cluster.advance(20)
    assert len(cluster.events("preempted")) == preempted
    assert len(cluster.running("worker")) == (3 if preempted else 0)


@pytest.mark.parametrize("large", [[service("large", cpu=4)], [service("large", 2, cpu=4, gang="g")]])
def test_a_stream_of_small_jobs_does_not_starve_a_large_request(large):
    cluster = Cluster(2, cpu=4)
    cluster.script = lambda task, spec: (
        Behaviour(run_s=20 + task.slot % 7 * 3) if spec.mode.is_job else Behaviour()
    )
    cluster.submit(service("small", 400, cpu=1, **JOB), app="small")
    cluster.advance(1)
    cluster.submit(*large)
    cluster.until(lambda: len(cluster.running("large")) == large[0].replicas, limit_s=100)
    assert cluster.view("small", "small").pending > 300
    assert not cluster.state.holds_on.all()


def test_no_room_is_held_behind_lasting_work_that_came_first():
    cluster = Cluster(1, cpu=8)
    cluster.up(service("render", cpu=6))
    cluster.submit(service("large", cpu=4), app="large")
    cluster.advance(300)
    assert cluster.up(service("small", cpu=2), app="small").state == "ready"


def test_why_keeps_the_reason_as_it_was_and_explains_nodes():
    cluster = Cluster(2, cpu=2)
    cluster.up(service("web", 1, cpu=2))
    (task,) = cluster.tasks("web")
    cluster.add_node("c", {"cpu": 1})
    cluster.submit(service("large", cpu=3), app="large")
    (placed,) = why.why_task(cluster.state, cluster.state.tasks[task.id]).tasks
    assert placed.reason == task.reason and " b" in placed.reason
    waiting = why.why_service(cluster.state, cluster.state.services["large/large"]).waiting
    assert (waiting["rejections"][0]["nodes"], waiting["nearest"]["node"]) == (3, "b") and waiting["fixes"]
    details = why.why_node(cluster.state, cluster.state.nodes["a"]).details
    assert "cpu: 2 of 2 reserved" in details
    assert any(line.startswith("large/large waits, and cannot run here") for line in details)


def planned(cluster, *specs, **options):
    sequence, tasks = cluster.control.sequence, dict(cluster.state.tasks)
    changes = cluster.write(lambda state: plan_deploy(state, Sealed(AppSpec("app", specs)), **options))
    assert (cluster.control.sequence, cluster.state.tasks) == (sequence, tasks)
    return [(step.action, step.service, step.slot, step.from_node, step.node) for step in changes.steps]


def test_a_plan_changes_nothing_and_foretells_the_deploy():
    cluster = Cluster(3, cpu=2)
    specs = service("api", 3, cpu=1, depends_on=(Dependency("db", "healthy"),)), service("db", cpu=1)
    steps = planned(cluster, *specs)
    cluster.up(*specs)
    tasks = cluster.tasks("api") + cluster.tasks("db")
    assert steps == [("start", task.service[4:], task.slot, None, task.node) for task in tasks]
    assert planned(cluster, *specs) == []

    steps = planned(cluster, with_image(specs[0], "v2"), specs[1])
    cluster.up(with_image(specs[0], "v2"), specs[1])
    assert [(action, slot, node) for action, _, slot, _, node in steps] == [
        ("replace", t.slot, t.node) for t in cluster.tasks("api")
    ]


def test_a_plan_shows_stops_moves_waits_and_preemptions():
    cluster = Cluster(2, cpu=2)
    cluster.up(service("low", cpu=2, target="b"), app="low")
    web = service("web", 2, target="a")
    cluster.up(web, service("old"))
    steps = planned(
        cluster,
        service("web", 1, target="b"),
        service("urgent", cpu=1, priority=1, target="b"),
        service("huge", cpu=9),
        remove_orphans=True,
    )
    assert sorted(step[:2] for step in steps) == [
        ("move", "web"),
        ("preempt", "low"),
        ("start", "urgent"),
        ("stop", "old"),
        ("stop", "web"),
        ("wait", "huge"),
    ]


def test_a_plan_of_a_long_rollout_lists_every_slot():
    cluster = Cluster(3)
    cluster.up(service("web", 300))
    steps = planned(cluster, replace(service("web", 300, image="v2")))
    assert [step[0] for step in steps] == ["replace"] * 300


@pytest.mark.parametrize("setting", ["default_reservation", "overcommit"])
def test_a_pool_takes_no_resource_without_a_name(setting):
    with pytest.raises(Invalid, match="a resource with no name"):
        set_pool(Cluster(), "empty", **{setting: {"": 2}})


def test_a_service_to_which_no_pool_is_open_can_still_be_scaled_down():
    cluster = Cluster(2)
    cluster.up(service("web", 4))
    set_pool(cluster, "default", exclusive=True)
    cluster.do(apps.scale, "app", {"web": 2})
    cluster.until(lambda: cluster.spread("web") == {"a": 1, "b": 1}, 30)
