from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orlop.control import nodes
from orlop.control.frameworks import offers
from orlop.control.frameworks.resources import Resources, port_bits
from orlop.model.errors import Conflict, Forbidden, Invalid
from orlop.model.records import Pool, User
from orlop.model.spec import Port
from orlop.simulation.agents import Behaviour
from tests.control.harness import service
from tests.mesos.harness import GIB, MesosCluster, amounts, ports, scalars, started, task


def test_an_offer_has_what_services_leave_free_on_the_chosen_pools_nodes():
    cluster = MesosCluster(pool="batch")
    cluster.write(lambda state: state.put(Pool("batch", overcommit={"cpu": 2})))
    cluster.add_node("m", {"cpu": 2, "memory": GIB, "slots": 3}, {"zone": "x"}, pool="batch")
    published = (Port(80, 31005, mode="host"), Port(81, 31010))
    cluster.up(
        service("web", reservations={"cpu": 0.5, "memory": GIB / 4}, pools=("batch",), ports=published)
    )
    framework = cluster.subscribe()
    cluster.run()
    (offer,) = framework.offers.values()
    free_ports = [(31000, 31004), (31006, 31009), (31011, 32000)]
    assert amounts(offer) == {"cpus": 3.5, "mem": 768, "slots": 3, "disk": 102_400, "ports": free_ports}
    assert {"name": "zone", "type": "TEXT", "text": {"value": "x"}} in offer["attributes"]
    assert (offer["agent_id"], offer["framework_id"]) == ({"value": "m"}, {"value": framework.id})


def test_all_of_an_offer_can_be_used_though_bytes_are_not_thousandths_of_mebibytes():
    cluster = MesosCluster(0)
    cluster.add_node("a", {"cpu": 0.3, "memory": 1_000_000_007})
    framework = cluster.subscribe()
    cluster.run()
    framework.launch(task("t", resources=next(iter(framework.offers.values()))["resources"]))
    cluster.run(2)
    assert (framework.states("t"), framework.offers) == (["RUNNING"], {})


@given(st.sets(st.integers(31000, 32000)))
def test_ports_become_the_fewest_ranges(numbers):
    ranges = Resources({}, port_bits(numbers)).port_ranges
    assert [n for first, last in ranges for n in range(first, last + 1)] == sorted(numbers)
    assert all(last + 1 not in numbers for _, last in ranges)


@pytest.mark.slow
def test_shares_settle_where_dominant_resource_fairness_puts_them():
    """One is bound by memory and one by CPUs. With 6 and 4 tasks, each has two thirds of what binds it."""
    cluster = MesosCluster(0)
    cluster.add_node("a", {"cpu": 18, "memory": 36 * GIB})
    durations = Random(0)  # Tasks that all ended together would pass the whole node to and fro.
    cluster.script = lambda *_: Behaviour(run_s=durations.uniform(2, 12))
    first, second = cluster.subscribe("first"), cluster.subscribe("second")
    first.keep_busy("brief", 1, 4096)
    cluster.run(1)
    second.keep_busy("brief", 3, 1024)
    assert first.live() == 9
    samples = []
    for _ in range(60):
        cluster.run(2.1)
        samples.append((first.live() * 4 / 36, second.live() * 3 / 18))
    means = [sum(shares) / len(shares) for shares in zip(*samples[10:], strict=True)]
    assert means == pytest.approx([2 / 3, 2 / 3], abs=0.1)


def test_free_room_goes_to_the_lowest_dominant_share_and_not_to_the_fewest_cpus():
    cluster = MesosCluster(1)
    hungry = cluster.subscribe("memory")
    cluster.run()
    hungry.launch(task("t", cpus=0.5, mem=3500))
    busy = cluster.subscribe("cpus")
    cluster.run()
    busy.launch(task("t", cpus=3))
    cluster.add_node("b", {"cpu": 4, "memory": 4 * GIB})
    cluster.run()
    assert "b" in busy.offered() and "b" not in hungry.offered()


def test_frameworks_that_start_together_are_offered_equal_parts():
    cluster = MesosCluster(6)
    frameworks = [cluster.subscribe(name) for name in "xyz"]
    cluster.run()
    assert [len(each.offered()) for each in frameworks] == [2, 2, 2]


