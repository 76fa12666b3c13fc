"""Where replicas go and which are removed, in situations small enough to work out by eye."""

from collections import Counter
from dataclasses import replace

import pytest

from orlop.model.errors import Invalid
from orlop.placement import Cluster, Eviction, Node, Occupant, Request


def labelled(**nodes):
    return Cluster(Node(name, labels=labels) for name, labels in nodes.items())


@pytest.mark.parametrize("steps", [[4], [1, 1, 1, 1]], ids=["together", "one by one"])
def test_replicas_placed_together_see_each_other(steps):
    cluster = Cluster([Node("a", {"cpu": 64}), Node("b", {"cpu": 2}), Node("c", {"cpu": 2})])
    placements = [cluster.place(Request("store", {"cpu": 1}, n, "pack", max_per_node=1)) for n in steps]
    assert sorted(node for placement in placements for node in placement.nodes) == ["a", "b", "c"]
    assert placements[-1].unplaced == 1
    assert "3 nodes at the limit of 1 replica per node" in placements[-1].explanation.summary


def test_shrinking_keeps_the_spread():
    zones = {"x1": "x", "x2": "x", "x3": "x", "x4": "x", "y1": "y", "z1": "z"}
    cluster = labelled(**{name: {"zone": zone} for name, zone in zones.items()})
    api = Request("api", count=12, spread=["zone"])
    placed = Counter(cluster.place(api).nodes)
    assert Counter(zones[node] for node in placed.elements()) == {"x": 4, "y": 4, "z": 4}
    left = placed - Counter(cluster.victims(api, 9))
    assert sorted(zones[node] for node in left.elements()) == ["x", "y", "z"]


def test_leaving_replicas_hold_room_but_do_not_skew_their_successors():
    cluster, web = Cluster([Node("a", {"cpu": 5}), Node("b", {"cpu": 5})]), Request("web", {"cpu": 1}, 6)
    cluster.add(web, ["a"] * 3, leaving=True)
    assert cluster.choose(web).nodes == ["a", "b", "a", "b", "b", "b"]
    assert cluster.choose(replace(web, max_per_node=3)).nodes == ["b"] * 3


def test_a_zone_with_a_full_node_does_not_look_emptier_than_it_is():
    cluster = Cluster(Node(name, {"cpu": 2}, {"zone": name[0]}) for name in ("x1", "x2", "y1"))
    web = Request("web", {"cpu": 1})
    cluster.add(web, ["x1", "x1", "y1"])
    assert cluster.choose(web).nodes == ["y1"]


def test_racks_of_one_name_in_different_zones_are_different_racks():
    cluster = labelled(**{z + r: {"zone": z, "rack": r} for z in "xy" for r in "12"})
    web = Request("web", spread=["node.labels.zone", "rack"])
    cluster.add(web, ["x1", "x1", "x1", "y2"])
    assert cluster.choose(web).reasons == [
        "emptiest domain: 0 in zone=y, rack=1 against 1 in zone=y, rack=2, on y2"
    ]


def test_domains_are_inferred_from_the_labels_that_differ():
    cluster = labelled(
        a={"os": "linux", "site": "east", "net": "1", "iaas-id": "i-1"},
        b={"os": "linux", "site": "east", "net": "1", "iaas-id": "i-2"},
        c={"os": "linux", "site": "west", "net": "2", "iaas-id": "i-3"},
    )
    assert cluster.choose(Request("web", count=2)).nodes == ["a", "b"]
    assert cluster.choose(Request("web", count=2, infer_domains=True)).nodes == ["a", "c"]


@pytest.mark.parametrize(
    ("labels", "conflict"),
    [
        ({"site": "east", "rack": "2"}, "a and b share site=east but differ on another label"),
        ({"site": "north"}, "a and b have different numbers of labels"),
    ],
)
def test_inconsistent_labels_are_reported(labels, conflict):
    cluster = labelled(a={"site": "east", "rack": "1"}, b=labels, c={"site": "west", "rack": "3"})
    placement = cluster.choose(Request("web", count=2, infer_domains=True))
    assert placement.nodes == ["a", "b"]
    assert conflict in placement.explanation.notes[0]


def test_a_spread_key_that_no_node_has_is_reported():
    explanation = labelled(a={"zone": "x"}).choose(Request("web", spread=["zoen"])).explanation
    assert "note: no node has the label zoen" in str(explanation)


def test_short_lived_requests_do_not_all_start_their_scan_at_one_node():
    cluster = labelled(a={}, b={}, c={})
    chosen = {cluster.choose(Request(f"vm-{n}", strategy="fewest-tasks")).nodes[0] for n in range(20)}
    assert chosen == {"a", "b", "c"}
    assert cluster.choose(Request("vm", count=3, strategy="fewest-tasks", scan_from="c")).nodes == list("cab")


