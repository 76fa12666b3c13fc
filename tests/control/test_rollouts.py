import pytest
from msgspec.structs import replace

from orlop.control import apps
from orlop.model.errors import Conflict, Forbidden, NotFound
from orlop.model.spec import Dependency, Mode, Port, RestartPolicy, UpdatePolicy
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, Cluster, service, with_image


def web(replicas=4, **update):
    return service("web", replicas, health=CHECKED, update=UpdatePolicy(**update))


@pytest.mark.parametrize(
    ("update", "fewest_ready", "most_running"),
    [
        ({}, 4, 5),
        ({"parallelism": 3}, 4, 7),
        ({"parallelism": 0}, 4, 8),
        ({"order": "stop-first"}, 3, 4),
        ({"order": "stop-first", "parallelism": 2}, 2, 4),
    ],
)
def test_an_update_keeps_to_its_order_and_parallelism(update, fewest_ready, most_running):
    cluster = Cluster(2)
    cluster.up(web(**update))
    ready, running = (
        cluster.track(lambda: cluster.ready("web")),
        cluster.track(lambda: len(cluster.running("web"))),
    )
    cluster.up(with_image(web(**update), "v2"))
    assert cluster.images("web") == ["v2"] * 4
    assert (min(ready), max(running)) == (fewest_ready, most_running)
    assert sorted(task.slot for task in cluster.tasks("web")) == [1, 2, 3, 4]


def test_the_delay_comes_between_batches_and_not_after_the_last():
    cluster = Cluster(2)
    cluster.up(web(3))
    began = cluster.now
    cluster.up(with_image(web(3, delay_s=30), "v2"))
    assert 60 < cluster.now - began < 70


def test_a_failure_within_the_monitor_period_rolls_back():
    cluster = Cluster(2)
    spec = web(2, monitor_s=20, failure_action="rollback")
    cluster.up(spec)
    cluster.script = lambda task, spec: (
        Behaviour(run_s=15, exit_code=3) if spec.task.image == "v2" else Behaviour()
    )
    view = cluster.up(with_image(spec, "v2"))
    assert view.state == "rolled-back" and "exited with 3" in view.message
    assert cluster.images("web") == ["v1", "v1"]


def test_a_rollback_goes_at_its_own_pace_and_spares_tasks_that_were_never_replaced():
    cluster = Cluster(2)
    spec = replace(web(4, failure_action="rollback"), rollback=UpdatePolicy(0))
    cluster.up(spec)
    before = cluster.running("web")
    cluster.script = lambda task, spec: Behaviour(healthy=not (spec.task.image == "v2" and task.slot == 3))
    cluster.submit(with_image(spec, "v2"))
    cluster.until(lambda: cluster.view("web").state == "rolling-back")
    assert sum(task.desired == "retire" for task in cluster.tasks("web")) == 2
    cluster.until(lambda: cluster.view("web").settled)
    assert cluster.images("web") == ["v1"] * 4
    assert len(cluster.running("web").keys() & before.keys()) == 2


def test_a_failed_update_pauses_and_the_old_tasks_keep_serving():
    cluster = Cluster(2)
    cluster.up(web())
    before = cluster.running("web")
    assert cluster.up(with_image(web(), "sick")).state == "failed"
    cluster.advance(120)
    assert before.keys() <= cluster.running("web").keys()
    assert len(cluster.tasks("web")) == 5

    assert cluster.up(web()).state == "ready"
    assert cluster.running("web") == before


def test_while_paused_a_lost_task_comes_back_as_the_good_revision():
    cluster = Cluster(2)
    cluster.up(web(2))
    cluster.up(with_image(web(2), "sick"))
    cluster.power_off(next(task.node for task in cluster.tasks("web") if task.slot == 2))
    cluster.advance(40)
    assert cluster.images("web").count("v1") == 2


@pytest.mark.parametrize(
    ("update", "state"),
    [({"max_failure_ratio": 0.25}, "degraded"), ({"failure_action": "continue"}, "failed")],
)
def test_tolerated_failures_do_not_stop_an_update(update, state):
    cluster = Cluster(2)
    cluster.up(web(**update))
    cluster.script = lambda task, spec: Behaviour(healthy=task.slot != 1)
    assert cluster.up(with_image(web(**update), "v2")).state == state
    assert {cluster.state.spec(task).task.image for task in cluster.tasks("web")} == {"v2"}


def test_a_stop_first_update_that_cannot_be_placed_stops_nothing():
    cluster = Cluster(1, cpu=2)
    cluster.up(service("db", cpu=1, never_twice=True))
    before = cluster.running("db")
    cluster.submit(service("db", cpu=3, never_twice=True))
    cluster.advance(60)
    assert cluster.running("db") == before
    assert cluster.view("db").state == "waiting" and "cpu" in cluster.view("db").message