@pytest.mark.parametrize(
    ("filters", "seconds"),
    [({}, 5), ({"refuse_seconds": -1}, 5), ({"refuse_seconds": 30}, 30), ({"refuse_seconds": 0}, 1)],
)
def test_what_is_declined_is_withheld_for_as_long_as_the_filter_says(filters, seconds):
    cluster, framework = started()
    framework.decline(**filters)
    cluster.run(seconds - 0.2)
    assert not framework.offers
    cluster.run(0.4)
    assert framework.offered() == {"a": 4}


def test_a_filter_gives_way_to_more_room_and_to_a_revive_and_binds_no_other_framework():
    cluster, framework = started()
    framework.launch(task("t", "brief"), filters={"refuse_seconds": 1e9})
    cluster.run(4)
    assert not framework.offers
    cluster.run(3)
    assert framework.offered() == {"a": 4}
    framework.decline(refuse_seconds=1e9)
    framework.call("REVIVE")
    cluster.run()
    framework.decline(refuse_seconds=1e9)
    other = cluster.subscribe("other")
    cluster.run()
    assert (len(framework.of_type("OFFERS")), other.offered()) == (3, {"a": 4})


def test_suppressing_is_by_role():
    cluster = MesosCluster()
    framework = cluster.subscribe(roles=["x", "y/z"], capabilities=[{"type": "MULTI_ROLE"}])
    framework.call("SUPPRESS")
    cluster.run(100)
    assert not framework.of_type("OFFERS")
    framework.call("REVIVE", roles=["y/z"])
    cluster.run()
    assert [offer["allocation_info"] for offer in framework.offers.values()] == [{"role": "y/z"}]
    with pytest.raises(Invalid, match="'w' is not one of the framework's"):
        framework.call("SUPPRESS", roles=["w"])
    framework.call(
        "UPDATE_FRAMEWORK", framework_info=framework.info | {"roles": ["x"]}, suppressed_roles=["x"]
    )
    cluster.run()
    assert not framework.offers


@pytest.mark.parametrize("role", ["", "a b", "-a", "a//b", "a/..", "a/*", "a\n"])
def test_a_bad_role_is_refused(role):
    with pytest.raises(Invalid, match="cannot be the name of a role"):
        MesosCluster().subscribe(role=role)


def test_an_offer_that_is_sat_on_times_out_and_goes_to_another():
    cluster, sitter = started()
    other = cluster.subscribe("other")
    cluster.run(59)
    assert not other.offers
    cluster.run(1)
    assert (sitter.offers, other.offered()) == ({}, {"a": 4})


def test_a_service_gets_offered_room_at_once_and_only_the_offer_in_its_way_is_rescinded():
    cluster, framework = started(count=2)
    stale = next(offer for offer in framework.offers.values() if offer["hostname"] == "a")
    cluster.submit(service("web", cpu=3, target="a"))
    assert [each.node for each in cluster.tasks("web")] == ["a"]
    cluster.run()
    assert framework.of_type("RESCIND") == [{"offer_id": stale["id"]}]
    assert framework.offered() == {"a": 1, "b": 4}
    framework.launch(task("late"), offer=stale)
    cluster.run()
    assert (framework.states("late"), framework.statuses[0]["reason"]) == (["LOST"], "REASON_INVALID_OFFERS")


def test_a_launch_that_crosses_a_services_placement_is_dropped_and_overcommits_nothing():
    cluster, framework = started(capabilities=["PARTITION_AWARE"])
    cluster.submit(service("web", cpu=3))
    framework.launch(task("fits"), task("late"))
    cluster.run(2)
    assert (framework.states("fits"), framework.states("late")) == (["RUNNING"], ["DROPPED"])


def test_a_waiting_service_gets_freed_room_before_any_framework():
    cluster, framework = started()
    framework.keep_busy("brief", 1, 64)
    cluster.run(1)
    cluster.submit(service("web", cpu=4))
    cluster.run(60)
    assert (cluster.view("web").ready, framework.live()) == (1, 0)


