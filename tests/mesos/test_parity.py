"""One program, run on pymesos and then with its import changed, against a server that records it."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

from orlop import mesos
from tests.mesos.recorder import event, named
from tests.mesos.test_executor_driver import GREETING, TASK, environment

pytestmark = pytest.mark.slow

PROGRAM = (Path(__file__).parent / "programs/every_call.py").read_text()
WHERE = {"agent_id": named("a"), "executor_id": named("e")}


def launch(package, peers, *arguments, **variables):
    source = PROGRAM.replace("from pymesos import", f"from {package} import")
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.Popen(
        command, env={"PYTHONPATH": str(peers), **variables}, stdout=subprocess.PIPE, text=True
    )


def outcome(process, server):
    """The calls with their headers, and the callbacks."""
    output = process.communicate(timeout=120)[0].replace(str(server.port), "0")
    assert process.returncode == 0
    names = ("Content-Type", "Authorization", "Mesos-Stream-Id")
    calls = [
        call | {n: headers[n] for n in names}
        for call, headers in zip(server.calls, server.headers, strict=True)
    ]
    return calls, [json.loads(line) for line in output.splitlines()]


def update(state, **fields):
    return event("UPDATE", status={"task_id": named("t1"), "agent_id": named("a"), "state": state, **fields})


def play_master(package, peers, master, style):
    process = launch(package, peers, "scheduler", master.address, style)
    master.wait_for("SUBSCRIBE")
    master.send(
        {"type": "HEARTBEAT"},
        event("OFFERS"),
        event(
            "OFFERS",
            offers=[{"id": named(f"o{n}"), "agent_id": named("a"), "hostname": "é"} for n in range(5)],
        ),
        event("RESCIND", offer_id=named("o9")),
        event("INVERSE_OFFERS", inverse_offers=[{"id": named("i0")}, {"id": named("i1")}]),
        event("RESCIND_INVERSE_OFFER", inverse_offer_id=named("i1")),
        update("TASK_STAGING"),
        update("TASK_RUNNING", uuid="MQ==", data="AP8="),
        event(
            "UPDATE_OPERATION_STATUS",
            status={"operation_id": named("p"), "agent_id": named("a"), "uuid": "Mg=="},
        ),
        event("FAILURE", agent_id=named("b")),
        event("FAILURE", **WHERE, status=9),
        event("ERROR", message="something"),
        event("NOT_YET_INVENTED"),
        event("MESSAGE", **WHERE, data=mesos.encode_data(b"ping")),
    )
    master.wait_for("MESSAGE")
    master.send(None)
    master.wait_for("RECONCILE", 2)
    master.send(update("TASK_KILLED", uuid="Mw=="))
    return outcome(process, master)


@pytest.mark.parametrize("style", ["plain", "addict and explicit acknowledgements"])
def test_a_scheduler_sends_the_same_calls_and_gets_the_same_callbacks(peers, new_master, style):
    their_calls, their_callbacks = play_master("pymesos", peers, new_master(), style)
    our_calls, our_callbacks = play_master("orlop.mesos", peers, new_master(), style)

    # The documented fixes that this program can show: no capability is added, and agent_id is passed on.
    for call in their_calls:
        if call["type"] == "SUBSCRIBE":
            call["subscribe"]["framework_info"]["capabilities"].remove({"type": "GPU_RESOURCES"})
        for task in call.get("reconcile", {}).get("tasks", ()):
            task["agent_id"] = named("a")

    assert our_calls == their_calls
    assert our_callbacks == their_callbacks
    assert len({call["type"] for call in our_calls}) == 15
    assert {name for name in vars(mesos.Scheduler) if name[0] != "_"} <= {line[0] for line in our_callbacks}


def play_agent(package, peers, agent):
    agent.greeting = GREETING
    process = launch(package, peers, "executor", **environment(agent), MESOS_LOCAL="1", MESOS_CHECKPOINT="1")
    agent.wait_for("SUBSCRIBE")
    agent.send(event("LAUNCH", task=TASK))
    running = agent.wait_for("UPDATE")["update"]["status"]
    agent.send(
        event("ACKNOWLEDGED", task_id=named("t"), uuid=running["uuid"]),
        event("LAUNCH_GROUP", task_group={"tasks": [{"task_id": named("g")}]}),
        event("KILL", task_id=named("t")),
        {"type": "HEARTBEAT"},
        event("ERROR", message="something"),
        event("MESSAGE", data="cGluZw=="),
    )
    agent.wait_for("MESSAGE")
    agent.send(None)
    agent.wait_for("SUBSCRIBE", 2)
    agent.send({"type": "SHUTDOWN"})
    assert len(mesos.decode_data(running.pop("uuid"))) == 16 and running.pop("timestamp") > 0
    return outcome(process, agent)


def test_an_executor_sends_the_same_calls_and_gets_the_same_callbacks(peers, new_master):
    their_calls, their_callbacks = play_agent("pymesos", peers, new_master())
    our_calls, our_callbacks = play_agent("orlop.mesos", peers, new_master())

    # The documented fix: the update that was not acknowledged is told again.
    their_calls[-1]["subscribe"]["unacknowledged_updates"].append(their_calls[2]["update"])

    assert our_calls == their_calls
    assert our_callbacks == their_callbacks
    assert {name for name in vars(mesos.Executor) if name[0] != "_"} == {line[0] for line in our_callbacks}


def signatures(package):
    """Of what a program may call or override, each parameter's name and default."""
    import inspect

    found = {}
    for name in ("MesosSchedulerDriver", "MesosExecutorDriver", "Scheduler", "Executor"):
        for method, function in inspect.getmembers(getattr(package, name), inspect.isfunction):
            is_plumbing = method.startswith(("_", "on_", "onN", "gen_", "process_", "change_"))
            if method == "__init__" or not is_plumbing:
                parameters = inspect.signature(function).parameters.values()
                found[f"{name}.{method}"] = [[each.name, repr(each.default)] for each in parameters]
    return found


def test_every_method_takes_the_same_arguments(peers):
    program = f"import json, pymesos\n{inspect.getsource(signatures)}\nprint(json.dumps(signatures(pymesos)))"
    theirs = subprocess.check_output([sys.executable, "-c", program], env={"PYTHONPATH": str(peers)})
    assert signatures(mesos) == json.loads(theirs)
