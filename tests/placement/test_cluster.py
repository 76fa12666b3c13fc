"""Counting what nodes hold, exactly, as nodes and replicas come and go."""

import gc
import os
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import orlop.placement
from orlop.model.constraints import STRATEGIES
from orlop.model.errors import Invalid, NotFound
from orlop.placement import Cluster, Node, Request

PIB = 2**50


def test_the_public_names():
    names = ["Cluster", "Eviction", "Explanation", "Fleet", "MachineType", "Node", "Occupant", "Placement"]
    assert orlop.placement.__all__ == [*names, "Request", "cheapest_fleet"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"resources": {"cpu": -1}}, "-1"),
        ({"resources": {"cpu": float("nan")}}, "nan"),
        ({"resources": {"memory": float("inf")}}, "inf"),
        ({"resources": {"memory": 10**400}}, "10000"),
        ({"resources": {"cpu": "2"}}, "'2'"),
        ({"resources": {"cpu": True}}, "True"),
        ({"resources": {"gpu": 1.5}}, "1.5"),
        ({"resources": {3: 1}}, "3"),
        ({"resources": None}, "None"),
        ({"count": -2}, "-2"),
        ({"count": 1.5}, "1.5"),
        ({"strategy": "binpack"}, "binpack"),
        ({"constraints": ["zone = x"]}, "zone = x"),
        ({"constraints": "node.role == manager"}, "node.role == manager"),
        ({"spread": "zone"}, "zone"),
        ({"ports": [("", 70000, "tcp")]}, "70000"),
        ({"ports": [80]}, "80"),
        ({"max_per_node": -1}, "-1"),
        ({"affinity": ["web"]}, "web"),
        ({"user": None}, "None"),
    ],
)
def test_a_bad_request_is_refused_naming_the_value(options, named):
    with pytest.raises(ValueError, match=named):
        Request("web", **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"name": ""}, "''"),
        ({"resources": {"cpu": -0.5}}, "-0.5"),
        ({"resources": {"gpu": 0.5}}, "0.5"),
        ({"resources": {"gpu": 10**9}}, "1000000000"),
        ({"labels": {"rack": None}}, "rack must be text, not None"),
        ({"overcommit": {"cpu": 0}}, "not 0"),
        ({"reserved_for": "ann"}, "ann"),
    ],
)
def test_a_bad_node_is_refused_naming_the_value(options, named):
    with pytest.raises(Invalid, match=named):
        Node(**{"name": "a", **options})


def test_two_nodes_may_not_share_a_name():
    with pytest.raises(Invalid, match="two nodes are named 'a'"):
        Cluster([Node("a"), Node("a")])


def test_changing_what_was_passed_in_changes_nothing():
    labels, resources = {"zone": "x"}, {"cpu": np.float32(1)}
    cluster = Cluster([Node("a", {"cpu": np.int64(1)}, labels)])
    request = Request("web", resources, constraints=["node.labels.zone == x"])
    labels["zone"], resources["cpu"] = "y", 2
    assert cluster.place(replace(request, count=2)).nodes == ["a"]


def test_sums_do_not_drift():
    cluster = Cluster([Node("a", {"cpu": 100})])
    assert sum(len(cluster.place(Request("web", {"cpu": 0.1})).nodes) for _ in range(1001)) == 1000


def test_a_ratio_allows_an_exact_fit_and_no_more():
    cluster = Cluster([Node("a", {"memory": 90}, overcommit={"memory": 0.7})])
    assert cluster.choose(Request("web", {"memory": 63})).nodes == ["a"]
    assert cluster.choose(Request("web", {"memory": 63.001})).nodes == []


def test_a_tiny_amount_is_not_free():
    assert len(Cluster([Node("a", {"cpu": 0.002})]).place(Request("web", {"cpu": 1e-9}, 5)).nodes) == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("size", [PIB, 3 * PIB, 900 * PIB])
def test_petabytes_are_exact_to_the_byte(strategy, size):
    cluster = Cluster(Node(f"n{index}", {"memory": 2 * size + 1, "gpu": index}) for index in range(10))
    assert cluster.place(Request("big", {"memory": size}, 21, strategy)).unplaced == 1
    assert cluster.place(Request("two", {"memory": 2}, 1, strategy)).unplaced == 1
    assert cluster.place(Request("one", {"memory": 1}, 11, strategy)).unplaced == 1


