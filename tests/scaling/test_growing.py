import pytest

from orlop.control import apps, nodes
from orlop.model.errors import Conflict, Forbidden
from orlop.model.node import NodeFacts
from orlop.model.scaling import ByCount, ByMemory, Group, MachineSpec
from orlop.model.spec import Dependency, Mode, Mount, UpdatePolicy
from orlop.model.views import JoinRequest
from tests.control.harness import service, with_image
from tests.scaling.support import GB, LARGE, SMALL, Elastic


def test_f11_growing_a_labelled_pool_from_zero():
    cluster = Elastic(boot_s=180)
    cluster.scale_pool("general", SMALL)
    cluster.add_node("a", {"cpu": 8}, pool="general")
    cluster.scale_pool("fast", MachineSpec("nvme", {"cpu": 4}, {"disk": "nvme"}, price=9), max_nodes=3)
    cluster.restart_server()
    cluster.submit(service("search", constraints=("node.labels.disk == nvme",)))
    cluster.advance(170)
    assert cluster.fleet() == {"nvme": 1}
    assert "1 node on the way in the pool fast" in cluster.why("search")
    cluster.advance(1000)
    (node,) = cluster.spread("search")
    assert (cluster.state.nodes[node].pool, cluster.provider.bought) == ("fast", 1)


def full_with_a_global_service():
    cluster = Elastic(count=1, cpu=1)
    cluster.scale_pool("small", MachineSpec("two", {"cpu": 2}, price=1))
    cluster.up(service("logs", cpu=0.75, mode=Mode.GLOBAL), app="infra")
    return cluster


def test_f12_a_new_node_must_also_fit_the_global_services():
    cluster = full_with_a_global_service()
    cluster.scale_pool("large", MachineSpec("four", {"cpu": 4}, price=3))
    cluster.up(service("encode", cpu=1.5))
    cluster.advance(1000)
    (node,) = cluster.spread("encode")
    assert (cluster.fleet(), cluster.provider.bought) == ({"four": 1}, 1)
    assert cluster.spread("logs", "infra") == {"a": 1, node: 1}


def test_f12_with_only_small_nodes_none_is_added_and_the_service_says_why():
    cluster = full_with_a_global_service()
    cluster.submit(service("encode", cpu=1.5))
    cluster.advance(3600)
    assert cluster.provider.bought == 0
    for answer in (cluster.why("encode"), cluster.why_pool("small")):
        assert "would have 1.25 cpu left after the global service infra/logs" in answer


def test_the_cheapest_mix_is_bought_once():
    cluster = Elastic(SMALL, LARGE)
    cluster.up(service("web", 9, cpu=1))
    assert (cluster.fleet(), cluster.provider.bought) == ({"large": 1, "small": 1}, 2)


def test_work_lands_as_the_fleet_was_packed():
    """In order of age, the small tasks would fill the first node, and each large one would need its own."""
    cluster = Elastic(MachineSpec("ten", {"cpu": 10}))
    cluster.up(service("a", 3, cpu=3), service("b", 3, cpu=7))
    assert cluster.provider.bought == 3


def test_nothing_is_bought_until_enough_has_waited_for_long_enough():
    cluster = Elastic(SMALL, wait_count=2, wait_time_s=100)
    cluster.submit(service("web", 2, cpu=1))
    cluster.advance(500)
    assert "once more than 2 tasks wait" in cluster.why_pool()
    cluster.do(apps.remove, "app")
    cluster.submit(service("web", 3, cpu=1), app="other")
    cluster.advance(99)
    assert cluster.fleet() == {}
    cluster.advance(3)
    assert cluster.fleet() == {"small": 2}


@pytest.mark.parametrize(
    ("bound", "fleet"), [({"max_nodes": 2}, {"large": 2}), ({"max_slots": 11}, {"large": 1, "small": 1})]
)
def test_the_maximum_holds_and_is_named(bound, fleet):
    cluster = Elastic(SMALL, LARGE, **bound)
    cluster.submit(service("web", 40, cpu=1))
    cluster.advance(2000)
    assert cluster.fleet() == fleet
    assert next(iter(bound)) in cluster.why("web")


