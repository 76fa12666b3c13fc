"""The example against a master that does what a real one seldom will on demand."""

import runpy

import pytest

from orlop.mesos import MesosSchedulerDriver
from tests.mesos.harness import scalars
from tests.mesos.real import EXAMPLE
from tests.mesos.recorder import event, named

example = runpy.run_path(str(EXAMPLE))


@pytest.fixture
def queue(master, short_pauses):
    """Three commands of one CPU each."""
    driver = MesosSchedulerDriver(example["Queue"]("abc", {"cpus": 1, "mem": 32}), {}, master.address)
    driver.start()
    master.wait_for("SUBSCRIBE")
    yield driver
    driver.abort()
    driver.join()


def offer(name, agent, cpus, **fields):
    return {"id": named(name), "agent_id": named(agent), "resources": scalars(cpus=cpus, mem=999), **fields}


def launched(call):
    return call["accept"]["operations"][0]["launch"]["task_infos"]


def update(task, state):
    return event("UPDATE", status={"task_id": task["task_id"], "state": state})


def test_it_joins_an_agents_offers_declines_the_rest_and_then_wants_no_more(master, queue):
    containers_only = [{"name": "orlop.drivers", "type": "TEXT", "text": {"value": "docker"}}]
    offers = [
        offer("1", "x", 1.5),
        offer("2", "x", 1.5),
        offer("3", "y", 0.5),
        offer("4", "z", 9, attributes=containers_only),
    ]
    master.send(event("OFFERS", offers=offers), event("OFFERS", offers=[offer("late", "y", 8)]))
    master.wait_for("SUPPRESS", 2)
    assert master.types()[1:] == ["ACCEPT", "DECLINE", "DECLINE", "SUPPRESS", "DECLINE", "SUPPRESS"]
    assert master.calls[1]["accept"]["offer_ids"] == [named("1"), named("2")]
    assert [task["command"]["value"] for task in launched(master.calls[1])] == ["a", "b", "c"]


def test_it_runs_again_what_a_rescinded_offer_or_a_lost_agent_cost_it_and_nothing_else(master, queue, capsys):
    master.send(event("OFFERS", offers=[offer("1", "x", 1)]), event("RESCIND", offer_id=named("1")))
    (a,) = launched(master.wait_for("ACCEPT"))
    master.send(update(a, "TASK_LOST"), update(a, "TASK_LOST"), event("OFFERS", offers=[offer("2", "y", 9)]))
    a, b, c = launched(master.wait_for("ACCEPT", 2))
    master.send(update(a, "TASK_FINISHED"), event("FAILURE", agent_id=named("y")))
    asked = master.wait_for("RECONCILE")["reconcile"]["tasks"]
    assert [task["task_id"] for task in asked] == [b["task_id"], c["task_id"]]
    master.send(update(a, "TASK_LOST"), update(b, "TASK_FAILED"), update(c, "TASK_LOST"))
    master.send(event("OFFERS", offers=[offer("3", "x", 9)]))
    (c,) = launched(master.wait_for("ACCEPT", 3))
    master.wait_for("SUPPRESS", 2)

    master.send(None)
    master.wait_for("SUPPRESS", 3)
    assert master.types()[-3:] == ["SUBSCRIBE", "RECONCILE", "SUPPRESS"]
    master.send(update(c, "TASK_FINISHED"))
    master.wait_for("TEARDOWN")
    assert capsys.readouterr().out.split() == ["TASK_FINISHED", "a", "TASK_FAILED", "b", "TASK_FINISHED", "c"]
    assert len(master.of_type("REVIVE")) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_a_queue_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "queue").write_bytes("echo é\r\n\r\n# none\r\n  true  ".encode(encoding))
    assert example["read_commands"](tmp_path / "queue") == ["echo é", "true"]