@pytest.mark.parametrize("nodes", [1, 20])
def test_overcommitting_past_64_bits_is_undone_exactly(nodes):
    names = [f"n{index}" for index in range(nodes)]
    cluster, huge = Cluster(Node(name, {"memory": 5}) for name in names), Request("huge", {"memory": PIB})
    cluster.add(huge, names * 12)
    assert cluster.choose(Request("small", {"memory": 1})).unplaced == 1
    cluster.remove(huge, names * 12)
    assert len(cluster.choose(Request("small", {"memory": 1}, 1000)).nodes) == 5 * nodes


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_absurd_count_or_amount_costs_only_what_fits(strategy):
    cluster = Cluster([Node("a", {"cpu": 2, "gpu": 1}, {"zone": "x"})])
    assert (
        cluster.choose(Request("web", {"cpu": 1}, 10**30, strategy, max_per_node=10**30)).nodes == ["a"] * 2
    )
    assert cluster.choose(Request("web", {"cpu": 1e20, "gpu": 10**20}, 2, strategy)).unplaced == 2
    assert cluster.choose(Request("web", count=0, strategy=strategy)).unplaced == 0


def test_an_updated_node_keeps_what_it_holds():
    cluster, web = Cluster([Node("a", {"cpu": 2, "gpu": 1})]), Request("web", {"cpu": 1, "gpu": 0.6}, 9)
    assert cluster.place(web).devices == [(0,)]
    cluster.set_node(Node("a", {"cpu": 3, "gpu": 4}))
    assert cluster.place(web).devices == [(1,), (2,)]


def test_replicas_outlive_their_node_until_they_are_removed():
    cluster, web = Cluster([Node("a", {"cpu": 1}), Node("b", {"cpu": 1})]), Request("web", {"cpu": 1}, 2)
    cluster.place(web)
    cluster.remove_node("b")
    assert (cluster.eligible(web), cluster.victims(web, 1)) == (["a"], ["b"])
    cluster.set_node(Node("b", {"cpu": 1}))
    assert cluster.choose(web).nodes == []
    cluster.remove_node("b")
    cluster.remove(web, ["b"])
    cluster.set_node(Node("c", {"cpu": 1}))
    assert cluster.choose(web).nodes == ["c"]
    with pytest.raises(NotFound, match="'b'"):
        cluster.remove_node("b")


def test_replicas_may_be_loaded_before_their_node():
    cluster, web = Cluster(), Request("web", {"gpu": 1}, 2)
    cluster.add(web, ["a"], [(0,)])
    cluster.set_node(Node("a", {"gpu": 2}))
    assert cluster.choose(web).devices == [(1,)]


def test_devices_need_not_be_named_to_add_or_remove():
    cluster, web = Cluster([Node("a", {"gpu": 2})]), Request("web", {"gpu": 1}, 2)
    cluster.add(web, ["a"] * 3)
    cluster.remove(web, ["a"])
    assert cluster.choose(web).nodes == []
    cluster.remove(web, ["a"] * 2)
    assert cluster.choose(web).devices == [(0,), (1,)]


@pytest.mark.parametrize(
    ("change", "nodes", "options"),
    [
        ({}, ["a", "a"], {}),
        ({}, ["a", "unknown"], {}),
        ({}, ["a"], {"leaving": True}),
        ({}, ["a"], {"devices": [(1,)]}),
        ({"name": "other"}, ["a"], {}),
        ({"ports": [("", 80, "tcp")]}, ["a"], {}),
        ({"anti_affinity": ["db"]}, ["a"], {}),
    ],
)
def test_removing_what_is_not_there_removes_nothing(change, nodes, options):
    cluster, web = Cluster([Node("a", {"gpu": 2})]), Request("web", {"gpu": 1})
    cluster.place(web)
    with pytest.raises(Invalid, match="holds no such replica"):
        cluster.remove(replace(web, **change), nodes, **options)
    assert cluster.choose(replace(web, count=2)).devices == [(1,)]


def bytes_kept(action):
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_name_costs_memory_only_for_the_nodes_it_is_on_and_none_once_gone():
    cluster = Cluster(Node(f"n{index}", {"cpu": 64}) for index in range(2000))

    def requests(prefix):
        for index in range(300):
            yield Request(f"{prefix}{index}", ports=[("", index + 1, "tcp")], anti_affinity=[f"x{index}"])

    def come_and_go(prefix):
        for request in requests(prefix):
            cluster.remove(request, cluster.place(request).nodes)

    come_and_go("warm")  # Fills the caches of the engine, of NumPy and of Python, which are bounded.
    assert bytes_kept(lambda: come_and_go("brief")) < 300 * 100
    assert bytes_kept(lambda: [cluster.place(request).unplaced for request in requests("stays")]) < 300 * 2000


@pytest.mark.slow
def test_decisions_are_the_same_under_any_hash_seed():
    program = """
from random import Random
from tests.placement.scenes import Scene
scene = Scene(Random(1), 30)
for _ in range(200):
    placement = scene.cluster.place(scene.request())
    print(placement, placement.reasons, placement.explanation)
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1
