import json

import pytest
from kazoo.client import KazooClient

from orlop.mesos.detector import CHILD
from tests.lab.zookeeper import Ensemble
from tests.local.harness import is_alive
from tests.mesos.real import PROGRAMS, Site, launching, shell_task
from tests.mesos.recorder import named
from tests.support import until

pytestmark = pytest.mark.zookeeper


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    with Ensemble(tmp_path_factory.mktemp("zookeeper")) as ensemble:
        yield ensemble


@pytest.fixture
def zookeeper(ensemble):
    client = KazooClient(ensemble.hosts)
    client.start(60)
    yield client
    client.stop()
    client.close()


def test_the_driver_follows_the_lowest_json_entry_and_waits_while_there_is_none(
    ensemble, zookeeper, new_master, start
):
    def enter(name, content):
        return zookeeper.create(f"/masters/{name}", content, sequence=name[-1] == "_", makepath=True)

    def contend(master, field):
        return enter(CHILD, json.dumps({"address": {field: "127.0.0.1", "port": master.port}}).encode())

    first, second = new_master(), new_master()
    driver = start(ensemble.url("/masters").replace("zk://", "zoo://"))  # The path is not there yet.
    enter("log_replicas", b"")
    enter("info_", b"\x0a\xff")
    entries = [enter(CHILD, b"not JSON"), contend(first, "ip"), contend(second, "hostname")]
    zookeeper.delete(entries[0])
    assert driver.sched.wait_for("registered")[1]["port"] == first.port

    zookeeper.delete(entries[1])
    assert driver.sched.wait_for("reregistered")[0]["port"] == second.port
    until(lambda: not first.open_streams)

    zookeeper.delete(entries[2])
    until(lambda: not driver.connected and not second.open_streams)
    driver.killTask(named("t"))
    contend(first, "ip")
    assert first.wait_for("KILL")["framework_id"] == named("F")
    assert first.types() + second.types() == ["SUBSCRIBE", "SUBSCRIBE", "KILL", "SUBSCRIBE"]


def test_an_outage_of_zookeeper_costs_no_subscription_and_changes_are_seen_after_it(
    ensemble, new_master, start
):
    def lead(master):
        client = KazooClient(ensemble.hosts)
        client.start(60)
        client.ensure_path("/outage")
        before = client.get_children("/outage")
        entry = {"address": {"ip": "127.0.0.1", "port": master.port}}
        client.create(f"/outage/{CHILD}", json.dumps(entry).encode(), sequence=True)
        for child in before:
            client.delete(f"/outage/{child}")
        client.stop()
        client.close()

    first, second = new_master(), new_master()
    lead(first)
    driver = start(ensemble.url("/outage"))
    driver.sched.wait_for("registered")
    (member,) = ensemble.members
    member.kill()
    member.start()
    ensemble.wait()
    assert driver.sched.names() == ["registered"]
    lead(second)
    assert driver.sched.wait_for("reregistered")[0]["port"] == second.port


def test_frameworks_follow_orlops_failover_and_keep_their_tasks(peers, ensemble, start):
    """One finds the leader in ZooKeeper. The other knows only the standby, which sends it on."""
    flags = ["--store", ensemble.url("/orlop"), "--mesos-zookeeper", ensemble.url("/mesos")]
    with Site() as site:
        leader = site.add_server(*flags)
        standby = site.add_server(*flags, "--join-file", leader.directory / "admin.token")
        site.open_up(leader, ["a"])
        drivers = []
        for name, uri in (("by-zookeeper", ensemble.url("/mesos")), ("by-redirect", standby.mesos)):
            deeds = launching([shell_task("t", "exec sleep 600")])
            deeds["reregistered"] = lambda driver, _: driver.reconcileTasks([])
            drivers.append(start(uri, {"name": name, "user": ""}, deeds, principal="ann", secret=site.token))
            drivers[-1].sched.wait_for("statusUpdate")
        assert [driver.master for driver in drivers] == [leader.mesos] * 2
        before = {task.id: task.pid for task in site.client.tasks()}

        leader.kill()
        for driver in drivers:
            until(lambda d=driver: any("REASON_RECONCILIATION" in str(each) for each in d.sched.heard))
            assert driver.master == standby.mesos
            assert {heard[1]["state"] for heard in driver.sched.heard if heard[0] == "statusUpdate"} == {
                "TASK_RUNNING"
            }
        assert len(before) == 2 and all(map(is_alive, before.values()))

        for driver in drivers:
            driver.stop()
            driver.join()
        until(lambda: not any(map(is_alive, before.values())), "the new leader to stop the tasks")

        path = site.write("tasks.json", json.dumps([shell_task("t", "true")]))
        for client in ("pymesos", "avmesos"):
            arguments = PROGRAMS / f"on_{client}.py", ensemble.url("/mesos"), "ann", site.token, path
            output = site.python(*arguments, PYTHONPATH=peers).communicate()[0]
            assert json.loads(output)["t"][0] == "TASK_FINISHED"
