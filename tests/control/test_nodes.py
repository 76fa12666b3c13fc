"""Silence, drains, and a server whose store is not what it was."""

import copy

import pytest
from msgspec.structs import replace

from orlop.control import apps, nodes, views
from orlop.control.reports import apply_report
from orlop.model.errors import Conflict, Unavailable
from orlop.model.records import Cluster as ClusterRecord
from orlop.model.spec import Mode, Mount, UpdatePolicy
from orlop.model.status import TaskState, TaskStatus
from orlop.model.wire import Orders, Report
from tests.control.harness import CHECKED, Cluster, service

DATA = (Mount("volume", "/data", "app_data"),)


def states(cluster):
    return {node.id: node.state.value for node in cluster.state.nodes.values()}


def test_a_silent_node_is_suspect_then_lost_and_its_old_tasks_stop_when_it_returns():
    cluster = Cluster(3)
    cluster.up(service("web", 3))
    cluster.cut_off("c")
    cluster.advance(8)
    assert states(cluster)["c"] == "suspect" and len(cluster.running("web")) == 3
    cluster.advance(12)
    assert states(cluster)["c"] == "lost"
    assert cluster.view("web").ready == 3 and len(cluster.running("web")) == 4
    assert len(views.task_views(cluster.state, cluster.state.services.values())) == 3
    cluster.connect("c")
    cluster.advance(5)
    assert states(cluster)["c"] == "ready"
    assert "c" not in cluster.spread("web") and len(cluster.tasks("web")) == 3


def test_tasks_forgotten_during_a_long_absence_are_stopped_too():
    cluster = Cluster(2)
    cluster.up(service("web", 2))
    cluster.cut_off("b")
    cluster.advance(20)
    cluster.now += 90_000
    cluster.advance(1)
    assert len(cluster.tasks("web")) == 2 and cluster.spread("web") == {"a": 2, "b": 1}
    cluster.connect("b")
    cluster.until(lambda: cluster.spread("web") == {"a": 2})


def test_when_most_nodes_fall_silent_they_are_given_up_late_and_slowly():
    cluster = Cluster(5)
    cluster.up(service("web", 5))
    for name in "cde":
        cluster.cut_off(name)
    cluster.advance(55)
    assert "lost" not in states(cluster).values()
    cluster.until(lambda: "lost" in states(cluster).values(), limit_s=10)
    cluster.advance(3)
    assert list(states(cluster).values()).count("lost") == 1
    cluster.advance(15)
    assert list(states(cluster).values()).count("lost") == 3


def test_a_new_server_waits_long_only_for_nodes_that_it_has_not_heard():
    cluster = Cluster(5)
    cluster.cut_off("a")
    cluster.restart_server()
    cluster.advance(1)
    cluster.cut_off("b")
    cluster.advance(20)
    assert (states(cluster)["a"], states(cluster)["b"]) == ("suspect", "lost")
    cluster.advance(45)
    assert states(cluster)["a"] == "lost"


@pytest.mark.parametrize("jump_s", [3600, -3600])
def test_a_jump_of_the_clock_loses_no_node(jump_s):
    cluster = Cluster(2)
    cluster.now += jump_s
    cluster.write(lambda state: None)
    assert set(states(cluster).values()) == {"ready"}


def test_work_that_must_never_run_twice_waits_for_the_operators_word():
    cluster = Cluster(2)
    cluster.up(service("ledger", never_twice=True))
    (home,) = cluster.spread("ledger")
    cluster.power_off(home)
    cluster.advance(600)
    assert not cluster.running("ledger")
    assert f"orlop node rm {home}" in cluster.why("ledger")
    cluster.do(nodes.remove_node, home)
    cluster.until(lambda: cluster.running("ledger"), limit_s=5)


def test_down_and_up_do_not_get_round_never_twice():
    cluster = Cluster(2)
    cluster.up(service("ledger", never_twice=True))
    (home,) = cluster.spread("ledger")
    cluster.cut_off(home)
    cluster.advance(20)
    assert "is lost" in cluster.do(apps.remove, "app").notes[0]
    cluster.submit(service("ledger", never_twice=True))
    counts = cluster.track(lambda: len(cluster.running("ledger")))
    cluster.advance(60)
    cluster.connect(home)
    cluster.until(lambda: cluster.view("ledger").state == "ready")
    assert max(counts) == 1


