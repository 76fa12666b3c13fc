"""Pausing tasks, and suspending, resuming and moving guests."""

import pytest
from msgspec.structs import replace

from orlop.control import apps, freezing, nodes, views
from orlop.model.errors import Conflict, NotFound
from orlop.model.guest import Asset, Guest
from orlop.model.spec import Mode, Mount, RestartPolicy
from orlop.simulation.agents import Behaviour
from orlop.simulation.world import new_node
from tests.control.harness import CHECKED, Cluster, service, with_image

DISK = (Mount("volume", "/data", "app_data"),)


def guest(name="vm", replicas=1, **fields):
    return service(name, replicas, **{"driver": "vm", "guest": Guest(Asset("a.img")), "cpu": 8, **fields})


class Guests(Cluster):
    """`stores` has a letter for each node: equal ones share a folder, and a dash has none."""

    def __init__(self, stores, *specs):
        super().__init__()
        for name, store in zip("abcd", stores, strict=False):
            facts = new_node(name, {"cpu": 8}, {}).facts
            self.add_node(name, facts=replace(facts, guest_store=store.strip("-")))
        if specs:
            self.up(*specs)

    def shown(self, name="vm"):
        found = views.task_views(self.state, [self.state.services[f"app/{name}"]])
        return [(task.state, task.node) for task in found]

    def message(self, name="vm"):
        return views.task_views(self.state, [self.state.services[f"app/{name}"]])[0].message

    def memory(self, name="vm"):
        ((task_id, node),) = self.running(name).items()
        return self.agents[node].runs[task_id].memory

    def order(self, command, state, node, name="vm"):
        self.do(command, "app", [name])
        self.reach(state, node, name)

    def reach(self, state, node, name="vm"):
        self.until(lambda: self.shown(name) == [(state, node)] and len(self.tasks(name)) == 1)

    def saved(self):
        return {key for agent in self.agents.values() for key in agent.driver.store.memories}


def test_a_paused_task_keeps_its_room_and_its_time_stands_still():
    cluster = Guests("-")
    cluster.submit(service("job", image="brief", cpu=8, mode=Mode.REPLICATED_JOB))
    cluster.reach("running", "a", "job")
    cluster.order(freezing.pause, "paused", "a", "job")
    cluster.submit(service("web", cpu=1))
    cluster.advance(100)
    assert cluster.shown("job") == [("paused", "a")] and cluster.shown("web") == [("pending", None)]
    cluster.order(freezing.unpause, "completed", "a", "job")


def test_a_pause_outlasts_restarts_of_the_server_the_agent_and_the_task_but_not_an_update():
    spec = service("web", health=CHECKED)
    cluster = Guests("-", spec)
    cluster.order(freezing.pause, "paused", "a", "web")
    cluster.restart_server()
    cluster.restart_agent("a")
    cluster.kill_task(cluster.tasks("web")[0].id)
    cluster.advance(30)
    view = cluster.up(spec)
    assert (view.state, view.ready, cluster.shown("web")) == ("paused", 0, [("paused", "a")])
    assert cluster.up(with_image(spec, "v2")).state == "ready"


def test_slots_are_paused_one_by_one_and_a_service_takes_those_that_are_left():
    cluster = Guests("-", service("web.v2", 3))
    cluster.do(freezing.pause, "app", ["web.v2.2"])
    cluster.advance(5)
    assert [state for state, _ in cluster.shown("web.v2")] == ["running", "paused", "running"]
    assert cluster.view("web.v2").state == "degraded"
    assert len(cluster.do(freezing.pause, "app", ["web.v2"])) == 2
    with pytest.raises(NotFound, match=r"no task web\.v2\.4"):
        cluster.do(freezing.pause, "app", ["web.v2.4"])


@pytest.mark.parametrize(
    ("first", "wait_s", "state", "allowed"),
    [
        (None, 0, "running", {"pause", "suspend"}),
        ("pause", 0, "pausing", set()),
        ("pause", 5, "paused", {"unpause"}),
        ("suspend", 0, "suspending", set()),
        ("suspend", 5, "suspended", {"resume"}),
    ],
)
def test_an_operation_from_the_wrong_state_is_refused_naming_the_state(first, wait_s, state, allowed):
    cluster = Guests("-", guest())
    if first:
        cluster.do(getattr(freezing, first), "app")
        cluster.advance(wait_s)
    for verb in {"pause", "unpause", "suspend", "resume"} - allowed:
        with pytest.raises(Conflict, match=rf"vm\.1 is {state}\b"):
            cluster.do(getattr(freezing, verb), "app", ["vm"])


