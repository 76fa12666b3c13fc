"""Real servers, agents and processes, with the local provider and the command provider."""

import glob
import json
import sys
import textwrap
from pathlib import Path

import pytest

from tests.local.harness import Local, shell, sleeper
from tests.support import until

pytestmark = pytest.mark.slow

BURST = """
    provider: local
    types:
      - {name: small, resources: {cpu: 2, memory: 1G}, labels: {disk: nvme}, price: 1, drivers: [process]}
    max_nodes: 3
    wait_time: 0
    idle_time: 1s
"""
# It starts a real agent under a name of its own choosing, and does not answer until it is let.
SPAWN = """
    echo spawned >> spawns
    "$1" -m orlop agent --dir="$PWD/mine" --name=mine --cpus=2 --driver=process --no-docker --join="$2" \\
        --join-wait=600 >mine.log 2>&1 &
    echo $! > mine.pid
    echo "$2" > mine.token
    while [ ! -e answer ]; do sleep 0.05; done
    echo mine:2
"""


@pytest.fixture(scope="module")
def cluster():
    with Local() as cluster:
        cluster.orlop("local", "start", "--cpus", "1")
        cluster.orlop(
            "pool", "create", "burst", "--exclusive", "--scaling", cluster.write("burst.yaml", BURST)
        )
        yield cluster


def in_pool(pool, replicas, **more):
    return sleeper(replicas, cpus=1, **{"x-orlop": {"pools": [pool], **more}})


def nodes(cluster, pool):
    return [node for node in cluster.json("node", "ls") if node["pool"] == pool]


def machines(cluster):
    # Unlike Path.glob, this bears a folder going while it looks.
    orders = glob.glob(f"{cluster.home}/*/server/providers/local/*/burst/*/order.json")
    return sorted(Path(order).parent.name for order in orders)


def events(cluster, kind):
    return [event for event in cluster.json("events") if event["kind"] == kind]


def test_a_burst_grows_a_pool_from_zero_runs_and_the_pool_returns_to_zero(cluster):
    before = {process.pid for process in cluster.processes()}
    cluster.up("burst", worker=in_pool("burst", 3, constraints=["node.labels.disk == nvme"]))
    assert len(cluster.pids("burst")) == 3
    assert [node["name"] for node in nodes(cluster, "burst")] == machines(cluster)
    assert len(machines(cluster)) == 2
    assert "stays, because" in cluster.orlop("why", "burst").stdout
    assert "bought for" in cluster.orlop("why", machines(cluster)[0]).stdout

    cluster.orlop("down", "-p", "burst")
    until(lambda: not machines(cluster), "the machines to be released")
    assert nodes(cluster, "burst") == []
    until(lambda: {process.pid for process in cluster.processes()} <= before, "their processes to end")


def test_a_server_that_is_killed_during_a_purchase_neither_leaks_nor_doubles_a_node(cluster):
    server, bought = cluster.status()["server_pid"], len(events(cluster, "buying"))
    cluster.up("crash", "--no-wait", worker=in_pool("burst", 1))
    (first,) = until(lambda: machines(cluster), "the provider to act")
    cluster.kill(server)
    cluster.orlop("local", "start")
    until(lambda: cluster.pids("crash"), "the task to run")
    assert [node["name"] for node in nodes(cluster, "burst")] == machines(cluster) == [first]
    cluster.orlop("down", "-p", "crash")
    until(lambda: not machines(cluster), "the machine to be released")
    assert len(events(cluster, "buying")) == bought + 1


def test_a_command_that_outlasts_the_server_is_not_run_again_and_its_token_serves_once(cluster):
    folder = cluster.folder
    cluster.write("spawn.sh", f"cd {folder}\n{textwrap.dedent(SPAWN)}")
    cluster.write("destroy.sh", f'kill "$(cat {folder}/mine.pid)"; echo "$@"')
    settings = {
        "spawn_command": ["sh", f"{folder}/spawn.sh", sys.executable, "{join_token}"],
        "destroy_command": ["sh", f"{folder}/destroy.sh", "{nodes}"],
    }
    scaling = {"provider": "command", "settings": settings, "wait_time": 0, "idle_time": 1}
    cluster.orlop(
        "pool", "create", "own", "--exclusive", "--scaling", cluster.write("own.yaml", json.dumps(scaling))
    )
    cluster.up("own", "--no-wait", worker=in_pool("own", 1))
    try:
        until(lambda: cluster.pids("own"), "the task to run")
        token = (folder / "mine.token").read_text().strip()
        thief = cluster.orlop(
            "agent",
            "--dir",
            folder / "other",
            "--name=other",
            "--no-docker",
            "--driver=process",
            "--join",
            token,
            check=1,
        )
        assert "this join token has been used" in thief.stderr
        cluster.kill(cluster.status()["server_pid"])
        cluster.orlop("local", "start")
    finally:
        cluster.write("answer", "")
        cluster.orlop("down", "-p", "own")
    until(lambda: "mine" in [event["node"] for event in events(cluster, "released")], "the release")
    assert (folder / "spawns").read_text() == "spawned\n"


def test_a_one_off_task_waits_for_a_node_unless_none_would_do(cluster):
    cluster.file("once", fits=in_pool("burst", 1), huge=in_pool("burst", 1) | sleeper(cpus=5))
    run = ("run", "-f", "once/compose.yaml")
    assert cluster.orlop(*run, "fits", "echo", "hello").stdout == "hello\n"
    assert "no node is added: burst/small" in cluster.orlop(*run, "huge", "true", check=1).stderr


def test_replicas_follow_real_use(cluster):
    rule = {"autoscale": {"max": 2, "cpu": "50%", "window": "1s"}}
    script = f"while [ ! -e {cluster.folder}/calm ]; do :; done; exec sleep 600"
    cluster.up("load", busy=shell(script, **{"x-orlop": rule}, deploy=sleeper(cpus=0.01)["deploy"]))
    try:
        until(lambda: len(cluster.ps("load")) == 2, "a second replica")
    finally:
        cluster.write("calm", "")
    until(lambda: len(cluster.ps("load")) == 1, "the second replica to go")
    cluster.orlop("down", "-p", "load")


def test_rebalance(cluster):
    cluster.up("web", web=sleeper(4))
    cluster.orlop("local", "start", "--nodes", "2")
    before = cluster.pids("web")
    assert len(cluster.json("rebalance", "--dry-run")) == 2
    assert cluster.pids("web") == before
    assert "Moved 2 tasks" in cluster.orlop("rebalance", "-p", "web").stderr
    assert len(cluster.pids("web").keys() & before.keys()) == 2
    assert len({task["node"] for task in cluster.ps("web")}) == 2
    assert "No move" in cluster.orlop("rebalance").stderr
    cluster.orlop("down", "-p", "web")


def test_settings_are_printed_as_they_are_read_and_bad_ones_change_nothing(cluster):
    printed = cluster.orlop("pool", "scaling", "burst").stdout
    assert "memory: 1G" in printed
    for text, cause in (
        (BURST + "    min_nodes: 4\n", "min_nodes, 4, is above max_nodes, 3"),
        (BURST.replace("local", "locl"), "Did you mean local"),
    ):
        refusal = cluster.orlop(
            "pool", "update", "burst", "--scaling", cluster.write("bad.yaml", text), check=2
        )
        assert cause in refusal.stderr
    cluster.orlop("pool", "update", "burst", "--scaling", cluster.write("again.yaml", printed))
    assert cluster.orlop("pool", "scaling", "burst").stdout == printed