def test_room_freed_by_a_stop_first_update_is_kept_for_the_successor():
    cluster = Cluster(1, cpu=2)
    db = service("db", cpu=2, never_twice=True)
    cluster.up(db)
    cluster.submit(service("other", cpu=1), app="other")
    cluster.up(with_image(db, "v2"))
    assert cluster.images("db") == ["v2"]
    assert not cluster.running("other", "other")


@pytest.mark.parametrize(
    "change",
    [
        {"replicas": 5},
        {"restart": RestartPolicy("on-failure")},
        {"update": UpdatePolicy(3)},
        {"labels": {"team": "a"}},
        {},
    ],
)
def test_a_change_that_needs_no_restart_restarts_nothing(change):
    cluster = Cluster(2)
    cluster.up(web())
    before = cluster.running("web")
    assert cluster.up(replace(web(), **change)).state == "ready"
    assert before.keys() <= cluster.running("web").keys()


def test_a_changed_restart_policy_reaches_running_tasks():
    cluster = Cluster(1)
    cluster.up(service("web"))
    cluster.up(service("web", restart=RestartPolicy("no")))
    cluster.kill_task(*cluster.running("web"))
    cluster.advance(5)
    assert cluster.view("web").state == "failed"


def test_deploying_again_retries_a_failed_slot_and_leaves_a_completed_one():
    cluster = Cluster(1)
    spec = service("once", 2, restart=RestartPolicy("no"))
    cluster.up(spec)
    failed, completed = cluster.running("once")
    cluster.kill_task(failed, 1)
    cluster.kill_task(completed, 0)
    cluster.advance(60)
    assert not cluster.running("once")
    view = cluster.up(spec)
    assert (view.ready, view.completed) == (1, 1)
    assert completed in cluster.state.tasks and failed not in cluster.state.tasks


def test_a_first_deploy_rides_out_a_few_crashes_and_fails_on_a_loop():
    cluster = Cluster(1)
    cluster.script = lambda task, spec: (
        Behaviour(run_s=0.1, exit_code=1)
        if task.status.attempt < 3 or task.service == "loop"
        else Behaviour()
    )
    assert cluster.up(service("late")).state == "ready"
    assert cluster.up(service("loop")).state == "failed"


def test_a_failed_first_deploy_that_recovers_is_ready_again():
    cluster = Cluster(1)
    assert cluster.up(service("web", image="absent")).state == "failed"
    cluster.script = lambda task, spec: Behaviour()
    cluster.until(lambda: cluster.view("web").state == "ready")


def test_two_deploys_at_once_end_on_the_later():
    cluster = Cluster(2)
    cluster.up(web())
    ready = cluster.track(lambda: cluster.ready("web"))
    cluster.submit(with_image(web(), "v2"))
    cluster.advance(3)
    cluster.up(with_image(web(), "v3"))
    assert cluster.images("web") == ["v3"] * 4
    assert min(ready) == 4


@pytest.mark.parametrize("after_s", [0, 0.7, 1.6, 2.2, 5])
def test_a_rollout_carries_on_across_a_server_restart(after_s):
    cluster = Cluster(2)
    cluster.up(web())
    cluster.submit(with_image(web(), "v2"))
    cluster.advance(after_s)
    started = {
        key
        for key in cluster.running("web")
        if cluster.state.spec(cluster.state.tasks[key]).task.image == "v2"
    }
    cluster.restart_server()
    cluster.until(lambda: cluster.view("web").settled)
    assert cluster.images("web") == ["v2"] * 4
    assert started <= cluster.running("web").keys()


def test_rollback_returns_to_the_last_revision_that_rolled_out():
    cluster = Cluster(2)
    for image in ("v1", "sick", "v3"):
        cluster.up(with_image(web(2), image))
    cluster.do(apps.rollback, "app", "web")
    cluster.until(lambda: cluster.view("web").settled)
    assert (cluster.view("web").state, cluster.images("web")) == ("ready", ["v1", "v1"])
    cluster.do(apps.rollback, "app", "web", 3)
    cluster.until(lambda: cluster.view("web").settled)
    assert cluster.images("web") == ["v3", "v3"]
    with pytest.raises(NotFound, match="no revision 99"):
        cluster.do(apps.rollback, "app", "web", 99)


def test_restart_stop_and_start():
    cluster = Cluster(2)
    cluster.up(web(2))
    before = cluster.running("web")
    for command, count in ((apps.restart, 2), (apps.stop, 0), (apps.start, 2)):
        cluster.do(command, "app")
        cluster.until(lambda: cluster.view("web").settled)
        assert len(cluster.running("web")) == count
        assert not before.keys() & cluster.running("web").keys()
    assert len(cluster.tasks("web")) == 2


@pytest.mark.parametrize(
    ("condition", "image", "earliest_s", "latest_s"),
    [("started", "slow", 0.5, 3), ("healthy", "slow", 20, 23), ("completed", "brief", 5, 8)],
)
def test_depends_on_across_nodes(condition, image, earliest_s, latest_s):
    cluster = Cluster(2)
    began = cluster.now
    first = service("db", image=image, health=CHECKED, target="a", restart=RestartPolicy("no"))
    cluster.submit(service("api", target="b", depends_on=(Dependency("db", condition),)), first)
    assert "waiting for db" in cluster.why("api")
    cluster.until(lambda: cluster.running("api"))
    assert earliest_s < cluster.now - began < latest_s


