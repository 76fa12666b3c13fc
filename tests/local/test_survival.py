"""Three nodes of process tasks, under each kind of failure."""

import os
import signal
from collections import Counter

import psutil
import pytest

from tests.local.harness import get, is_alive, sleeper, web
from tests.support import until

pytestmark = pytest.mark.slow


@pytest.fixture
def three(local):
    local.orlop("local", "start", "--nodes", "3", "--cpus", "2")
    return local


def test_nine_replicas_spread_evenly_answer_and_come_back_when_killed(three):
    three.up("shop", web=web(9))
    tasks = three.ps("shop")
    assert Counter(task["node"] for task in tasks) == {"node1": 3, "node2": 3, "node3": 3}
    for task in tasks:
        assert get(task["address"]) == f"Hello from replica {task['slot']} on {task['node']}\n"
        assert psutil.Process(task["pid"]).uids().real != 0

    victim = tasks[4]
    three.kill(victim["pid"])
    until(lambda: three.pids("shop").get(victim["id"]) not in (None, victim["pid"]), "the task to come back")
    until(lambda: get(three.ps("shop")[4]["address"]))
    assert [task["attempt"] for task in three.ps("shop")] == [0, 0, 0, 0, 1, 0, 0, 0, 0]


def test_a_silent_nodes_tasks_are_replaced_and_stopped_when_it_returns(three):
    three.up("shop", worker=sleeper(6))
    stranded = [task["pid"] for task in three.ps("shop") if task["node"] == "node3"]
    agent = three.status()["agent_pids"]["node3"]
    os.kill(agent, signal.SIGSTOP)
    until(lambda: Counter(t["node"] for t in three.ps("shop", "running")) == {"node1": 3, "node2": 3})
    assert [node["state"] for node in three.json("node", "ls")] == ["ready", "ready", "lost"]
    assert all(map(is_alive, stranded))
    os.kill(agent, signal.SIGCONT)
    until(lambda: not any(map(is_alive, stranded)), "the old tasks to be stopped")
    until(lambda: len(three.json("ps", "--all")) == 6)


def test_killing_the_server_or_an_agent_restarts_nothing_and_loses_nothing(three):
    three.up("shop", worker=sleeper(6))
    before = three.pids("shop")
    three.up("late", "--no-wait", worker=sleeper(2))
    status = three.status()
    for pid in (status["server_pid"], status["agent_pids"]["node2"]):
        three.kill(pid)
    assert "orlop local start" in three.orlop("ps", check=1).stderr
    three.orlop("local", "start")
    assert three.status()["agent_pids"]["node1"] == status["agent_pids"]["node1"]
    until(lambda: len(three.pids("late")) == 2, "the acknowledged deploy to be carried out")
    assert three.pids("shop") == before and all(map(is_alive, before.values()))


def test_an_exit_while_the_agent_is_away_is_reported_with_its_code(three):
    script = f"while [ ! -e {three.folder}/go ]; do sleep 0.05; done; exit 7"
    three.up("batch", once=sleeper(command=["sh", "-c", script], restart="no"))
    (task,) = three.ps("batch")
    three.kill(three.status()["agent_pids"][task["node"]])
    three.write("go", "")
    until(lambda: not is_alive(task["pid"]))
    three.orlop("local", "start")
    assert until(lambda: three.ps("batch", "failed"))[0]["exit_code"] == 7


def test_a_node_that_reboots_with_the_server_down_brings_its_tasks_back(three):
    three.up("shop", web=web(3))
    (task,) = (task for task in three.ps("shop") if task["node"] == "node2")
    status = three.status()
    command = psutil.Process(status["agent_pids"]["node2"]).cmdline()
    keeper = psutil.Process(task["pid"]).ppid()
    for pid in (status["server_pid"], status["agent_pids"]["node2"], keeper, task["pid"]):
        three.kill(pid)
    assert get(task["address"]) is None

    agent = three.popen(*command[3:])
    try:
        assert until(lambda: get(task["address"])) == f"Hello from replica {task['slot']} on node2\n"
    finally:
        agent.terminate()
        agent.communicate()
    assert agent.returncode == 0


@pytest.mark.parametrize("lost", ["store.db*", "*"])
def test_a_server_on_an_empty_store_stops_nothing(three, lost):
    three.up("shop", worker=sleeper(3))
    pids = three.pids("shop").values()
    three.kill(three.status()["server_pid"])
    for path in (three.home / "local/server").glob(lost):
        path.rmdir() if path.is_dir() else path.unlink()
    three.orlop("local", "start")
    until(lambda: [len(node["strangers"]) for node in three.json("node", "ls")] == [1, 1, 1])
    three.up("other", worker=sleeper(3))
    assert all(map(is_alive, pids))
    assert "orlop node prune node1" in three.orlop("node", "ls").stderr

    three.orlop("node", "prune", "node1")
    assert sum(map(is_alive, pids)) == 2


def test_stop_ends_the_tasks_and_start_brings_them_back(three):
    three.up("shop", worker=sleeper(3), careful=sleeper(restart="no"))
    before = three.pids("shop")
    three.orlop("local", "stop")
    assert not any(map(is_alive, before.values()))
    assert three.status()["server_pid"] is None and three.status()["agent_pids"] == {}
    three.orlop("local", "start")
    until(lambda: len([pid for pid in three.pids("shop").values() if is_alive(pid)]) == 4)
    assert three.pids("shop").keys() == before.keys()
