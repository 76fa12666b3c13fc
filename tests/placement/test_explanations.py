import pytest

from orlop.placement import Cluster, Node, Request


def test_a_shortage_is_given_with_its_numbers_as_they_were():
    cluster, render = Cluster([Node("a", {"cpu": 8})]), Request("render", {"cpu": 6})
    cluster.place(render)
    waiting = cluster.place(Request("index", {"cpu": 4}))
    cluster.remove(render, ["a"])
    cluster.remove_node("a")
    assert waiting.explanation.to_dict() == {
        "request": "index",
        "placed": 0,
        "unplaced": 1,
        "summary": "no node fits: a is short of cpu (4 asked, 2 free)",
        "rejections": [{"rule": "resource", "nodes": 1, "text": "short of cpu"}],
        "nearest": {
            "node": "a",
            "obstacles": [
                {
                    "rule": "resource",
                    "text": "is short of cpu (4 asked, 2 free)",
                    "fix": "free 2 cpu on a, or ask for at most 2",
                    "resource": "cpu",
                    "asked": 4,
                    "free": 2,
                }
            ],
        },
        "fixes": ["free 2 cpu on a, or ask for at most 2"],
        "notes": [],
    }


def test_a_taken_port_is_named_with_its_node_and_holder():
    cluster, resources = Cluster([Node("a", {"cpu": 64, "memory": 2**40})]), {"cpu": 1, "memory": 2**30}
    cluster.place(Request("orders-db", resources, ports=[("0.0.0.0", 5432, "tcp")]))
    reports = Request("reports-db", resources, ports=[("127.0.0.1", 5432, "TCP")])
    explanation = cluster.choose(reports).explanation
    assert explanation.summary == "no node fits: a has port 127.0.0.1:5432/tcp held by orders-db"
    assert "cpu" not in str(explanation) and "memory" not in str(explanation)
    cluster.set_node(Node("b", resources))
    assert cluster.choose(reports).nodes == ["b"]


def test_every_node_is_counted_once_and_the_nearest_miss_lacks_least():
    ssd, gib = {"disk": "ssd"}, 2**30
    cluster = Cluster(
        [
            Node("tiny", {"cpu": 1, "memory": gib}, ssd),
            Node("close", {"cpu": 8, "memory": 7 * gib}, ssd),
            Node("slow", {"cpu": 8, "memory": 64 * gib}),
            Node("slower", {"cpu": 8, "memory": 64 * gib}, state="lost"),
            Node("full", {"cpu": 8, "memory": 64 * gib}, ssd, state="low on disk"),
        ]
    )
    request = Request("db", {"cpu": 2, "memory": 4 * gib}, 2, constraints=["node.labels.disk == ssd"])
    assert str(cluster.choose(request).explanation).splitlines() == [
        "db: placed 1 of 2 replicas",
        "  turned away: 2 nodes not meeting node.labels.disk == ssd",
        "  turned away: 1 node low on disk",
        "  turned away: 1 node short of cpu",
        "  turned away: 1 node short of memory",
        "  nearest miss: close is short of memory (4 GiB asked, 3 GiB free)",
        "  to make it fit: free 1 GiB memory on close, or ask for at most 3 GiB",
    ]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"pools": ["green"]}, "there are no nodes in pool green"),
        ({"nodes": ["x", "y"]}, "the allow-list (x, y) matches no node"),
        ({"nodes": []}, "the allow-list (empty) matches no node"),
        ({"target": "x"}, "the target x is not a node"),
        ({"target": "a", "nodes": ["b"]}, "the target a is not on the allow-list"),
        ({"target": "b"}, "b is cordoned"),
        ({"nodes": ["c"], "user": "bob"}, "c is reserved for ann"),
        ({"nodes": ["a"], "driver": "vm"}, "a lacks the vm driver"),
        ({"nodes": ["a"], "platform": "linux/arm64"}, "a is linux/amd64"),
        ({"constraints": ["node.labels.gen >= 5"]}, "nearest: a has node.labels.gen=4"),
        ({"affinity": ["cache"]}, "a does not run cache (affinity)"),
        ({"anti_affinity": ["db"]}, "a runs db (anti-affinity)"),
        ({"name": "noisy"}, "a runs work with anti-affinity for noisy"),
        ({"resources": {"gpu": 0.5}}, "a is short of gpu (0.5 asked, 0.4 free on one device)"),
        ({"resources": {"gpu": 1}}, "a is short of gpu (1 asked, 0 free as whole devices)"),
        ({"resources": {"licences": 1}}, "a is short of licences (1 asked, 0 free)"),
    ],
)
def test_the_summary_names_the_cause(options, said):
    a = Node("a", {"gpu": 2}, {"gen": 4}, drivers=["docker"], platform="linux/amd64")
    cluster = Cluster([a, Node("b", state="cordoned"), Node("c", reserved_for=["ann"])])
    cluster.place(Request("db", {"gpu": 0.6}, 2, anti_affinity=["noisy"]))
    assert said in cluster.choose(Request(**{"name": "web", **options})).explanation.summary


def test_a_cluster_without_nodes_says_so():
    explanation = Cluster().choose(Request("web", strategy="pack", pools=["blue"], target="a")).explanation
    assert explanation.summary == "the cluster has no nodes"


def test_a_global_service_is_told_only_of_the_nodes_that_it_missed():
    cluster = Cluster([Node("a", {"cpu": 1}), Node("b", {"cpu": 0.5}), Node("c")])
    explanation = cluster.choose_each(Request("logs", {"cpu": 1}), ["a", "b"]).explanation
    assert explanation.summary == "no node fits: b is short of cpu (1 asked, 0.5 free)"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"name": "db"}, "fewest replicas: 0 against 1 on a"),
        ({}, "fewest tasks: 0 against 1 on a, replicas tied at 0"),
        ({"strategy": "least-loaded"}, "lowest load: 20.0% against 50.0% on a"),
        ({"strategy": "fewest-tasks"}, "fewest tasks: 0 against 1 on a"),
        ({"strategy": "most-tasks"}, "most tasks: 1 against 0 on b"),
        ({"strategy": "pack"}, "already in use: 50.0% left, while b is empty"),
        ({"target": "a"}, "the target node"),
        ({"avoid": ["b"]}, "the only node that fits and is not avoided"),
        ({"avoid": ["b"], "resources": {"cpu": 9}}, "the only node that fits; only avoided nodes had room"),
        (
            {"target": "a", "target_fallback": True, "resources": {"cpu": 9}},
            "the only node that fits; the target a could not take it",
        ),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_reason_gives_the_criterion_and_the_runner_up_as_they_were(options, reason, count):
    cluster = Cluster([Node("a", {"cpu": 10}), Node("b", {"cpu": 10})])
    cluster.add(Request("db", {"cpu": 3}), ["a"])
    placement = cluster.choose(Request(**{"name": "web", "resources": {"cpu": 2}, "count": count, **options}))
    cluster.remove_node("b")
    cluster.set_node(Node("newcomer"))
    cluster.add(Request("db", {"cpu": 3}), ["a"] * 2)
    assert placement.reasons[0] == reason
