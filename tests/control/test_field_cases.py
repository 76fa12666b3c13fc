"""Situations that have tripped up the users of other schedulers."""

from random import Random

import pytest

from orlop.control import apps
from orlop.model.spec import Port, RestartPolicy, UpdatePolicy
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, Cluster, service, with_image


def test_f1_freed_capacity_wakes_waiting_work():
    cluster = Cluster(1, cpu=8)
    cluster.up(service("render", cpu=6), app="films")
    cluster.submit(service("index", cpu=4))
    cluster.advance(10)
    assert not cluster.running("index")
    reason = cluster.why("index")
    assert "cpu" in reason and "4 asked" in reason and "2 free" in reason

    together = cluster.track(lambda: bool(cluster.running("render", "films") and cluster.running("index")))
    cluster.do(apps.remove, "films")
    cluster.until(lambda: cluster.view("index").state == "ready", limit_s=5)
    assert not any(together)
    assert cluster.view("index").message == ""
    assert "cpu" not in cluster.why("index")


def test_f2_a_taken_port_is_named_as_the_reason():
    cluster = Cluster(1)
    port = (Port(5432, 5432, mode="host"),)
    cluster.up(service("orders-db", cpu=1, ports=port), app="orders")
    holder = cluster.running("orders-db", "orders")
    cluster.submit(service("reports-db", cpu=1, ports=port))
    cluster.advance(10)
    assert not cluster.running("reports-db")
    reason = cluster.why("reports-db")
    assert "a " in reason and "5432/tcp" in reason and "orders/orders-db" in reason
    assert "cpu" not in reason.lower() and "memory" not in reason

    cluster.add_node("b", {"cpu": 8})
    cluster.until(lambda: cluster.spread("reports-db") == {"b": 1})
    assert cluster.running("orders-db", "orders") == holder


@pytest.mark.parametrize("steps", [[4], [1, 2, 3, 4]])
def test_f3_replicas_placed_together_see_each_other(steps):
    cluster = Cluster()
    for name, cpu in (("a", 64), ("b", 2), ("c", 2)):
        cluster.add_node(name, {"cpu": cpu})
    cluster.up(service("store", 0, cpu=1, strategy="pack", max_per_node=1))
    for count in steps:
        cluster.do(apps.scale, "app", {"store": count})
        cluster.advance(5)
    assert cluster.spread("store") == {"a": 1, "b": 1, "c": 1}
    assert cluster.view("store").pending == 1
    assert "per node" in cluster.why("store") or "per_node" in cluster.why("store")


def test_f4_shrinking_keeps_the_spread():
    cluster = Cluster()
    for name in ("x1", "x2", "x3", "x4", "y1", "z1"):
        cluster.add_node(name, labels={"zone": name[0]})
    cluster.up(service("api", 12))
    before = cluster.running("api")
    assert sorted(node[0] for node in before.values()) == list("xxxxyyyyzzzz")
    cluster.do(apps.scale, "app", {"api": 3})
    cluster.advance(10)
    after = cluster.running("api")
    assert sorted(node[0] for node in after.values()) == ["x", "y", "z"]
    assert after.keys() <= before.keys()
    assert all(task.status.attempt == 0 for task in cluster.tasks("api"))


def test_f5_a_rolling_update_ends_as_evenly_spread_as_it_began():
    cluster, random = Cluster(3), Random(5)
    cluster.script = lambda task, spec: Behaviour(
        health_s=random.uniform(0.1, 8), stop_s=random.uniform(0, 3)
    )
    web = service("web", 6, cpu=1, health=CHECKED, update=UpdatePolicy(2, order="start-first"))
    cluster.up(web)
    healthy = cluster.track(lambda: cluster.ready("web"))
    extra = cluster.track(lambda: len(cluster.running("web")))
    for round_number in range(10):
        image = f"v{round_number + 2}"
        assert cluster.up(with_image(web, image)).state == "ready"
        assert cluster.spread("web") == {"a": 2, "b": 2, "c": 2}
        assert cluster.images("web") == [image] * 6
    assert min(healthy) == 6
    assert max(extra) == 8


def edge(parallelism=1):
    return service(
        "edge", 2, health=CHECKED, max_per_node=1, update=UpdatePolicy(parallelism, order="start-first")
    )


@pytest.mark.parametrize("parallelism", [1, 2])
def test_f6_start_first_with_no_room_replaces_one_at_a_time_and_says_why(parallelism):
    cluster = Cluster(2)
    cluster.up(edge(parallelism))
    healthy = cluster.track(lambda: cluster.ready("edge"))
    fullest = cluster.track(lambda: max(cluster.spread("edge").values()))
    assert cluster.up(with_image(edge(parallelism), "v2")).state == "ready"
    assert cluster.images("edge") == ["v2", "v2"]
    assert min(healthy) == 1 and max(fullest) == 1
    assert len(cluster.events("stop-first")) == 2
    assert "no node fits" in cluster.events("stop-first")[0]


@pytest.mark.parametrize("parallelism", [1, 2])
def test_f6_with_a_third_node_it_starts_first_as_asked(parallelism):
    cluster = Cluster(3)
    cluster.up(edge(parallelism))
    healthy = cluster.track(lambda: cluster.ready("edge"))
    cluster.up(with_image(edge(parallelism), "v2"))
    assert cluster.images("edge") == ["v2", "v2"]
    assert min(healthy) == 2
    assert not cluster.events("stop-first")


@pytest.mark.parametrize("order", ["start-first", "stop-first"])
def test_f7_a_deploy_that_was_rolled_back_has_failed(order):
    cluster = Cluster(2)
    shop = service("shop", 3, health=CHECKED, update=UpdatePolicy(failure_action="rollback", order=order))
    cluster.up(shop)
    view = cluster.up(with_image(shop, "sick"))
    assert (view.state, view.ready) == ("rolled-back", 3)
    assert "shop" in view.message and "health check failed" in view.message
    assert cluster.images("shop") == ["v1"] * 3

    view = cluster.up(with_image(shop, "v3"))
    assert (view.state, view.message) == ("ready", "")
    assert cluster.images("shop") == ["v3"] * 3


def test_f8_a_new_version_gets_a_fresh_restart_allowance():
    cluster = Cluster(1)
    mailer = service("mailer", restart=RestartPolicy("on-failure", max_attempts=2))
    cluster.up(mailer)
    (task,) = cluster.running("mailer")
    for is_restarted in (True, True, False):
        cluster.kill_task(task, 1)
        cluster.advance(60)
        assert bool(cluster.running("mailer")) == is_restarted
    assert cluster.view("mailer").state == "failed"
    assert "allowance of 2 restarts is used up" in cluster.view("mailer").message

    assert cluster.up(with_image(mailer, "v2")).state == "ready"
    (task,) = cluster.running("mailer")
    cluster.kill_task(task, 1)
    cluster.advance(5)
    assert list(cluster.running("mailer")) == [task]
    assert cluster.tasks("mailer")[0].status.attempt == 1
