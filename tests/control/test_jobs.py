from datetime import UTC, datetime

import pytest

from orlop.control import apps
from orlop.control.apps import Sealed
from orlop.control.jobs import next_time
from orlop.model.errors import Invalid
from orlop.model.spec import AppSpec, Mode, RestartPolicy, Schedule
from orlop.simulation.agents import Behaviour
from tests.control.harness import Cluster, service


def job(replicas=1, image="brief", mode=Mode.REPLICATED_JOB, retries=0, **fields):
    policy = RestartPolicy("on-failure", max_attempts=retries)
    return service("job", replicas, image=image, mode=mode, restart=policy, **fields)


def test_a_job_completes_once_within_its_concurrency():
    cluster = Cluster(2)
    counts = cluster.track(lambda: len(cluster.running("job")))
    cluster.up(job(5, max_concurrent=2))
    cluster.until(lambda: cluster.view("job").state == "completed")
    done = cluster.tasks("job")
    cluster.restart_server()
    cluster.up(job(5, max_concurrent=2))
    assert len(done) == 5 and cluster.tasks("job") == done and max(counts) == 2

    cluster.do(apps.restart, "app")
    cluster.until(lambda: cluster.running("job"))


def test_a_global_job_runs_once_on_each_node_and_on_each_newcomer():
    cluster = Cluster(2)
    cluster.up(job(mode=Mode.GLOBAL_JOB))
    cluster.advance(20)
    cluster.add_node("c")
    cluster.advance(20)
    assert [(task.node, task.status.state) for task in cluster.tasks("job")] == [
        (n, "completed") for n in "abc"
    ]


@pytest.mark.parametrize(("retries", "state"), [(1, "failed"), (2, "completed")])
def test_a_job_is_retried(retries, state):
    cluster = Cluster(1)
    cluster.script = lambda task, spec: Behaviour(run_s=0.3, exit_code=int(task.status.attempt < 2))
    assert cluster.up(job(retries=retries)).state == state


def test_a_time_limit_ends_a_job_for_good():
    cluster = Cluster(1)
    cluster.up(job(image="long", retries=3, time_limit_s=30))
    cluster.restart_agent("a")
    cluster.advance(60)
    (task,) = cluster.tasks("job")
    assert (task.status.state, task.status.failure, task.status.attempt) == ("failed", "time-limit", 0)


def test_a_job_on_a_lost_node_is_not_run_again_elsewhere():
    cluster = Cluster(2)
    cluster.up(job(image="long"))
    (home,) = cluster.spread("job")
    cluster.cut_off(home)
    cluster.advance(200)
    cluster.connect(home)
    cluster.advance(1)
    assert [(task.node, task.status.state) for task in cluster.tasks("job")] == [(home, "completed")]


@pytest.mark.parametrize(
    ("overlap", "runs", "most_at_once", "completed"),
    [("skip", 3, 1, 2), ("queue", 3, 1, 2), ("replace", 5, 1, 0), ("allow", 5, 2, 3)],
)
def test_overlap_policies(overlap, runs, most_at_once, completed):
    """A run lasts 100 s, and one is due each minute."""
    cluster = Cluster(1)
    counts = cluster.track(lambda: len(cluster.running("job")))
    assert cluster.up(job(image="long", schedule=Schedule("* * * * *", overlap=overlap))).state == "scheduled"
    assert not cluster.tasks("job")
    cluster.advance(330)
    assert len(cluster.events("scheduled")) == runs
    assert (max(counts), len(cluster.events("completed"))) == (most_at_once, completed)
    assert bool(cluster.events("skipped")) == (overlap == "skip")


def test_missed_times_make_one_run_and_only_the_last_runs_are_kept():
    cluster = Cluster(1)
    cluster.up(job(schedule=Schedule("* * * * *")))
    cluster.now += 3610
    cluster.restart_server()
    cluster.advance(20)
    assert len(cluster.events("scheduled")) == 1
    cluster.advance(600)
    assert len(cluster.tasks("job")) == len(cluster.agents["a"].runs) == 3


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("0 9 * * *", "2027-01-10T00:00", "2027-01-10T08:00"),
        ("0 9 * * *", "2027-07-10T00:00", "2027-07-10T07:00"),
        ("30 2 * * *", "2027-03-28T00:00", "2027-03-28T01:00"),  # 02:30 is skipped that night.
        ("30 2 * * *", "2027-10-31T01:10", "2027-11-01T01:30"),  # 02:30 comes twice, and has come once.
    ],
)
def test_schedules_keep_to_their_time_zone(cron, after, expected):
    def moment(text):
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()

    assert next_time(Schedule(cron, "Europe/Oslo"), moment(after)) == moment(expected)


@pytest.mark.parametrize("schedule", [Schedule("61 * * * *"), Schedule("* * * * *", "Mars/Olympus")])
def test_a_bad_schedule_is_refused(schedule):
    with pytest.raises(Invalid, match=r"61|Mars"):
        Cluster(1).submit(job(schedule=schedule))


def run(cluster, leased, **fields):
    (name,) = cluster.do(apps.begin_run, Sealed(AppSpec("app", (job(**fields),))), leased=leased).services
    cluster.control.liveness.renew_lease(f"app/{name}")
    return name


@pytest.mark.parametrize("server_restarts", [False, True])
def test_a_run_whose_caller_has_gone_is_removed_unless_it_was_kept(server_restarts):
    cluster = Cluster(1)
    gone, kept = run(cluster, True, image="long"), run(cluster, True, image="long")
    cluster.do(apps.keep_run, "app", kept)
    if server_restarts:
        cluster.restart_server()
    cluster.advance(70)
    assert cluster.running(kept) and not cluster.running(gone) and f"app/{gone}" not in cluster.state.services


def test_queued_runs_take_their_turns_in_order_and_are_forgotten_after_a_day():
    cluster = Cluster(1, cpu=1)
    names = [run(cluster, False, cpu=1) for _ in range(5)]
    cluster.advance(60)
    assert [message.split(".")[0] for message in cluster.events("completed")] == names
    cluster.now += 86_400
    cluster.advance(5)
    assert not cluster.state.services and not cluster.agents["a"].runs


def test_a_schedule_with_an_endless_number_is_refused():
    with pytest.raises(Invalid, match="is not a schedule"):
        next_time(Schedule("1" * 5000 + " * * * *"), 0)
