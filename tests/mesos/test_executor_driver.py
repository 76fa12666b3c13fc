import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from orlop.mesos import Executor, MesosError, MesosExecutorDriver
from orlop.mesos.utils import parse_duration
from tests.local.harness import is_alive
from tests.mesos.recorder import Listener, event, named
from tests.support import until

TASK = {"task_id": named("t"), "name": "t"}
GREETING = event(
    "SUBSCRIBED",
    executor_info={"executor_id": named("E")},
    framework_info={"id": named("F")},
    agent_info={"hostname": "a"},
)


def environment(agent):
    return {"MESOS_AGENT_ENDPOINT": agent.address, "MESOS_FRAMEWORK_ID": "F", "MESOS_EXECUTOR_ID": "E"}


@pytest.fixture
def agent(master):
    master.greeting = GREETING
    return master


@pytest.fixture
def execute(agent, monkeypatch, short_pauses):
    """MESOS_LOCAL keeps the driver from killing this process group."""
    drivers = []

    def start_driver(deeds=None, **variables):
        for name, value in (environment(agent) | {"MESOS_LOCAL": "1"} | variables).items():
            monkeypatch.setenv(name, value)
        drivers.append(MesosExecutorDriver(Listener(**deeds or {})))
        drivers[0].start()
        drivers[0].executor.wait_for("registered")
        return drivers[0]

    yield start_driver
    drivers[0].stop()
    with suppress(MesosError):
        drivers[0].join()


def test_what_the_agent_has_not_acknowledged_is_told_again_on_the_next_subscription(execute, agent):
    late = {"task_id": named("t"), "state": "TASK_FINISHED"}
    driver = execute({"disconnected": lambda driver: driver.sendStatusUpdate(late)}, MESOS_CHECKPOINT="1")
    agent.send(event("LAUNCH", task=TASK), event("LAUNCH", task={"task_id": named("u")}))
    driver.executor.wait_for("launchTask", 2)
    status = {"task_id": named("t"), "state": "TASK_RUNNING"}
    driver.sendStatusUpdate(status)
    driver.sendStatusUpdate(status)
    first, second = (call["update"] for call in agent.of_type("UPDATE"))
    agent.send(event("ACKNOWLEDGED", task_id=named("t"), uuid=first["status"]["uuid"]), None)
    assert driver.executor.wait_for("reregistered") == ({"hostname": "a"},)
    told = agent.of_type("SUBSCRIBE")[1]["subscribe"]
    assert told["unacknowledged_tasks"] == [{"task_id": named("u")}]
    assert told["unacknowledged_updates"][0] == second
    assert [update["status"]["state"] for update in told["unacknowledged_updates"][1:]] == ["TASK_FINISHED"]
    assert len(agent.of_type("UPDATE")) == 2


def test_without_checkpointing_it_shuts_down_with_its_agent(execute, agent):
    driver = execute(MESOS_CHECKPOINT="0")
    agent.send(None)
    driver.join()
    assert driver.executor.names() == ["registered", "disconnected", "shutdown"]


def test_one_failed_call_is_not_the_loss_of_the_agent(execute, agent):
    agent.answers["UPDATE"] = [None]
    driver = execute(MESOS_CHECKPOINT="0")
    driver.sendStatusUpdate({"task_id": named("t"), "state": "TASK_RUNNING"})
    assert len(agent.wait_for("SUBSCRIBE", 2)["subscribe"]["unacknowledged_updates"]) == 1
    driver.executor.wait_for("reregistered")
    assert "shutdown" not in driver.executor.names()


def test_with_checkpointing_it_waits_only_for_the_recovery_time_out(execute, agent):
    driver = execute(MESOS_CHECKPOINT="1", MESOS_RECOVERY_TIMEOUT="100ms")
    agent.close()
    with pytest.raises(MesosError):
        driver.join()
    assert driver.executor.names() == ["registered", "disconnected", "shutdown"]


def test_bad_events_and_a_callback_that_raises_end_nothing(execute, agent):
    driver = execute({"launchTask": lambda *_: 1 / 0}, MESOS_EXECUTOR_AUTHENTICATION_TOKEN="jwt")
    agent.send(
        event("LAUNCH"), {"type": "NEW"}, event("LAUNCH", task=TASK), event("KILL", task_id=named("t"))
    )
    driver.executor.wait_for("killTask")
    assert (driver.connected, agent.headers[0]["Authorization"]) == (True, "Bearer jwt")


def test_after_shutdown_and_the_grace_period_its_process_group_is_killed(agent):
    program = """
import subprocess, time, orlop.mesos as m
class Stubborn(m.Executor):
    def shutdown(self, driver): time.sleep(600)
print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
m.MesosExecutorDriver(Stubborn()).run()"""
    variables = environment(agent) | {"MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": "50ms", "PATH": os.defpath}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, start_new_session=True) as process:
        child = int(process.stdout.readline())
        agent.wait_for("SUBSCRIBE")
        agent.send({"type": "SHUTDOWN"})
        assert process.wait() == -signal.SIGKILL
    until(lambda: not is_alive(child))


def test_outside_mesos_it_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("MESOS_FRAMEWORK_ID", raising=False)
    with pytest.raises(MesosError, match="MESOS_FRAMEWORK_ID is not set"):
        MesosExecutorDriver(Executor())


def test_durations():
    assert [parse_duration(text) for text in ("5secs", " 1.5mins", "250ms", "1weeks")] == [
        5,
        90,
        0.25,
        604_800,
    ]
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration("5s")
