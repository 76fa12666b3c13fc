"""Which calls are made, and when, on a fake clock."""

import pytest
from msgspec.structs import replace

from orlop.control import apps, hooks, nodes, views, why
from orlop.control.dry_run import plan_deploy
from orlop.model.errors import Conflict, Invalid, NotFound
from orlop.model.hooks import HookSpec
from orlop.model.network import NetworkFacts
from orlop.model.records import Content, TaskHook
from orlop.model.spec import AppSpec, Limits, Mode, Network, Port, RestartPolicy, UpdatePolicy
from orlop.model.views import PoolChange
from orlop.simulation.world import new_node
from tests.control.harness import Cluster, service, with_image


class Hooked(Cluster):
    def __init__(self, count=2, *names):
        self.calls, self.started_at = [], []
        self.outcome = lambda call: (0.2, "")
        super().__init__(count)
        self.hook_script = self._note
        for name in names:
            self.set_hook(name)

    def _note(self, call):
        self.calls.append(call)
        self.started_at.append(self.now)
        return self.outcome(call)

    def set_hook(self, name, **fields):
        self.do(hooks.set_hook, TaskHook(name, HookSpec(("true",), **fields), Content("", b"")))

    def told(self, slot=None):
        return [f"{c.step.event} {c.step.hook}" for c in self.calls if slot in (None, c.run.task.slot)]

    def down(self):
        self.do(apps.remove, "app")
        self.until(lambda: not self.state.services)
        assert not self.state.hook_runs

    def fail(self, event, hook=None, slot=None, duration_s=0.2):
        def outcome(call):
            fails = call.step.event == event and hook in (None, call.step.hook)
            return (duration_s, "boom") if fails and slot in (None, call.run.task.slot) else (0.2, "")

        self.outcome = outcome

    def mend(self):
        self.outcome = lambda call: (0.2, "")


def test_create_calls_go_by_order_then_name_and_destroy_calls_in_reverse():
    cluster = Hooked(2, "b", "a")
    cluster.set_hook("z", order=1)
    cluster.up(service("web"))
    cluster.down()
    assert cluster.told() == ["create z", "create a", "create b", "destroy b", "destroy a", "destroy z"]
    assert len({call.step.key for call in cluster.calls}) == 6


def test_an_agent_hears_of_a_task_only_after_its_last_create_call_even_if_it_connects_anew():
    cluster = Hooked(1, "slow")
    cluster.outcome = lambda call: (8, "")
    cluster.submit(service("web"))
    cluster.advance(3)
    cluster.restart_agent("a")
    cluster.advance(3)
    assert not cluster.agents["a"].supervisor.tasks
    assert "web.1 waits for the create call of the hook slow" in cluster.why("web")
    cluster.until(lambda: cluster.running("web"))


def test_the_destroy_call_waits_until_the_task_has_stopped():
    cluster = Hooked(1, "h")
    cluster.up(service("web"))
    cluster.outcome = lambda call: (0.2, "still runs" if cluster.running("web") else "")
    cluster.down()
    assert cluster.told() == ["create h", "destroy h"]


def test_a_failing_hook_holds_up_only_its_task_and_why_shows_it():
    cluster = Hooked(2, "h")
    cluster.fail("create", slot=2)
    cluster.submit(service("web", 3), service("db"))
    cluster.advance(200)
    assert (cluster.ready("web"), cluster.view("db").state) == (2, "ready")
    assert cluster.view("web").state == "waiting"
    assert "the create call of the hook h has failed 9 times for web.2: boom" in cluster.why("web")
    (held,) = (task for task in cluster.tasks("web") if task.slot == 2)
    assert "boom" in why.why_task(cluster.state, held).summary
    assert len(cluster.events("hook-failed")) == 1
    assert len({call.step.key for call in cluster.calls if call.run.task.id == held.id}) == 1
    cluster.mend()
    cluster.set_hook("h", timeout_s=5)
    cluster.until(lambda: cluster.view("web").state == "ready", 3)


def test_a_hook_that_hangs_for_many_tasks_leaves_turns_for_others():
    cluster = Hooked(2, "h")
    cluster.outcome = lambda call: (10, "timed out") if call.run.task.service == "bad" else (0.2, "")
    cluster.submit(service("bad", 60), app="other")
    cluster.advance(15)
    cluster.submit(service("web", 3))
    cluster.until(lambda: cluster.view("web").state == "ready", 3)


def test_a_task_that_never_started_gets_destroy_calls_from_just_the_hooks_that_it_reached():
    cluster = Hooked(2, "a", "b", "c")
    cluster.fail("create", "b")
    cluster.submit(service("web"))
    cluster.advance(1)
    cluster.down()
    assert cluster.told() == ["create a", "create b", "destroy b", "destroy a"]


def test_a_task_that_is_removed_in_mid_call_is_destroyed_only_once_that_call_is_over():
    cluster = Hooked(2, "h")
    cluster.outcome = lambda call: (9, "")
    cluster.submit(service("web"))
    cluster.advance(1)
    cluster.down()
    assert cluster.told() == ["create h", "destroy h"]
    assert cluster.started_at[1] >= cluster.started_at[0] + 9


