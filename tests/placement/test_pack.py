from dataclasses import replace
from random import Random

import numpy as np
import pytest

from benchmarks import _azure as azure
from benchmarks import _openb as openb
from orlop.placement import Cluster, Node, Request, waste


def pack(name="web", count=1, **resources):
    return Request(name, resources, count, "pack")


def teach(cluster, request):
    """Shows the cluster what is to come, on a node that takes no other part."""
    cluster.add(request, ["elsewhere"] * 16)


def test_the_tightest_fit_wins_and_an_empty_node_comes_last():
    cluster = Cluster([Node("small", {"cpu": 1}), Node("a", {"cpu": 10}), Node("b", {"cpu": 10})])
    cluster.add(pack(cpu=1), ["a"] * 6 + ["b"] * 8)
    placement = cluster.choose(pack(count=7, cpu=1))
    assert placement.nodes == ["b"] * 2 + ["a"] * 4 + ["small"]
    assert placement.reasons[1] == "tightest fit: 0.0% left against 30.0% on a"


def test_work_without_gpus_keeps_off_free_gpus():
    cluster = Cluster([Node("gpus", {"cpu": 8, "gpu": 2}), Node("plain", {"cpu": 64})])
    assert cluster.choose(pack(cpu=8)).nodes == ["plain"]


def test_a_share_leaves_a_hole_that_later_shares_can_fill():
    cluster = Cluster([Node("a", {"gpu": 2})])
    cluster.add(pack("first", gpu=0.5), ["a"], [(0,)])
    cluster.add(pack("second", gpu=0.3), ["a"], [(1,)])
    assert cluster.choose(pack(gpu=0.2)).devices == [(0,)]
    teach(cluster, pack("halves", gpu=0.5))
    assert cluster.choose(pack(gpu=0.2)).devices == [(1,)]


def test_a_greedy_request_does_not_strand_gpus():
    cluster = Cluster([Node("lean", {"cpu": 16, "gpu": 4}), Node("rich", {"cpu": 64, "gpu": 4})])
    assert cluster.choose(pack(cpu=16, gpu=1)).nodes == ["lean"]
    teach(cluster, pack("usual", cpu=4, gpu=1))
    placement = cluster.choose(pack(cpu=16, gpu=1))
    assert placement.nodes == ["rich"]
    assert placement.reasons[0].startswith("least expected GPU waste: +0.0")


def test_sets_of_whole_devices_are_kept_for_requests_that_need_them():
    cluster = Cluster([Node("four", {"gpu": 4}), Node("five", {"gpu": 5})])
    assert cluster.choose(pack(gpu=1)).nodes == ["four"]
    teach(cluster, pack("training", gpu=4))
    assert cluster.choose(pack(gpu=1)).nodes == ["five"]


def test_nodes_that_constrained_requests_compete_for_are_spared():
    cluster = Cluster([Node("rare", {"gpu": 2}, {"model": "A100"}), Node("common", {"gpu": 8})])
    assert cluster.choose(pack(gpu=1)).nodes == ["rare"]
    teach(cluster, replace(pack("picky", gpu=1), constraints=["node.labels.model == A100"]))
    assert cluster.choose(pack(gpu=1)).nodes == ["common"]


def test_holes_are_the_remainders_of_the_only_share():
    expected = waste.holes(np.array([250]), np.array([1.0]))
    assert expected[[0, 100, 250, 600, 749, 1000]] == pytest.approx([0, 0.1, 0, 0.1, 0.249, 0])


def test_stranding_is_the_gpu_left_when_the_other_resource_runs_out():
    table, quarter = waste.stranding(np.array([0.25]), np.array([0.25]), np.array([1.0])), waste.FINE // 4
    assert table[4 * quarter, ::quarter] == pytest.approx([1, 0.75, 0.5, 0.25, 0])
    assert table[quarter, ::quarter] == pytest.approx([0.25, 0, 0, 0, 0])


def random_cluster(random, gpus):
    return [
        Node(
            f"n{index}",
            {"cpu": random.choice((16, 48)), "memory": 64, "gpu": random.choice((0, 2, 8)) * gpus},
            {"model": random.choice("aab")},
        )
        for index in range(150)
    ]