def test_a_node_that_reboots_brings_its_tasks_back_with_no_server():
    cluster = Cluster(1)
    cluster.up(service("web", 2))
    before = cluster.running("web")
    cluster.power_off("a")
    cluster.restart_agent("a", connected=False)
    cluster.advance(2)
    assert cluster.running("web") == before


def test_restarts_of_the_server_and_an_agent_restart_no_task():
    cluster = Cluster(2)
    cluster.up(service("web", 4, health=CHECKED))
    before = cluster.tasks("web")
    cluster.restart_server()
    cluster.restart_agent("a")
    cluster.advance(100)
    assert cluster.tasks("web") == before


def test_a_node_whose_engine_is_gone_has_its_containers_replaced():
    cluster = Cluster(2)
    cluster.up(service("web", 2))
    facts = replace(cluster.state.nodes["b"].facts, drivers=("process",), missing_drivers={"docker": "gone"})
    cluster.cut_off("b")
    cluster.do(apply_report, "b", Report(facts=facts))
    cluster.advance(4)
    assert cluster.spread("web")["a"] == 2


def test_a_server_on_an_empty_store_stops_nothing_and_reports_the_strangers():
    cluster = Cluster(1)
    cluster.up(service("web", 2))
    before, agent = cluster.running("web"), cluster.agents["a"]
    for table in cluster.store.values():
        table.clear()
    cluster.restart_server()
    cluster.add_node("a")
    cluster.agents["a"] = agent
    cluster.connect("a")
    cluster.advance(100)
    assert cluster.running("web") == before
    assert {stranger.id for stranger in cluster.state.nodes["a"].strangers} == before.keys()


def test_a_server_on_an_old_copy_of_its_store_keeps_the_tasks_that_the_copy_lacks():
    cluster = Cluster(1)
    cluster.up(service("old"))
    backup = copy.deepcopy(cluster.store), cluster.control.sequence, cluster.control.epoch
    cluster.up(service("new"), app="new")
    cluster.store, cluster._sequence, cluster._epoch = backup
    cluster.restart_server()
    cluster.advance(100)
    assert cluster.running("new", "new") and cluster.view("old").state == "ready"
    assert [stranger.service for stranger in cluster.state.nodes["a"].strangers] == ["new"]
    (stored,) = backup[0][ClusterRecord].values()
    assert stored.incarnation == cluster.agents["a"].supervisor.memory.fence.incarnation


def test_an_agent_refuses_the_orders_of_an_earlier_epoch():
    cluster = Cluster(1)
    cluster.up(service("web"))
    deposed = replace(cluster.control.fence, sequence=10**6)
    cluster.restart_server()
    with pytest.raises(Conflict, match="older"):
        cluster.agents["a"].supervisor.obey(Orders(deposed, whole=True), cluster.now)
    cluster.advance(5)
    assert cluster.running("web")


def test_late_reports_and_other_nodes_reports_change_nothing():
    cluster = Cluster(2)
    cluster.up(service("web", target="a"))
    (task,) = cluster.tasks("web")
    cluster.do(apply_report, "a", Report({task.id: TaskStatus(TaskState.PREPARING, serial=99)}, (task.id,)))
    cluster.do(apply_report, "b", Report({task.id: TaskStatus(TaskState.FAILED, attempt=5)}))
    assert cluster.tasks("web") == [task]


def test_a_plan_that_fails_to_commit_is_undone():
    cluster = Cluster(1, cpu=4)
    cluster.up(service("web", cpu=2))
    before = dict(cluster.state.tasks), dict(cluster.state.services), dict(cluster.state.occupancy.claims)
    cluster.commits_fail = True
    with pytest.raises(Unavailable):
        cluster.submit(service("big", cpu=2), app="big")
    assert (cluster.state.tasks, cluster.state.services, cluster.state.occupancy.claims) == before
    cluster.commits_fail = False
    assert cluster.up(service("other", cpu=2), app="other").state == "ready"