def test_restarts_on_its_node_call_no_hook_and_a_task_that_gives_up_is_destroyed():
    cluster = Hooked(2, "h")
    cluster.submit(service("web", image="absent", restart=RestartPolicy(max_attempts=19)))
    cluster.until(lambda: cluster.tasks("web")[0].finished and not cluster.state.hook_runs, 900)
    assert cluster.tasks("web")[0].status.failures == 20
    assert cluster.told() == ["create h", "destroy h"]


def test_a_job_is_destroyed_when_it_completes():
    cluster = Hooked(2, "h")
    cluster.up(service("job", image="brief", mode=Mode.REPLICATED_JOB, restart=RestartPolicy("no")))
    assert cluster.told() == ["create h"]
    cluster.advance(10)
    assert cluster.told() == ["create h", "destroy h"]


def test_after_a_crash_the_call_is_repeated_under_its_key_and_destroy_outwaits_the_lost_one():
    cluster = Hooked(2, "h")
    cluster.outcome = lambda call: (5, "")
    cluster.submit(service("web"))
    cluster.advance(1)
    cluster.mend()
    cluster.restart_server()
    restarted_at = cluster.now
    cluster.advance(2)
    cluster.down()
    assert cluster.told() == ["create h", "create h", "destroy h"]
    assert cluster.calls[0].step.key == cluster.calls[1].step.key
    assert cluster.started_at[2] > restarted_at + 10


def test_no_call_is_made_before_it_is_stored_and_none_again_because_its_outcome_was_not():
    cluster = Hooked(2, "a", "b")
    cluster.submit(service("web"))
    cluster.commits_fail = True
    cluster.advance(30)
    assert cluster.told() == ["create a"]
    cluster.commits_fail = False
    cluster.until(lambda: cluster.running("web"))
    assert cluster.told() == ["create a", "create b"]


def test_a_dry_run_calls_no_hook():

    cluster = Hooked(2, "h")
    changes = cluster.do(plan_deploy, apps.Sealed(AppSpec("app", (service("web"),))))
    cluster.advance(5)
    assert ([step.action for step in changes.steps], cluster.calls) == (["start"], [])


def test_a_failing_destroy_call_keeps_its_service_in_sight_until_it_is_skipped():
    cluster = Hooked(2, "a", "b")
    cluster.up(service("web"))
    (task,) = cluster.tasks("web")
    with pytest.raises(Conflict, match="no hook is failing"):
        cluster.do(hooks.skip_call, task.id)
    cluster.fail("destroy", "b")
    cluster.do(apps.remove, "app")
    cluster.advance(20)
    assert (cluster.view("web").state, cluster.view("web").settled) == ("removing", False)
    assert "the destroy call of the hook b has failed" in cluster.view("web").message
    assert [failure.task for view in hooks.hook_views(cluster.state) for failure in view.failing] == [task.id]
    cluster.do(hooks.skip_call, task.id)
    cluster.until(lambda: not cluster.state.services, 2)
    assert cluster.told()[-1] == "destroy a"
    with pytest.raises(NotFound):
        cluster.do(hooks.skip_call, task.id)


def test_stop_first_gives_back_before_it_asks_again_but_a_failing_destroy_holds_up_no_successor():
    cluster = Hooked(2, "a", "b")
    spec = service("web", update=UpdatePolicy(order="stop-first"))
    cluster.up(spec)
    cluster.up(with_image(spec, "v2"))
    assert cluster.told()[2:] == ["destroy b", "destroy a", "create a", "create b"]
    cluster.fail("destroy")
    assert cluster.up(with_image(spec, "v3")).state == "ready"
    assert "the destroy call of the hook b has failed" in cluster.why("web")


def test_on_a_lost_node_a_replaced_task_is_destroyed_and_a_never_twice_one_is_not():
    cluster = Hooked(1, "h")
    cluster.up(service("web"), service("db", never_twice=True))
    cluster.add_node("b", {"cpu": 8})
    cluster.cut_off("a")
    cluster.advance(60)
    cluster.do(apps.remove, "app", ["db"])
    cluster.advance(60)

    def destroyed():
        return [call.run.task.service for call in cluster.calls if call.step.event == "destroy"]

    assert destroyed() == ["web"]
    cluster.do(nodes.remove_node, "a")
    cluster.advance(2)
    assert destroyed() == ["web", "db"]


def test_start_calls_are_for_those_who_ask_and_come_again_when_the_addresses_change():
    cluster = Hooked(1, "plain")
    cluster.set_hook("keen", after_start=True)
    cluster.up(service("web", ports=(Port(80),)), service("quiet"))
    for name in ("web", "quiet"):
        cluster.kill_task(cluster.tasks(name)[0].id)
    cluster.advance(5)
    starts = [call for call in cluster.calls if call.step.event == "start"]
    assert sorted((c.step.hook, c.run.task.service) for c in starts) == [
        ("keen", "quiet"),
        *[("keen", "web")] * 2,
    ]
    assert (
        list(starts[-1].run.task.ports) == views.task_view(cluster.state, cluster.tasks("web")[0]).addresses
    )
    assert len({call.step.key for call in starts}) == 3