def random_request(random, gpus):
    resources = {"cpu": random.choice((1, 3.5, 9)), "memory": random.choice((0, 4, 20))}
    resources["gpu"] = random.choice((0, 0.2, 0.35, 0.5, 1, 2)) * gpus
    constraints = random.choice(([], [], ["node.labels.model == b"]))
    return Request("web", resources, 1, random.choice(["pack"] * 5 + ["spread"]), constraints=constraints)


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_no_shortcut_changes_a_decision_or_its_reason(seed, gpus):
    """A single request skips most empty nodes, an allow-list skips none, and a batch works from heaps."""
    random = Random(seed)
    nodes = random_cluster(random, gpus)
    cluster, running = Cluster(nodes), []
    for _ in range(250):
        request = random_request(random, gpus)
        single = cluster.choose(request)
        for variant in ({"nodes": [node.name for node in nodes]}, {"count": 2}):
            other = cluster.choose(replace(request, **variant))
            assert (other.nodes[:1], other.reasons[:1]) == (single.nodes, single.reasons)
        cluster.add(request, single.nodes, single.devices)
        running.append((request, single.nodes, single.devices))
        if random.random() < 0.25:
            cluster.remove(*running.pop(random.randrange(len(running))))


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_batch_is_what_its_replicas_would_get_one_by_one(seed, gpus):
    random = Random(seed)
    cluster = Cluster(random_cluster(random, gpus))
    # Enough at once that the forecast made from them outlasts the test.
    kinds = [random_request(random, gpus) for _ in range(6)]
    for power, request in enumerate([*kinds, pack(cpu=4, gpu=0.3)]):
        cluster.add(request, ["elsewhere"] * 2 ** (power + 4))
    for _ in range(12):
        request = replace(random_request(random, gpus), strategy="pack")
        batch = cluster.choose(replace(request, count=15))
        singles = [cluster.place(request) for _ in range(15)]
        for field in ("nodes", "devices", "reasons"):
            assert getattr(batch, field) == [each for single in singles for each in getattr(single, field)]


def test_a_dry_run_teaches_nothing():
    cluster = Cluster([Node("four", {"gpu": 4}), Node("five", {"gpu": 5})])
    training = pack("training", gpu=4)
    teach(cluster, training)
    assert cluster.choose(pack(gpu=1)).nodes == ["five"]
    for _ in range(16):
        cluster.remove(training, ["elsewhere"])
    assert cluster.choose(pack(gpu=1)).nodes == ["four"]


@pytest.mark.slow
def test_pack_allocates_more_of_a_production_gpu_cluster_than_fgd(shared_data):
    folder = shared_data / "traces" / "openb"
    if not folder.is_dir():
        pytest.skip(f"needs {folder}, which is published in {openb.SOURCE}")
    nodes = openb.read_nodes(folder / openb.NODE_LIST)
    pods = openb.read_pods(folder / "openb_pod_list_gpuspec33.csv")
    assert openb.replay(nodes, pods, seed=1).allocated > 95.5  # FGD's authors report 94.55.


@pytest.mark.parametrize("policy", [azure.Pack, azure.BestFit])
def test_the_benchmark_counts_a_node_while_it_holds_a_vm(policy):
    node, size = azure.Size(4, 8), azure.Size(2.5, 1)
    trace = [[azure.Batch(size, 3, steps=2)], [azure.Batch(azure.Size(1, 1), 1, steps=None)], [], []]
    assert azure.volume_bound(trace, node) == [2, 3, 1, 1]
    assert list(azure.nodes_in_use(trace, policy(node, 5))) == [3, 3, 1, 1]


def test_work_without_gpus_is_forecast_only_where_it_runs_beside_them():
    def expected_waste(node):
        cluster = Cluster(
            [Node(name, {"cpu": 16, "gpu": 4}) for name in ("a", "b", "busy")] + [Node("plain")]
        )
        teach(cluster, pack("usual", cpu=4, gpu=1))
        cluster.add(pack("batch", cpu=4), [node] * 200)
        reason = cluster.choose(replace(pack(cpu=1, gpu=1), nodes=["a", "b"])).reasons[0]
        return float(reason.rpartition(" ")[2])

    assert expected_waste("busy") < expected_waste("plain") == 0