def test_each_group_has_bounds_of_its_own():
    gpu = MachineSpec("gpu", {"cpu": 4, "gpu": 1}, {"kind": "gpu"}, price=20)
    cluster = Elastic(SMALL, gpu, spare_slots=3, groups=(Group(("node.labels.kind == gpu",), 4, 8, 0),))
    cluster.advance(100)
    assert cluster.fleet() == {"small": 2, "gpu": 1}
    cluster.submit(service("train", 5, reservations={"gpu": 1}), service("web", 2, cpu=1, strategy="pack"))
    cluster.advance(2000)
    assert cluster.fleet()["gpu"] == 2
    assert cluster.ready("train") == 2


def test_spare_slots_are_bought_back_as_they_are_used():
    cluster = Elastic(SMALL, spare_slots=2)
    cluster.advance(100)
    cluster.submit(service("web", 2, cpu=1))
    cluster.advance(5)
    assert (cluster.ready("web"), cluster.fleet()) == (2, {"small": 2})
    cluster.advance(3000)
    assert cluster.provider.bought == 2


def test_zones_are_kept_balanced_and_a_zone_that_is_asked_for_is_honoured():
    cluster = Elastic(SMALL, zones=("x", "y", "z"))
    cluster.up(service("near", 2, cpu=2, constraints=("node.labels.zone == z",)))
    cluster.up(service("web", 4, cpu=2), app="other")
    assert cluster.zones() == {"x": 2, "y": 2, "z": 2}


def test_a_type_that_is_sold_out_gives_way_to_another_and_is_tried_again_later():
    cluster = Elastic(SMALL, LARGE)
    cluster.provider.script = lambda call, order: "sold-out" if order and order.type is SMALL else ""
    cluster.submit(service("web", cpu=1))
    cluster.advance(12)
    assert cluster.fleet() == {"large": 1}
    assert "small is set aside for 15s: it is sold out" in cluster.why_pool()
    cluster.provider.script = lambda call, order: ""
    cluster.advance(2000)
    assert (cluster.fleet(), cluster.ready("web")) == ({"small": 1}, 1)


def test_a_gang_gets_all_of_its_nodes_or_none():
    cluster = Elastic(SMALL, max_nodes=3)
    cluster.submit(service("big", 4, cpu=2, gang="g"), app="first")
    cluster.up(service("a", 2, cpu=2, gang="g"), service("b", cpu=2, gang="g"))
    assert cluster.provider.bought == 3
    cluster.do(apps.remove, "app")
    cluster.advance(1000)
    assert cluster.fleet() == {}
    assert "its gang starts together" in cluster.why_pool()


def test_nothing_is_bought_for_work_that_a_node_would_not_help():
    cluster = Elastic(SMALL, count=1, cpu=2)
    cluster.up(service("web", 2, cpu=1, update=UpdatePolicy(delay_s=20)))
    cluster.up(with_image(service("web", 2, cpu=1, update=UpdatePolicy(delay_s=20)), "v2"))
    cluster.submit(
        service("pinned", cpu=1, target="a"),
        service("later", cpu=1, depends_on=(Dependency("pinned"),)),
        service("huge", cpu=3),
        app="other",
    )
    cluster.advance(1000)
    assert cluster.provider.bought == 0


def test_services_that_share_new_data_get_a_node_from_zero():
    cluster = Elastic(LARGE)
    data = (Mount("volume", "/data", "app_data"),)
    cluster.up(service("writer", cpu=1, mounts=data), service("reader", cpu=1, mounts=data))
    assert cluster.provider.bought == 1


def test_labels_on_demand():
    cluster = Elastic(SMALL, label_on_demand=True)
    cluster.up(service("a", cpu=1, constraints=("node.labels.team == Red",)), service("b", cpu=2))
    assert sorted(node.all_labels.get("team", "") for node in cluster.state.nodes.values()) == ["", "Red"]


def test_a_provider_without_types_is_asked_for_slots_once():
    cluster = Elastic(wait_count=0)
    cluster.up(service("web", 9, cpu=1))
    assert [machine.order.slots for machine in cluster.provider.machines.values()] == [9, 9, 9]
    # Three slots are free, which would satisfy the slot rule, but they are not on one node.
    cluster.up(service("wide", cpu=3.5), app="other")
    cluster.do(apps.remove, "app")
    cluster.do(apps.remove, "other")
    cluster.advance(200)
    assert (cluster.fleet(), cluster.provider.bought) == ({}, 4)


def test_a_refusal_holds_until_the_service_changes():
    cluster = Elastic(SMALL)
    cluster.fail("buy", "refused")
    cluster.submit(service("web", cpu=1))
    cluster.advance(3000)
    assert "has refused it" in cluster.why("web")
    assert cluster.up(service("web", cpu=1, image="v2")).state == "ready"