def test_a_loss_that_could_not_be_committed_is_committed_later():
    cluster = Cluster(2)
    cluster.up(service("web", 2))
    cluster.commits_fail = True
    cluster.power_off("b")
    cluster.advance(30)
    assert states(cluster)["b"] == "ready"
    cluster.commits_fail = False
    cluster.until(lambda: cluster.spread("web") == {"a": 2}, limit_s=5)


def drained(cluster, name):
    return views.drain_view(cluster.state, cluster.state.nodes[name])


def test_a_drain_starts_first_keeps_the_budget_and_takes_global_tasks_last():
    cluster = Cluster(2)
    cluster.up(service("web", 8, health=CHECKED, update=UpdatePolicy(2)), service("logs", mode=Mode.GLOBAL))
    ready, running = (
        cluster.track(lambda: cluster.ready("web")),
        cluster.track(lambda: len(cluster.running("web"))),
    )
    unlogged = cluster.track(lambda: "a" in cluster.spread("web") and "a" not in cluster.spread("logs"))
    cluster.change_node("a", availability="draining")
    cluster.until(lambda: not drained(cluster, "a").moving)
    assert (cluster.spread("web"), cluster.spread("logs")) == ({"b": 8}, {"b": 1})
    assert (min(ready), max(running), any(unlogged)) == (8, 10, False)


def test_a_drain_waits_for_jobs_and_stops_pinned_tasks_only_when_told():
    cluster = Cluster(1)
    cluster.up(service("db", mounts=DATA), service("job", image="long", mode=Mode.REPLICATED_JOB))
    cluster.add_node("b", {"cpu": 8})
    cluster.change_node("a", availability="draining")
    cluster.advance(50)
    assert [
        [task.service for task in group]
        for group in (drained(cluster, "a").jobs, drained(cluster, "a").pinned)
    ] == [["job"], ["db"]]
    cluster.advance(60)
    assert cluster.view("job").state == "completed" and cluster.spread("db") == {"a": 1}

    cluster.change_node("a", availability="draining", stop_pinned=True)
    cluster.advance(10)
    assert not cluster.running("db") and "app_data" in cluster.why("db")
    cluster.change_node("a", availability="active")
    cluster.until(lambda: cluster.spread("db") == {"a": 1}, limit_s=5)


def test_a_drain_with_nowhere_to_go_stops_nothing_and_can_be_called_off():
    cluster = Cluster(1)
    cluster.up(service("web", 2))
    before = cluster.running("web")
    cluster.change_node("a", availability="draining")
    cluster.advance(60)
    assert "draining" in drained(cluster, "a").stuck["app/web"]
    cluster.change_node("a", availability="active")
    cluster.advance(10)
    assert cluster.running("web") == before and len(cluster.tasks("web")) == 2


def test_cordon_and_reserve_move_nothing_and_keep_new_work_off():
    cluster = Cluster(3)
    cluster.up(service("web", 3, constraints=("node.role == worker",)))
    before = cluster.running("web")
    cluster.change_node("a", availability="cordoned")
    cluster.change_node("b", reserved_for=("someone",))
    cluster.do(apps.scale, "app", {"web": 5})
    cluster.advance(10)
    assert before.keys() <= cluster.running("web").keys()
    assert cluster.spread("web") == {"a": 1, "b": 1, "c": 3}


def test_a_node_is_removed_only_when_that_loses_nothing():
    cluster = Cluster(2)
    cluster.up(service("web", target="a"), service("db", mounts=DATA, target="b"))
    with pytest.raises(Conflict, match="runs 1 task"):
        cluster.do(nodes.remove_node, "a")
    cluster.do(apps.remove, "app")
    cluster.advance(5)
    with pytest.raises(Conflict, match="holds data: app_data"):
        cluster.do(nodes.remove_node, "b")
    cluster.do(nodes.remove_node, "a")
    assert list(cluster.state.nodes) == ["b"] and len(cluster.state.tokens) == 1
