"""The everyday commands, on one shared cluster."""

import json
import os
import pty
import signal
import subprocess
import termios

import pytest

from tests.local.harness import get, is_alive, shell, sleeper, web
from tests.support import until

pytestmark = pytest.mark.slow


def test_up_scale_and_down_wait_for_their_outcome(cluster):
    result = cluster.up("shop", web=web(2), worker=sleeper(3, 0.5, **{"x-orlop": {"strategy": "pack"}}))
    assert "web: ready 2/2" in result.stderr and "worker: ready 3/3" in result.stderr
    assert all(get(line.split("http://")[1]) for line in result.stdout.splitlines())
    assert len({task["node"] for task in cluster.ps("shop") if task["service"] == "worker"}) == 1
    before = cluster.pids("shop")

    cluster.orlop("scale", "-p", "shop", "worker=1", "web=3")
    after = cluster.json("ps", "-p", "shop")
    assert [(task["service"], task["state"]) for task in after] == [("web", "running")] * 3 + [
        ("worker", "running")
    ]
    assert sum(map(is_alive, before.values())) == 3

    cluster.orlop("-p", "shop", "down")
    assert cluster.ps("shop") == [] and not any(is_alive(task["pid"]) for task in after)
    assert "nothing to remove" in cluster.orlop("down", "-p", "shop").stderr


def test_up_draws_its_progress_on_a_terminal(cluster):
    ours, theirs = pty.openpty()
    process = cluster.popen(
        "up", "-f", cluster.file("shop", worker=sleeper(2)), stderr=theirs, env={"TERM": "xterm"}
    )
    os.close(theirs)
    drawn = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            drawn += terminal.read(4096)
    process.communicate()
    assert process.returncode == 0
    assert all(part in drawn.decode() for part in ("✔", "worker", "ready", "2/2"))


def test_waiting_work_says_why_and_starts_when_room_is_freed(cluster):
    cluster.up("first", render=sleeper(2, 1.5))
    failed = cluster.up("second", "--timeout", "1", check=1, index=sleeper(1, 1))
    assert "timed out" in failed.stderr and "orlop why -p second index" in failed.stderr
    assert [(task["state"], task["node"], "pid" in task) for task in cluster.ps("second")] == [
        ("pending", None, False)
    ]
    answer = cluster.orlop("why", "-p", "second", "index").stdout
    assert "1 asked" in answer and "0.5 free" in answer and "to make it fit" in answer
    cluster.orlop("down", "-p", "first")
    (task,) = until(lambda: cluster.ps("second", "running"))
    assert f"index.1 is running on {task['node']}: " in cluster.orlop("why", task["id"]).stdout
    assert "cpu: 1 of 2 reserved" in cluster.orlop("why", task["node"]).stdout
    assert {"waiting", "placed"} <= {event["kind"] for event in cluster.json("events", "-p", "second")}


def test_exit_0_completes_a_slot_and_up_does_not_wait_for_it(cluster):
    marks = cluster.folder / "marks"
    services = {
        "init": shell(f"echo init >> {marks}", restart="on-failure"),
        "app": shell(
            f"echo app >> {marks}; exec sleep 600",
            depends_on={"init": {"condition": "service_completed_successfully"}},
        ),
    }
    for _ in range(2):
        cluster.up("shop", **services)
    assert marks.read_text() == "init\napp\n"
    assert [(task["service"], task["state"]) for task in cluster.ps("shop")] == [
        ("app", "running"),
        ("init", "completed"),
    ]


def test_logs_come_from_every_node_and_follow_restarts_and_new_tasks(cluster):
    cluster.up(
        "shop", talker=shell('echo "out $ORLOP_NODE é"; echo err >&2; exec sleep 600', deploy={"replicas": 2})
    )
    lines = [json.loads(line) for line in cluster.orlop("logs", "-p", "shop", "--json").stdout.splitlines()]
    assert sorted((line["stream"], line["text"]) for line in lines) == [
        ("stderr", "err\n"),
        ("stderr", "err\n"),
        ("stdout", "out node1 é\n"),
        ("stdout", "out node2 é\n"),
    ]
    assert len(cluster.orlop("logs", "-p", "shop", "--tail", "1").stdout.splitlines()) == 2

    follower = cluster.popen("logs", "-f", "-p", "shop", "talker")
    seen = [follower.stdout.readline() for _ in range(4)]
    cluster.kill(cluster.ps("shop")[0]["pid"])
    cluster.orlop("scale", "-p", "shop", "talker=3")
    seen += [follower.stdout.readline() for _ in range(4)]
    cluster.orlop("down", "-p", "shop")
    assert follower.communicate() == ("", "") and follower.returncode == 0
    assert (
        sorted(line.split(" | ")[0] for line in seen)
        == ["talker.1"] * 4 + ["talker.2"] * 2 + ["talker.3"] * 2
    )