def test_only_guests_that_are_not_jobs_can_be_suspended():
    cluster = Guests("-", service("web"))
    cluster.submit(guest("job", mode=Mode.REPLICATED_JOB))
    cluster.advance(5)
    with pytest.raises(Conflict, match="web is not a guest; job is a job"):
        cluster.do(freezing.suspend, "app")


def test_a_suspended_guest_frees_its_node_and_resumes_where_there_is_room():
    cluster = Guests("s-s", guest())
    memory = cluster.memory()
    cluster.order(freezing.suspend, "suspended", "a")
    assert cluster.up(service("web", cpu=8, target="a")).state == "ready"
    cluster.restart_server()
    cluster.power_off("a")
    cluster.advance(1)
    cluster.restart_agent("a")
    assert cluster.up(guest()).state == "suspended" and not cluster.running("vm")
    cluster.order(freezing.resume, "running", "c")
    assert cluster.memory() == memory and not cluster.saved()


def test_with_no_shared_folder_it_waits_for_its_own_node_which_cannot_be_removed():
    cluster = Guests("--", guest())
    cluster.order(freezing.suspend, "suspended", "a")
    cluster.change_node("a", availability="draining")
    cluster.do(freezing.resume, "app")
    cluster.advance(100)
    assert cluster.shown() == [("pending", None)] and "its memory is saved on a" in cluster.why("vm")
    with pytest.raises(Conflict, match=r"memory of the suspended guest vm\.1"):
        cluster.do(nodes.remove_node, "a")
    cluster.change_node("a", availability="active")
    cluster.reach("running", "a")


def test_memory_in_a_shared_folder_outlives_its_node():
    cluster = Guests("ss", guest())
    memory = cluster.memory()
    cluster.order(freezing.suspend, "suspended", "a")
    cluster.do(nodes.remove_node, "a")
    cluster.destroy("a")
    cluster.order(freezing.resume, "running", "b")
    assert cluster.memory() == memory


def test_a_failed_suspend_leaves_the_guest_running_and_may_be_tried_again():
    cluster = Guests("s")
    cluster.script = lambda task, spec: Behaviour(freeze_error="the disk is full")
    cluster.up(guest())
    memory = cluster.memory()
    for _ in range(2):
        cluster.do(freezing.suspend, "app")
        assert cluster.shown() == [("suspending", "a")]
        cluster.reach("running", "a")
        assert cluster.message() == "it could not suspend: the disk is full"
    assert cluster.memory() == memory and len(cluster.events("task-failed")) == 2


def test_a_failed_resume_leaves_it_suspended_and_the_next_goes_elsewhere():
    cluster = Guests("ss", guest())
    memory = cluster.memory()
    cluster.order(freezing.suspend, "suspended", "a")
    cluster.script = lambda task, spec: Behaviour(start_error="the CPU is too old")
    cluster.order(freezing.resume, "suspended", "a")
    assert cluster.message() == "it could not resume on a: the CPU is too old"
    cluster.advance(100)
    cluster.script = lambda task, spec: Behaviour()
    cluster.order(freezing.resume, "running", "b")
    assert cluster.memory() == memory


@pytest.mark.parametrize("stage", ["suspending", "suspended", "resuming"])
@pytest.mark.parametrize("change", ["down", "stop", "scale", "update"])
def test_what_ends_a_guest_leaves_no_saved_memory(stage, change):
    cluster = Guests("ss", guest())
    cluster.do(freezing.suspend, "app")
    if stage != "suspending":
        cluster.reach("suspended", "a")
    if stage == "resuming":
        cluster.do(freezing.resume, "app")
    if change == "down":
        cluster.do(apps.remove, "app")
    elif change == "stop":
        cluster.do(apps.stop, "app")
        cluster.advance(30)
        assert not cluster.saved()
        cluster.do(apps.start, "app")
    else:
        cluster.submit(guest(replicas=0) if change == "scale" else guest(image="v2"))
    cluster.advance(30)
    assert len(cluster.state.tasks) == len(cluster.running("vm")) == (change in ("update", "stop"))
    assert not cluster.saved()


@pytest.mark.parametrize("state", ["running", "paused"])
def test_a_drain_takes_the_memory_along(state):
    cluster = Guests("s-s", guest(health=CHECKED))
    memory = cluster.memory()
    if state == "paused":
        cluster.order(freezing.pause, "paused", "a")
    cluster.change_node("a", availability="draining")
    cluster.reach(state, "c")
    assert cluster.memory() == memory and not cluster.saved()