def test_filters_and_the_time_of_setting_choose_a_hooks_tasks():
    cluster = Hooked(1)
    cluster.up(service("early"))
    cluster.do(nodes.set_pool, "gpu", PoolChange(), create=True)
    cluster.set_hook("ours", apps=("app",), pools=("default",), drivers=("docker",))
    for name, only in {
        "app": {"apps": ("x",)},
        "pool": {"pools": ("gpu",)},
        "driver": {"drivers": ("process",)},
    }.items():
        cluster.set_hook(name, **only)
    cluster.up(service("web"))
    cluster.down()
    assert [(c.step.hook, c.run.task.service) for c in cluster.calls] == [("ours", "web")] * 2
    with pytest.raises(NotFound, match="no pool"):
        cluster.set_hook("lost", pools=("nowhere",))


@pytest.mark.parametrize("force", [False, True])
def test_a_removed_hook_lets_waiting_tasks_go_and_is_still_owed_its_destroy_calls(force):
    cluster = Hooked(2, "h")
    cluster.fail("create", slot=2)
    cluster.submit(service("web", 2))
    cluster.advance(0.5)
    assert cluster.do(hooks.remove_hook, "h", force=force) == (0 if force else 2)
    cluster.up(service("web", 3))
    cluster.down()
    assert cluster.told() == ["create h"] * 2 + ([] if force else ["destroy h"] * 2)
    assert not cluster.state.hooks


def pool(cluster, name, **ceiling):
    cluster.do(nodes.set_pool, name, PoolChange(ceiling=ceiling), create=name not in cluster.state.pools)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cpu": 2.001}, "cpu of 2.001, and the pool default allows a task 2"),
        ({"limits": Limits(cpu=3)}, "cpu of 3"),
        ({"limits": Limits(memory_bytes=2**31)}, "memory of 2 GiB, and the pool default allows a task 1 GiB"),
        ({"reservations": {"memory": 2**30 + 1}}, "memory of"),
    ],
)
def test_a_task_above_the_ceiling_is_refused_on_submission_and_one_at_it_is_not(fields, cause):
    cluster = Cluster(1)
    pool(cluster, "default", cpu=2, memory=2**30)
    with pytest.raises(Conflict, match=f"service web asks for {cause}"):
        cluster.submit(service("web", **fields))
    assert not cluster.state.services
    assert cluster.up(service("web", cpu=2, limits=Limits(2, 2**30))).state == "ready"


def test_a_large_task_uses_only_the_pools_that_allow_it():
    cluster = Cluster(2)
    pool(cluster, "default", cpu=1)
    pool(cluster, "large")
    cluster.add_node("big", {"cpu": 8}, pool="large")
    spec = service("web", 3, cpu=2)
    cluster.up(spec, service("logs", cpu=1.5, mode=Mode.GLOBAL))
    assert (cluster.spread("web"), cluster.spread("logs")) == ({"big": 3}, {"big": 1})
    with pytest.raises(Conflict, match="pool default allows"):
        cluster.submit(replace(spec, placement=replace(spec.placement, pools=("default",))))


def test_a_ceiling_cannot_come_down_on_running_tasks_and_what_waits_says_why():
    cluster = Cluster(1)
    cluster.up(service("web", cpu=2))
    cluster.submit(service("huge", cpu=7))
    with pytest.raises(Conflict, match="app/web runs in the pool with cpu of 2"):
        pool(cluster, "default", cpu=1)
    pool(cluster, "default", cpu=2)
    cluster.advance(1)
    assert "asks for cpu of 7, and the pool default allows a task 2" in cluster.why("huge")
    cluster.do(apps.remove, "app", ["web"])
    cluster.advance(5)
    assert not cluster.running("huge")
    pool(cluster, "default")
    cluster.until(lambda: cluster.running("huge"), 5)


@pytest.mark.parametrize("ceiling", [{"gpu": 1}, {"cpu": 0}, {"cpu": -1}, {"memory": float("nan")}])
def test_a_senseless_ceiling_is_refused(ceiling):
    with pytest.raises(Invalid, match="ceiling"):
        pool(Cluster(), "default", **ceiling)


def test_a_guest_has_its_address_in_the_create_call_and_leaks_none_by_failing_to_start():
    cluster = Hooked(0, "h")
    facts = new_node("a", {"cpu": 8}, {}).facts
    cluster.add_node("a", facts=replace(facts, network=NetworkFacts(able=True, address="192.0.2.1")))
    spec = service("vm", driver="vm", image="absent", networks=(Network("app_default"),))
    cluster.submit(replace(spec, restart=RestartPolicy(max_attempts=19)))
    cluster.until(lambda: cluster.tasks("vm")[0].status.failures == 20, 900)
    held = {lease.addresses for lease in cluster.state.leases.values()}
    cluster.down()
    assert cluster.told() == ["create h", "destroy h"]
    assert cluster.calls[0].run.task.ip == cluster.calls[1].run.task.ip in held
    assert (len(held), list(cluster.state.leases)) == (3, ["a"])
