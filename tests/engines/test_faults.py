"""Three engines, and the things that go wrong with containers, nodes and the server."""

import shutil
from collections import Counter

import pytest

from tests.engines.support import WEB, App
from tests.lab import Lab
from tests.lab.cluster import Cluster
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def lab():
    """Its own, since hosts here lose their power."""
    with Lab(3) as lab:
        lab.push("web:1", **WEB)
        yield lab


@pytest.fixture(scope="module")
def cluster(lab):
    with Cluster(lab) as cluster:
        yield cluster


def deploy(app, replicas):
    image = f"{app.cluster.lab.registry}/web:1"
    app.up({"web": {"image": image, "ports": ["80"], "deploy": {"replicas": replicas}}})
    return app.tasks()


def identities(tasks):
    return {(task["id"], task["node"], task["attempt"], task["address"]) for task in tasks}


def restart_server(cluster):
    """Returns once the agents have found their way back, by themselves."""
    before = {name: cluster.connections(name) for name in cluster.agents}
    cluster.start_server()
    for name, agent in cluster.agents.items():
        agent.wait_to_say("] connected", before[name] + 1)


def test_nine_replicas_spread_evenly_and_answer(app):
    tasks = deploy(app, 9)

    assert Counter(task["node"] for task in tasks) == {"h1": 3, "h2": 3, "h3": 3}
    assert Counter(node for node, _ in app.containers()) == {"h1": 3, "h2": 3, "h3": 3}
    assert len({task["address"] for task in tasks}) == 9
    assert [app.get(task) for task in tasks] == ["hello\n"] * 9
    assert "could not" not in app.cluster.logs()

    app.orlop("down")
    assert app.containers(stopped_too=True) == []


def test_a_killed_or_removed_container_comes_back(app):
    killed, removed, spared = deploy(app, 3)
    before = app.runs(spared["node"])

    app.hosts[killed["node"]].docker("kill", app.container(killed))
    app.hosts[removed["node"]].docker("rm", "-f", app.container(removed))

    until(lambda: [task["attempt"] for task in app.tasks()] == [1, 1, 0], "both restarts")
    assert [task["id"] for task in app.serving(3)] == [killed["id"], removed["id"], spared["id"]]
    assert app.runs(spared["node"]) == before


def test_killing_the_server_restarts_no_task_and_loses_no_change(app, cluster):
    tasks, before = deploy(app, 3), app.runs()

    cluster.up(None, "--no-wait", "--scale", "web=4", app=app.name)
    cluster.server.kill()
    assert all(map(app.get, tasks))
    restart_server(cluster)

    assert identities(tasks) < identities(app.serving(4))
    assert before.items() < app.runs().items()
    assert len(app.containers(stopped_too=True)) == 4


def test_killing_an_agent_restarts_no_task_and_loses_no_change(app, cluster):
    tasks, before = deploy(app, 3), app.runs()

    cluster.up(None, "--no-wait", "--scale", "web=6", app=app.name)
    cluster.agents["h1"].kill()
    cluster.start_agents("h1")

    assert identities(tasks) < identities(app.serving(6))
    assert before.items() < app.runs().items()
    assert len(app.containers(stopped_too=True)) == 6

    adopted = next(task for task in tasks if task["node"] == "h1")
    app.hosts["h1"].docker("kill", app.container(adopted))
    until(lambda: app.container(adopted), "the adopted container to be restarted")


def test_a_node_that_reboots_without_the_server_brings_its_tasks_back(app, cluster):
    tasks, others = deploy(app, 3), app.runs("h2", "h3")
    cluster.server.kill()

    app.hosts["h1"].power_cycle()
    assert app.containers("h1") == []
    cluster.agents["h1"].start()
    until(lambda: app.containers("h1"), "the task to start with no server")
    revived = app.runs("h1")

    restart_server(cluster)
    assert [task["id"] for task in app.serving(3)] == [task["id"] for task in tasks]
    assert app.runs() == others | revived


def test_a_cut_off_nodes_tasks_are_replaced_and_then_stopped(lab):
    flags = ["--suspect-after", "2", "--lost-after", "4"]
    with Cluster(lab, port=7401, server_flags=flags, network="none") as cluster:
        app = App(cluster, "cut")
        deploy(app, 3)
        stranded, others = app.runs("h3"), app.runs("h1", "h2")

        app.hosts["h3"].cut_off()
        try:
            until(lambda: cluster.nodes()["h3"]["state"] == "lost", "h3 to be lost")
            tasks = app.serving(3)
            assert "h3" not in {task["node"] for task in tasks}
            assert app.runs("h3") == stranded
        finally:
            app.hosts["h3"].heal()

        until(lambda: not app.containers("h3", stopped_too=True), "the old task to be removed")
        assert cluster.nodes()["h3"]["state"] == "ready"
        assert identities(app.serving(3)) == identities(tasks)
        assert others.items() < app.runs().items()
        app.orlop("down")


@pytest.mark.parametrize("lost", ["database", "folder"])
def test_a_server_on_an_empty_store_stops_nothing(lab, lost):
    with Cluster(lab, hosts=lab.hosts[:1], port=7402) as cluster:
        app, agent = App(cluster, f"lost-{lost}"), cluster.agents["h1"]
        tasks, before = deploy(app, 2), app.runs()
        cluster.server.kill()
        if lost == "folder":
            shutil.rmtree(cluster.server.directory)
        for file in cluster.server.directory.glob("store.db*"):
            file.unlink()

        cluster.start_server()
        agent.wait_to_say("not from this node's cluster" if lost == "folder" else "token", 1)
        assert (cluster.ps(), cluster.nodes()) == ([], {})
        assert app.runs() == before

        # Even once the node is let into the new cluster, only an operator's word removes them.
        (cluster.directory / "join.token").write_text(cluster.orlop("node", "token").stdout)
        until(lambda: len(cluster.nodes().get("h1", {}).get("strangers", ())) == 2, "h1 to join and tell")
        assert "2 tasks unknown to this store" in cluster.orlop("node", "ls").stderr
        assert app.runs() == before
        assert all(map(app.get, tasks))

        cluster.orlop("node", "prune", "h1")
        assert app.containers(stopped_too=True) == []