def test_a_bad_update_rolls_back_and_shows_its_last_lines(cluster):
    policy = {"update_config": {"failure_action": "rollback"}}
    cluster.up("shop", worker=sleeper(2, deploy=policy))
    before = cluster.pids("shop")
    failed = cluster.up(
        "shop", check=1, worker=shell("echo no database; exit 3", deploy={"replicas": 2, **policy})
    )
    assert "| no database" in failed.stderr
    assert "worker failed and was rolled back" in failed.stderr and "exited with 3" in failed.stderr
    assert cluster.pids("shop") == before

    cluster.up("shop", worker=sleeper(2, command=["sleep", "601"], deploy=policy))
    cluster.orlop("rollback", "-p", "shop", "worker")
    detail = cluster.json("inspect", "-p", "shop", "worker")
    assert detail["spec"]["task"]["command"] == ["sleep", "600"]
    assert [revision["number"] for revision in detail["revisions"]] == [1, 2, 3, 4, 5]


def test_an_unhealthy_task_is_replaced(cluster):
    sick = cluster.folder / "sick"
    check = {"test": ["CMD", "test", "!", "-e", str(sick)], "interval": "100ms", "retries": 2}
    cluster.up("shop", worker=shell(f"rm -f {sick}; exec sleep 600", healthcheck=check))
    (task,) = cluster.ps("shop")
    assert task["health"] == "healthy"
    sick.touch()
    until(lambda: [(t["attempt"], t["health"]) for t in cluster.ps("shop")] == [(1, "healthy")])
    assert not is_alive(task["pid"])
    assert "health check failed" in cluster.orlop("events", "-p", "shop").stdout


def test_f10_editing_a_secret_rolls_only_its_service(cluster):
    def deploy(value):
        cluster.write("shop/key.txt", value)
        top = {"secrets": {"key": {"file": "key.txt"}}}
        result = cluster.up("shop", top=top, api=sleeper(2, secrets=["key"]), cache=sleeper())
        return result.stdout + result.stderr, {t["id"]: t["service"] for t in cluster.ps("shop")}

    printed, first = deploy("first-s3cret")
    said, second = deploy("second-s3cret")
    assert [first[key] for key in first.keys() & second.keys()] == ["cache"]
    read = cluster.orlop("exec", "-p", "shop", "api", "sh", "-c", 'cat "$ORLOP_ROOT/run/secrets/key"')
    assert read.stdout == "second-s3cret"
    again, third = deploy("second-s3cret")
    assert third == second
    shown = [
        cluster.orlop(*words, "-p", "shop").stdout
        for words in (["inspect", "api"], ["events"], ["why", "api"])
    ]
    stored = [
        path.read_bytes().decode("latin-1") for path in (cluster.home / "local/server").glob("store.db*")
    ]
    assert stored and "s3cret" not in "".join([printed, said, again, *shown, *stored])


def test_plan_changes_nothing(cluster):
    path = cluster.file("shop", worker=sleeper(2, 1), huge=sleeper(1, 3))
    steps = cluster.json("plan", "-f", path)["steps"]
    assert [step["action"] for step in steps] == ["wait", "start", "start"]
    assert {step["node"] for step in steps} == {None, "node1", "node2"}
    assert "would be created" in cluster.orlop("plan", "-f", path).stdout
    assert cluster.json("ls") == []


def test_stop_start_and_restart(cluster):
    cluster.up("shop", worker=shell("echo hello; exec sleep 600"))
    (first,) = cluster.ps("shop")
    cluster.orlop("stop", "-p", "shop")
    assert not is_alive(first["pid"]) and cluster.json("ls")[0]["state"] == "stopped"
    assert "hello" in cluster.orlop("logs", "-p", "shop").stdout
    cluster.orlop("start", "-p", "shop")
    (second,) = cluster.ps("shop")
    cluster.orlop("restart", "-p", "shop", "worker")
    (third,) = cluster.ps("shop")
    assert is_alive(third["pid"]) and not is_alive(second["pid"])


def test_labels_pools_and_drains(cluster):
    cluster.orlop("node", "label", "node2", "disk=nvme")
    assert cluster.json("node", "ls")[1]["labels"] == {"disk": "nvme"}
    cluster.up("shop", web=sleeper(2, deploy={"placement": {"constraints": ["node.labels.disk == nvme"]}}))
    assert {task["node"] for task in cluster.ps("shop")} == {"node2"}
    assert "draining" in cluster.orlop("node", "drain", "node2", "--timeout", "1", check=1).stderr
    cluster.orlop("node", "label", "node1", "disk=nvme")
    cluster.orlop("node", "drain", "node2")
    assert [task["node"] for task in cluster.ps("shop", "running")] == ["node1", "node1"]
    cluster.orlop("node", "uncordon", "node2")

    cluster.orlop("pool", "create", "big", "--strategy", "pack", "--overcommit", "cpu=2", "--exclusive")
    cluster.orlop("node", "move", "node2", "big")
    cluster.up("wide", worker=sleeper(1, 4, **{"x-orlop": {"pools": ["big"]}}))
    assert [(pool["name"], pool["nodes"]) for pool in cluster.json("pool", "ls")] == [
        ("big", 1),
        ("default", 1),
    ]
    cluster.orlop("down", "-p", "wide")
    cluster.orlop("node", "move", "node2", "default")
    cluster.orlop("pool", "rm", "big")