def test_a_type_that_is_smaller_than_declared_is_bought_only_once():
    cluster = Elastic(MachineSpec("m", {"memory": 16 * GB}), slot={"memory": GB})
    cluster.submit(service("db", reservations={"memory": 16 * GB}))
    cluster.until(cluster.fleet)
    for machine in cluster.provider.machines.values():
        machine.resources = {"memory": 15.5 * GB}
    cluster.advance(5000)
    assert (cluster.provider.bought, cluster.fleet()) == (1, {})
    assert "15.5 GiB" in cluster.why("db")


def test_by_count():
    cluster = Elastic(SMALL, by_count=ByCount(4), pool={"rebalance": True})
    cluster.up(service("web", 9))
    cluster.advance(200)
    assert sorted(cluster.spread("web").values()) == [3, 3, 3]
    cluster.do(apps.scale, "app", {"web": 7})  # Five are free, which is not more than 4 x 1.333.
    cluster.advance(2000)
    assert cluster.fleet() == {"small": 3}
    cluster.do(apps.scale, "app", {"web": 6})
    cluster.advance(2000)
    assert (cluster.fleet(), cluster.ready("web"), cluster.provider.bought) == ({"small": 2}, 6, 3)


def test_by_memory_buys_when_free_memory_is_merely_scattered():
    kind = MachineSpec("m", {"cpu": 4, "memory": 10 * GB})
    cluster = Elastic(kind, by_memory=ByMemory(), pool={"overcommit": {"memory": 0.8}})
    cluster.up(service("web", 2, reservations={"memory": 5 * GB}))
    cluster.advance(3000)
    assert (cluster.fleet(), cluster.provider.bought) == ({"m": 3}, 3)


def test_the_waiver_starts_work_at_once_and_moves_it_when_room_comes():
    kind = MachineSpec("m", {"cpu": 4, "memory": 4 * GB})
    cluster = Elastic(kind, min_nodes=1, max_nodes=2, waive=("memory",))
    cluster.advance(100)
    cluster.submit(service("web", 3, reservations={"memory": 2 * GB}))
    cluster.advance(3)
    assert list(cluster.spread("web").values()) == [3]
    cluster.advance(200)
    assert sorted(cluster.spread("web").values()) == [1, 2]
    cluster.do(apps.scale, "app", {"web": 5})  # The pool can grow no more, so the limit holds.
    cluster.advance(200)
    assert cluster.ready("web") == 4


def test_the_waiver_lifts_only_the_limit_that_it_names():
    cluster = Elastic(MachineSpec("m", {"cpu": 3, "memory": 4 * GB}), min_nodes=1, waive=("memory",))
    cluster.advance(100)
    cluster.submit(service("web", 5, reservations={"cpu": 1, "memory": 2 * GB}))
    cluster.advance(3)
    assert cluster.ready("web") == 3


def test_a_join_token_serves_once():
    cluster = Elastic(SMALL, min_nodes=1)
    cluster.until(lambda: cluster.state.nodes)
    ((name, machine),) = cluster.provider.machines.items()
    token, facts = cluster.state.tokens[machine.order.join_token], NodeFacts()
    cluster.do(
        nodes.join, JoinRequest(name, cluster.state.nodes[name].token, facts), token, beside_server=False
    )
    with pytest.raises(Forbidden, match="has been used"):
        cluster.do(nodes.join, JoinRequest("second", "0" * 64, facts), token, beside_server=False)
    cluster.advance(700)
    assert token.id not in cluster.state.tokens


def test_a_provider_cannot_be_taken_away_while_it_has_machines():
    cluster = Elastic(SMALL, min_nodes=1)
    cluster.advance(3)
    with pytest.raises(Conflict, match="still has 1 machine"):
        cluster.set_pool(scaling=None)
    cluster.scale_pool("default", SMALL, max_nodes=0)
    cluster.advance(300)
    cluster.set_pool(scaling=None)
    assert "it has no provider" in cluster.why_pool()


def test_a_minimum_far_beyond_what_the_types_allow_does_not_hold_up_the_planner():
    cluster = Elastic(MachineSpec("m", {"cpu": 2}, max_nodes=2), min_slots=1e15)
    cluster.advance(100)
    assert cluster.fleet() == {"m": 2}