def test_a_failed_dependency_holds_its_dependants_at_their_old_revision():
    cluster = Cluster(1)
    migrate = service("migrate", image="brief", restart=RestartPolicy("no"))
    api = service("api", depends_on=(Dependency("migrate", "completed"),))
    cluster.up(api, migrate)
    cluster.submit(with_image(api, "v2"), with_image(migrate, "crash"))
    cluster.advance(60)
    assert cluster.images("api") == ["v1"]
    assert cluster.view("api").message == "it depends on migrate, which failed"


def test_dependencies_do_not_delay_a_repair():
    cluster = Cluster(2)
    cluster.up(
        service("api", depends_on=(Dependency("db", "healthy"),)), service("db", never_twice=True, target="a")
    )
    cluster.do(apps.stop, "app", ["db"])
    cluster.power_off(*cluster.running("api").values())
    cluster.until(lambda: cluster.running("api"), limit_s=20)


def test_a_dependant_that_asks_is_replaced_with_its_dependency():
    cluster = Cluster(1)
    specs = [
        service(name, depends_on=(Dependency("db", restart=name == "tied"),)) for name in ("tied", "free")
    ]
    cluster.up(service("db"), *specs)
    tied, free = cluster.running("tied"), cluster.running("free")
    cluster.up(service("db", image="v2"), *specs)
    assert cluster.running("tied") != tied and cluster.running("free") == free


def test_down_stops_dependants_first_and_leaves_no_record():
    cluster = Cluster(2)
    cluster.up(service("api", depends_on=(Dependency("db"),)), service("db"))
    db_went_early = cluster.track(
        lambda: cluster.running("api") and any(t.leaving for t in cluster.tasks("db"))
    )
    cluster.do(apps.remove, "app")
    cluster.advance(10)
    state = cluster.state
    assert not any(db_went_early)
    assert not (state.apps or state.services or state.revisions or state.tasks or state.occupancy.claims)
    assert not any(agent.runs or agent.supervisor.bundles for agent in cluster.agents.values())


def test_services_that_left_the_file_are_removed_only_on_request():
    cluster = Cluster(1)
    cluster.up(service("web"), service("old"))
    assert "service old is no longer in the file" in cluster.submit(service("web")).notes[0]
    assert cluster.running("old")
    cluster.submit(service("web"), remove_orphans=True)
    cluster.until(lambda: "app/old" not in cluster.state.services)


def test_a_second_claim_on_a_balanced_port_is_refused_whole():
    cluster = Cluster(1)
    cluster.up(service("web", ports=(Port(80, 8080),)), app="first")
    with pytest.raises(Conflict, match="8080/tcp: first/web has it"):
        cluster.submit(service("other"), service("web", ports=(Port(81, 8080, mode="host"),)))
    assert list(cluster.state.apps) == ["first"]
    cluster.submit(service("dns", ports=(Port(53, 8080, protocol="udp"),)))


def test_an_app_is_its_makers():
    cluster = Cluster(1)
    cluster.up(service("web"))
    cluster.state.put(replace(cluster.state.apps["app"], owner="someone"))
    with pytest.raises(Forbidden, match="belongs to someone"):
        cluster.submit(service("web", image="v2"))


def test_a_global_service_follows_the_nodes():
    cluster = Cluster(2)
    logs = service("logs", mode=Mode.GLOBAL, constraints=("node.labels.quiet != yes",))
    cluster.up(logs)
    cluster.add_node("c")
    cluster.change_node("a", labels={"quiet": "yes"})
    cluster.advance(5)
    assert cluster.spread("logs") == {"b": 1, "c": 1}
    cluster.change_node("b", availability="cordoned")
    assert cluster.up(with_image(logs, "v2")).state == "ready"
    assert cluster.images("logs") == ["v1", "v2"]
    cluster.change_node("b", availability="active")
    cluster.until(lambda: cluster.images("logs") == ["v2", "v2"])


def test_a_service_can_change_its_mode():
    cluster = Cluster(3)
    for fields, count in (({}, 2), ({"mode": Mode.GLOBAL}, 3), ({"mode": Mode.REPLICATED_JOB}, 2), ({}, 2)):
        cluster.up(service("web", 2, **fields))
        assert len(cluster.running("web")) == len(cluster.tasks("web")) == count


def test_revisions_and_events_stay_bounded():
    cluster = Cluster(1)
    for number in range(120):
        cluster.up(service("web", image=f"v{number}"))
    assert len(cluster.state.revisions) == 10
    cluster.write(lambda state: [state.record("noise", "") for _ in range(12_000)])
    assert len(cluster.state.events) == 10_000 and not cluster.events("deployed")
