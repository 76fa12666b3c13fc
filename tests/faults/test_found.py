"""Bugs that the simulation found, each in the fewest steps that show it."""

import pytest
from msgspec.structs import replace

from orlop.control import apps, nodes, why
from orlop.control.directory import Directory
from orlop.control.dry_run import plan_deploy
from orlop.control.settings import Settings
from orlop.control.steering import why_stuck
from orlop.control.tasks import dismiss
from orlop.model.errors import Unavailable
from orlop.model.records import Setback, Token
from orlop.model.scaling import MachineSpec, Scaling
from orlop.model.spec import AppSpec, Mode, Port, RestartPolicy, Schedule, UpdatePolicy
from orlop.model.views import JoinRequest, PoolChange
from orlop.simulation.world import new_node
from tests.control.harness import CHECKED, Cluster, service, with_image


def refused(cluster, write):
    cluster.commits_fail = True
    with pytest.raises(Unavailable):
        write()
    cluster.commits_fail = False


@pytest.mark.parametrize("restarts", [False, True])
def test_tasks_stay_ready_when_the_clock_is_set_back(restarts):
    cluster = Cluster(2)
    cluster.up(service("web", 2))
    cluster.advance(5)
    cluster.now -= 86_400
    if restarts:
        cluster.restart_server()
    else:
        refused(cluster, lambda: cluster.write(lambda state: None))
    cluster.advance(1.5)
    assert cluster.ready("web") == 2


@pytest.mark.parametrize(("step_s", "runs"), [(90, 1), (86_400, 2)])
def test_a_schedule_follows_a_corrected_clock_but_repeats_no_run_after_a_small_step(step_s, runs):
    cluster = Cluster(1)
    cluster.up(service("job", image="brief", mode=Mode.REPLICATED_JOB, schedule=Schedule("* * * * *")))
    cluster.until(lambda: cluster.view("job").completed)
    cluster.now -= step_s
    cluster.write(lambda state: None)
    cluster.advance(60)
    assert len(cluster.events("scheduled")) == runs


def test_a_node_that_joins_and_is_never_heard_from_is_lost():
    cluster = Cluster(1)
    request = JoinRequest("mute", "0" * 64, new_node("mute", {"cpu": 8}, {}).facts)
    cluster.do(nodes.join, request, Token("", "join"), beside_server=False)
    cluster.up(service("web", 2))
    assert (cluster.state.nodes["mute"].state, cluster.spread("web")) == ("lost", {"a": 2})


@pytest.mark.parametrize("is_dry_run", [False, True])
def test_a_node_can_be_explained_right_after_a_deploy_was_undone(is_dry_run):
    cluster, spec = Cluster(1), service("huge", cpu=100)
    if is_dry_run:
        plan_deploy(cluster.state, apps.Sealed(AppSpec("app", (spec,))))
    else:
        refused(cluster, lambda: cluster.submit(spec))
    assert "huge" not in str(why.why_node(cluster.state, cluster.state.nodes["a"]))


def test_events_keep_their_order_when_a_commit_that_prunes_them_is_refused():
    cluster = Cluster(5, settings=Settings(kept_events=5))
    refused(cluster, lambda: cluster.change_node("a", availability="cordoned"))
    assert [event.node for event in cluster.state.events.values()] == list("abcde")


def test_a_drain_stops_no_second_task_for_a_revision_that_has_cost_the_service_its_first():
    cluster = Cluster(3)
    spec = service("solo", 2, never_twice=True, restart=RestartPolicy("no"))
    cluster.up(spec)
    assert cluster.up(with_image(spec, "absent")).state == "failed"
    survivor = cluster.running("solo")
    cluster.change_node(*survivor.values(), availability="draining")
    cluster.advance(60)
    assert cluster.running("solo") == survivor


def test_preempting_a_successor_does_not_give_its_budget_back():
    cluster = Cluster(2, cpu=1)
    spec = service("solo", 2, cpu=1, never_twice=True, preemptible=True, health=CHECKED)
    cluster.up(spec)
    cluster.submit(with_image(spec, "slow"))
    cluster.advance(5)
    (successor,) = (task for task in cluster.tasks("solo") if task.replaces)
    cluster.submit(service("urgent", cpu=1, priority=9, target=successor.node))
    cluster.advance(10)
    assert (cluster.images("solo"), cluster.images("urgent")) == (["v1"], ["v1"])


def test_nodes_hear_that_a_task_is_ready_even_if_it_is_outdated():
    cluster, spec = Cluster(2), service("web", 2, ports=(Port(80, 8080),))
    cluster.up(spec)
    assert cluster.up(with_image(spec, "absent")).state == "failed"
    cluster.write(lambda state: dismiss(state, cluster.tasks("web")[-1], "so that nothing else stirs"))
    cluster.advance(5)
    directory = Directory(cluster.state)
    cluster.on_commit.append(lambda plan: directory.follow(plan.changes))
    task_id = next(iter(cluster.running("web")))
    cluster.kill_task(task_id)
    cluster.advance(3)
    assert directory.whole("a")[task_id].rotation == "ready"


def test_the_autoscaler_goes_on_after_the_clock_is_set_back():
    cluster = Cluster()
    scaling = Scaling("fake", types=(MachineSpec("m", {"cpu": 1}),), idle_time_s=10)
    cluster.do(nodes.set_pool, "default", PoolChange(scaling=scaling), create=False)
    cluster.up(service("web", cpu=1))
    cluster.do(apps.remove, "app")
    cluster.advance(5)
    cluster.now -= 86_400
    cluster.write(lambda state: None)
    cluster.until(lambda: not cluster.provider.machines, 900)


def test_a_task_that_could_not_be_paused_is_updated_though_the_clock_is_set_back():
    cluster = Cluster(1)
    cluster.up(service("web"))
    (task,) = cluster.tasks("web")
    cluster.write(lambda state: state.put(replace(task, setback=Setback("it could not pause", state.now))))
    cluster.now -= 86_400
    cluster.up(service("web", image="v2"))
    assert cluster.images("web") == ["v2"]


def test_a_release_is_stuck_if_its_move_waits_behind_one_that_has_no_room():
    cluster = Cluster(2, cpu=1)
    cluster.up(service("web", 2, cpu=1))
    cluster.power_off("b")
    cluster.advance(600)
    (staying,) = [task for task in cluster.tasks("web") if task.node == "a"]
    assert "which has found no room" in why_stuck(cluster.state, staying)


def test_scaling_down_gives_up_the_slots_whose_successors_have_failed():
    cluster = Cluster(6, cpu=1)
    spec = service("web", 3, cpu=1, restart=RestartPolicy("no"), update=UpdatePolicy(parallelism=0))
    cluster.up(spec)
    assert cluster.up(with_image(spec, "absent")).state == "failed"
    cluster.do(apps.scale, "app", {"web": 1})
    cluster.advance(30)
    assert len(cluster.running("web")) == 1