@pytest.mark.parametrize(
    "change", [{"availability": "cordoned"}, {"reserved_for": ("bob",)}, {"pool": "other"}]
)
def test_offers_of_a_node_that_is_closed_to_the_framework_are_rescinded(change):
    cluster, framework = started()
    cluster.write(lambda state: state.put(Pool("other")))
    cluster.change_node("a", **change)
    cluster.run(100)
    assert (len(framework.of_type("RESCIND")), framework.offers) == (1, {})


def test_gpus_are_whole_free_devices_and_go_only_to_frameworks_that_ask():
    cluster = MesosCluster(0)
    cluster.add_node("g", {"cpu": 8, "memory": GIB, "gpu": 3})
    cluster.up(service("shared", reservations={"gpu": 0.25}))
    plain = cluster.subscribe("plain")
    cluster.run()
    able = cluster.subscribe("able", capabilities=[{"type": "GPU_RESOURCES"}])
    cluster.run()
    assert (plain.offers, able.offered("gpus")) == ({}, {"g": 2})
    able.launch(task("t", resources=scalars(cpus=1, gpus=2)))
    assert cluster.tasks("t", "mesos-able")[0].devices == (1, 2)


def test_a_tasks_ports_are_offered_to_nobody_until_it_ends():
    cluster, framework = started()
    framework.launch(task("t", "brief", resources=[*scalars(cpus=1), ports(31000, 31001)]))
    other = cluster.subscribe("other")
    cluster.run()
    assert [amounts(offer)["ports"] for offer in other.offers.values()] == [[(31002, 32000)]]
    cluster.run(6)
    assert [amounts(offer)["ports"] for offer in framework.offers.values()] == [[(31000, 31001)]]


def test_offers_stay_within_the_owners_quota_and_return_as_it_frees():
    cluster = MesosCluster(3)
    cluster.write(lambda state: state.put(Pool("default", allow_privileged=True)))
    cluster.add_user("ann", quota={"cpu": 5})
    frameworks = [cluster.subscribe(name, "ann") for name in "xy"]
    cluster.run()
    assert sum(sum(each.offered().values()) for each in frameworks) == 5
    for each in frameworks:
        each.keep_busy("brief", 1, 64)
    running = cluster.track(lambda: sum(each.live() for each in frameworks))
    cluster.run(30)
    states = [status["state"] for each in frameworks for status in each.statuses]
    assert (max(running), set(states)) == (5, {"TASK_RUNNING", "TASK_FINISHED"})
    assert states.count("TASK_FINISHED") >= 20


def test_a_user_who_may_not_use_the_pool_cannot_subscribe_or_stay():
    cluster = MesosCluster()
    cluster.add_user("ann")
    framework = cluster.subscribe(owner="ann")
    cluster.write(lambda state: state.put(User("ann", "deployer", pools=("other",))))
    cluster.run()
    assert framework.of_type("ERROR") == [{"message": "ann may no longer use the pool default"}]
    with pytest.raises(Forbidden, match="which ann may not use"):
        cluster.subscribe(owner="ann")


def test_a_removed_node_is_reported_once_and_its_offer_rescinded():
    cluster, framework = started()
    cluster.do(nodes.remove_node, "a")
    cluster.run()
    assert (framework.of_type("FAILURE"), framework.offers) == ([{"agent_id": {"value": "a"}}], {})


def test_one_tasks_end_measures_only_its_own_node(monkeypatch):
    cluster, framework = started(count=10)
    framework.launch(task("t", "brief"))
    cluster.run(2)
    measured, room_on = [], offers.room_on
    monkeypatch.setattr(
        offers, "room_on", lambda state, node, *rest: measured.append(node.id) or room_on(state, node, *rest)
    )
    cluster.run(5)
    assert measured == ["a"]


def test_a_removed_id_is_refused_and_one_never_seen_is_taken():
    cluster, framework = started()
    framework.call("TEARDOWN")
    cluster.run()
    assert (framework.events[-1], framework.of_type("ERROR")) == (None, [])
    with pytest.raises(Conflict, match=r"^Framework has been removed$"):
        framework.subscribe()
    assert cluster.subscribe(id={"value": "from-mesos-0001"}).id == "from-mesos-0001"