def test_constraints_see_every_attribute_and_follow_changes():
    attributes = {"node.id": "7f", "node.role": "manager", "engine.labels.os": "Debian"}
    cluster = Cluster([Node("a"), Node("b", pool="big", platform="linux/aarch64/v8", attributes=attributes)])
    only_b = ["node.id == 7F", "node.hostname == b", "node.role != worker", "engine.labels.os == debian"]
    only_b += ["node.pool == big", "node.platform.os == linux", "node.platform.arch == arm64"]
    for constraint in only_b:
        assert cluster.eligible(Request("web", constraints=[constraint])) == ["b"]
    assert cluster.choose(Request("web", target="7f")).nodes == ["b"]
    assert cluster.eligible(Request("web", platform="linux/arm64")) == ["a", "b"]
    assert cluster.eligible(Request("web", platform="linux/arm/v7")) == ["a"]
    for number in range(20):  # More values than nodes, so that the engine has to forget some.
        cluster.set_node(Node("a", labels={"build": str(number)}))
        assert cluster.eligible(Request("web", constraints=[f"node.labels.build == {number}"])) == ["a"]


def test_the_waiver_applies_only_once_no_node_has_room_and_says_so():
    cluster = Cluster([Node("a", {"cpu": 1, "memory": 3}), Node("b", {"cpu": 2, "memory": 3})])
    placement = cluster.place(Request("web", {"cpu": 1, "memory": 1}, 7, "pack", waive=["cpu"]))
    assert (placement.nodes, placement.unplaced) == (list("abbaab"), 1)
    assert ["waived" in reason for reason in placement.reasons] == [False] * 3 + [True] * 3
    assert placement.explanation.notes == ("3 placed past the limit on cpu, which is waived",)
    assert [str(rejection) for rejection in placement.explanation.rejections] == ["2 nodes short of memory"]


def test_victims_come_from_stranded_then_avoided_nodes_and_last_from_the_target():
    cluster = Cluster([Node("target"), Node("plain"), Node("avoided"), Node("lost", state="lost")])
    web = Request("web", avoid=["avoided"], target="target", target_fallback=True)
    cluster.add(web, ["target"] * 3 + ["plain"] * 2 + ["avoided", "lost"])
    assert cluster.victims(web, 5) == ["lost", "avoided", "plain", "plain", "target"]
    assert cluster.victims(web, 3, {"target": 2, "plain": 1, "gone": 4}) == ["plain", "target", "target"]
    with pytest.raises(Invalid, match="cannot remove 8 replicas of web: there are only 7"):
        cluster.victims(web, 8)
    with pytest.raises(Invalid, match="there are only 2"):
        cluster.victims(web, 3, {"plain": 5})


def test_pack_shrinks_from_the_emptiest_node():
    cluster = Cluster([Node("a", {"cpu": 8}), Node("b", {"cpu": 8})])
    web = Request("web", {"cpu": 1}, strategy="pack")
    cluster.add(web, ["a"] * 3 + ["b"] * 2)
    assert cluster.victims(web, 3) == ["b", "b", "a"]


def occupy(cluster, node, *sizes):
    occupants = []
    for index, (resources, cost) in enumerate(sizes):
        request = Request(f"{node}{index}", resources)
        cluster.add(request, [node])
        occupants.append(Occupant(request.name, node, request, cost=cost))
    return occupants


def test_an_eviction_is_not_misled_by_the_best_bargain():
    cluster = Cluster([Node("a", {"cpu": 16})])
    occupants = occupy(cluster, "a", ({"cpu": 6}, 5), ({"cpu": 5}, 4.5), ({"cpu": 5}, 4.5))
    assert cluster.evict_for(Request("big", {"cpu": 10}), occupants) == Eviction("a", (), ("a1", "a2"))


def test_an_eviction_clears_one_device_and_not_parts_of_several():
    cluster = Cluster([Node("a", {"gpu": 2})])
    occupants = occupy(cluster, "a", *(({"gpu": 0.5}, cost) for cost in (1, 9, 2, 3)))
    assert cluster.evict_for(Request("big", {"gpu": 1}), occupants) == Eviction("a", (1,), ("a2", "a3"))


def test_an_eviction_spares_the_last_replica_that_affinity_needs():
    cluster = Cluster([Node("a", {"cpu": 2})])
    occupants = occupy(cluster, "a", ({"cpu": 1}, 0), ({"cpu": 1}, 5))
    assert cluster.evict_for(Request("web", {"cpu": 1}, affinity=["a0"]), occupants).occupants == ("a1",)
    assert cluster.evict_for(Request("web", {"cpu": 2}, affinity=["a0"]), occupants) is None


def test_an_eviction_among_too_many_kinds_to_search_is_still_sufficient_and_minimal():
    sizes = [({"cpu": 100 + n, "memory": 300 - n}, 1 + n * 7 % 11 / 100) for n in range(150)]
    total = {name: sum(resources[name] for resources, _ in sizes) for name in ("cpu", "memory")}
    cluster, big = Cluster([Node("a", total)]), Request("big", {"cpu": 5003, "memory": 7001})
    occupants = occupy(cluster, "a", *sizes)
    chosen = cluster.evict_for(big, occupants).occupants
    gone = [occupant.request for occupant in occupants if occupant.id in chosen]
    for request in gone:
        cluster.remove(request, ["a"])
    assert cluster.choose(big).nodes == ["a"]
    for request in gone:
        cluster.add(request, ["a"])
        assert cluster.choose(big).nodes == []
        cluster.remove(request, ["a"])