RUN = ("run", "--driver", "process")


def test_run_attaches_and_passes_on_the_exit_code(cluster):
    result = cluster.orlop(
        *RUN, "-e", "WHO=you", "sh", "-c", 'echo "hi $WHO"; echo oops >&2; exit 3', check=3
    )
    assert (result.stdout, result.stderr) == ("hi you\n", "oops\n")
    (task,) = cluster.ps("run")
    assert "hi you" in cluster.orlop("logs", task["id"]).stdout
    cluster.orlop(*RUN, "--rm", "true")
    until(lambda: cluster.ps("run") == [task])


def test_run_takes_a_service_and_detaches_with_an_address(cluster):
    path = cluster.file("shop", web=web(5))
    task_id, address = cluster.orlop("run", "-f", path, "-d", "--publish", "8000", "web").stdout.split()
    assert until(lambda: get(address)).startswith("Hello")
    assert [task["id"] for task in cluster.ps("shop")] == [task_id]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--cpus", "3", "true"), "error: no room: "),
        (("no-such-program",), "error: could not start on "),
        (("--timeout", "0", "sleep", "600"), "error: timed out "),
    ],
)
def test_runs_three_errors_differ_and_leave_nothing_behind(cluster, arguments, message):
    agents = cluster.status()["agent_pids"].values() if "--timeout" in arguments else ()
    for pid in agents:
        os.kill(pid, signal.SIGSTOP)
    process = cluster.popen(*RUN, *arguments)
    if agents:
        until(lambda: cluster.ps("run", "stopping"))
    for pid in agents:
        os.kill(pid, signal.SIGCONT)
    _, stderr = process.communicate()
    assert (process.returncode, stderr.count("\n")) == (1, 1) and stderr.startswith(message)
    assert cluster.json("ps", "--all") == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_caller_that_gives_up_leaves_nothing_behind(cluster, number):
    caller = cluster.popen(*RUN, "sh", "-c", "echo $$; exec sleep 600", stderr=subprocess.DEVNULL)
    pid = int(caller.stdout.readline())
    caller.send_signal(number)
    caller.communicate()
    until(lambda: not is_alive(pid) and not cluster.json("ps", "--all"))


def test_a_queued_run_outlives_its_caller_and_wait_gives_its_exit_code(cluster):
    cluster.up("first", render=sleeper(2, 2))
    task_id = cluster.orlop(*RUN, "--queue", "--cpus", "1", "sh", "-c", "exit 5").stdout.strip()
    assert "timed out" in cluster.orlop("wait", task_id, "--timeout", "0.2", check=1).stderr
    cluster.orlop("down", "-p", "first")
    assert cluster.orlop("wait", task_id, check=5).stdout == "5\n"
    assert "time limit" in cluster.orlop(*RUN, "--time-limit", "200ms", "sleep", "600", check=124).stderr


def test_a_job_is_waited_for_by_its_name(cluster):
    job = shell(
        '[ "$ORLOP_SLOT" = 1 ] || { sleep 2; exit 4; }',
        restart="no",
        deploy={"mode": "replicated-job", "replicas": 2},
    )
    cluster.up("shop", "--no-wait", job=job)
    assert cluster.orlop("wait", "-p", "shop", "job", check=4).stdout == "4\n"


def test_exec_carries_input_output_and_the_exit_code(cluster):
    cluster.up("shop", worker=sleeper(2))
    script = 'tr a-z A-Z; echo "$ORLOP_SLOT" >&2; exit 9'
    result = cluster.orlop(
        "exec", "-p", "shop", "--index", "2", "worker", "sh", "-c", script, input="x" * 10**6, check=9
    )
    assert (result.stdout, result.stderr) == ("X" * 10**6, "2\n")


def test_exec_passes_on_a_change_of_the_terminals_size(cluster):
    cluster.up("shop", worker=sleeper())
    ours, theirs = pty.openpty()
    script = 'echo ready; until [ "$(stty size)" = "31 97" ]; do sleep 0.1; done; exit 7'
    process = cluster.popen("exec", "-p", "shop", "worker", "sh", "-c", script, stdin=theirs, stdout=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"ready" in terminal.readline()
        termios.tcsetwinsize(terminal, (31, 97))
        process.send_signal(signal.SIGWINCH)
        process.communicate()
    assert process.returncode == 7