def test_a_drain_moves_one_guest_at_a_time():
    cluster = Guests("ss", guest(replicas=3, cpu=1, target="a", target_fallback=True))
    counts = cluster.track(lambda: len(cluster.running("vm")))
    cluster.change_node("a", availability="draining")
    cluster.until(lambda: cluster.spread("vm") == {"b": 3})
    assert min(counts) == 2


def test_a_drain_suspends_nothing_until_there_is_room_to_resume_it():
    cluster = Guests("ss", guest(), service("web", cpu=8, target="b"))
    memory = cluster.memory()
    cluster.change_node("a", availability="draining")
    cluster.advance(100)
    assert cluster.spread("vm") == {"a": 1}
    cluster.do(apps.remove, "app", ["web"])
    cluster.reach("running", "b")
    assert cluster.memory() == memory


def test_a_drain_whose_suspend_fails_says_so_and_tries_again_in_a_while():
    cluster = Guests("ss")
    cluster.script = lambda task, spec: Behaviour(freeze_error="the disk is full")
    cluster.up(guest())
    memory = cluster.memory()
    cluster.change_node("a", availability="draining")
    cluster.advance(90)
    assert len(cluster.events("task-failed")) == 2
    assert "the disk is full" in views.drain_view(cluster.state, cluster.state.nodes["a"]).stuck["app/vm"]
    (run,) = cluster.agents["a"].runs.values()
    run.behaviour = Behaviour()
    cluster.reach("running", "b")
    assert cluster.memory() == memory


@pytest.mark.parametrize("restarts", ["any", "no"])
def test_a_guest_that_dies_as_a_drain_suspends_it_boots_afresh_elsewhere(restarts):
    cluster = Guests("ss", guest(restart=RestartPolicy(restarts)))
    cluster.script = lambda task, spec: Behaviour(start_error="broken" * (task.id == first.id))
    (first,) = cluster.tasks("vm")
    cluster.change_node("a", availability="draining")
    cluster.kill_task(first.id)
    cluster.reach("running", "b")


def test_with_no_folder_in_common_a_drain_boots_it_afresh_and_a_local_disk_keeps_it():
    cluster = Guests("st", guest(cpu=1, target="a", target_fallback=True))
    cluster.up(guest("db", cpu=1, mounts=DISK, target="a", target_fallback=True))
    memory = cluster.memory()
    cluster.change_node("a", availability="draining")
    cluster.reach("running", "b")
    assert cluster.memory() != memory and cluster.shown("db") == [("running", "a")]


def test_a_guest_on_a_lost_node_is_not_started_a_second_time():
    cluster = Guests("ss", guest())
    cluster.cut_off("a")
    cluster.advance(200)
    assert cluster.spread("vm") == {"a": 1} and "must never run twice" in cluster.why("vm")


def test_a_resume_on_a_node_that_dies_goes_back_to_suspended_on_the_operators_word():
    cluster = Guests("ss", guest())
    cluster.order(freezing.suspend, "suspended", "a")
    cluster.change_node("a", availability="cordoned")
    cluster.do(freezing.resume, "app")
    cluster.power_off("b")
    cluster.until(lambda: cluster.shown() == [("lost", "b")])
    cluster.do(nodes.remove_node, "b")
    cluster.reach("suspended", "a")
    assert cluster.saved()


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([guest(replicas=2, mounts=DISK)], "would attach the disk app_data more than once"),
        ([guest(mounts=DISK), guest("other", mounts=DISK)], "attached to both app/vm and app/other"),
        ([guest(mounts=DISK), service("web", mounts=DISK)], "is a disk of the guest app/vm"),
        ([guest(mode=Mode.GLOBAL, mounts=(replace(DISK[0], shared=True),))], "more than once"),
    ],
)
def test_a_disk_is_never_attached_twice(specs, cause):
    with pytest.raises(Conflict, match=cause):
        Guests("--").submit(*specs)


def test_that_holds_for_scaling_and_between_apps_but_not_for_readers_or_a_disk_each():
    cluster = Guests("--", guest(cpu=1, mounts=DISK))
    with pytest.raises(Conflict, match="more than once"):
        cluster.do(apps.scale, "app", {"vm": 2})
    with pytest.raises(Conflict, match="attached to both"):
        cluster.submit(guest(mounts=DISK), app="other")
    for mount in (Mount("volume", "/d", "one", read_only=True), Mount("volume", "/d", "d{{.Task.Slot}}")):
        assert cluster.up(guest("many", 2, cpu=1, mounts=(mount,))).ready == 2
