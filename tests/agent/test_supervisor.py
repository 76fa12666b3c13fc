import pytest
from msgspec.structs import replace

from orlop.agent import memory
from orlop.agent.drivers.base import Exit, Found, Started
from orlop.agent.memory import Memory, MemoryFiles
from orlop.agent.supervisor import Action, Supervisor
from orlop.model.errors import Invalid, Unavailable
from orlop.model.spec import RestartPolicy
from orlop.model.status import Desired, TaskState, TaskStatus
from orlop.model.wire import Assignment, Bundle, Fence, Orders
from tests.control.harness import service

FENCE = Fence("cluster", "incarnation", 1, 1)
ORDER = Assignment("t", "r", "docker", 1)


def orders(order=ORDER, **fields):
    return Orders(FENCE, True, (order,), bundles={"r": Bundle("app", service("web", **fields))})


def actions(supervisor):
    return [instruction.action for instruction in supervisor.take_instructions()]


def running(**fields):
    supervisor = Supervisor(Memory(), {}, ["docker"], "boot")
    supervisor.surveyed("docker", [], 0)
    supervisor.obey(orders(**fields), 0)
    supervisor.started("t", Started("run"), 0)
    assert actions(supervisor) == [Action.START, Action.WATCH]
    return supervisor


def crash(supervisor, now, code=1):
    """Ends the attempt, and returns when the next one starts, or None."""
    supervisor.tick(now)
    supervisor.exited("t", Exit(code), "", now)
    if not actions(supervisor):
        if (now := supervisor.next_alarm) is None:
            return None
        supervisor.tick(now)
        assert actions(supervisor) == [Action.START]
    supervisor.started("t", Started(f"run at {now}"), now)
    assert actions(supervisor) == [Action.WATCH]
    return now


def found(task_id="t", run_id="run", exit=None, incarnation="incarnation"):
    return Found(task_id, "cluster", incarnation, "app", "web", Started(run_id, pid=7), exit)


def test_restarts_back_off_up_to_a_limit_and_a_steady_run_starts_them_over():
    supervisor, now, waits = running(), 0, []
    for _ in range(10):
        waits.append(-now + (now := crash(supervisor, now)))
    assert waits == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert crash(supervisor, now + 11) == now + 11


@pytest.mark.parametrize(
    ("condition", "code", "state"),
    [
        ("any", 0, "running"),
        ("on-failure", 0, "completed"),
        ("on-failure", 1, "running"),
        ("no", 0, "completed"),
        ("no", 1, "failed"),
    ],
)
def test_restart_conditions(condition, code, state):
    supervisor = running(restart=RestartPolicy(condition))
    crash(supervisor, 1, code)
    assert supervisor.tasks["t"].status.state == state


def test_the_delay_is_the_least_wait_and_a_run_as_long_as_the_window_wins_the_allowance_back():
    supervisor = running(restart=RestartPolicy(delay_s=5, max_attempts=1, window_s=100))
    assert [crash(supervisor, now) for now in (1, 200, 250)] == [6, 205, None]


def test_an_engine_that_is_away_uses_up_no_allowance():
    supervisor = Supervisor(Memory(), {}, ["docker"], "boot")
    supervisor.surveyed("docker", [], 0)
    supervisor.obey(orders(restart=RestartPolicy("no")), 0)
    supervisor.could_not_start("t", "no engine", 1, is_blameless=True)
    assert actions(supervisor) == [Action.START, Action.START]


def test_a_repeated_order_to_stop_does_not_begin_the_stop_again():
    supervisor = running()
    for now in (1, 9):
        supervisor.obey(orders(replace(ORDER, desired=Desired.REMOVE)), now)
    supervisor.exited("t", Exit(143), "", 9)
    assert actions(supervisor) == [Action.STOP]
    supervisor.stopped("t", "", 9)
    supervisor.removed("t")
    assert supervisor.take_report().removed == ("t",) and not supervisor.bundles


def test_nothing_is_done_to_a_task_before_its_driver_has_been_surveyed():
    supervisor = Supervisor(Memory(), {}, ["docker"], "boot")
    supervisor.obey(orders(), 0)
    assert actions(supervisor) == []
    supervisor.surveyed("docker", [found()], 1)
    assert actions(supervisor) == [Action.WATCH]


@pytest.mark.parametrize(("boot_id", "state"), [("boot", "completed"), ("another boot", "preparing")])
def test_an_exit_is_the_tasks_own_only_if_the_node_stayed_up(boot_id, state):
    before = running(restart=RestartPolicy("on-failure"))
    supervisor = Supervisor(before.memory, before.bundles, ["docker"], boot_id)
    supervisor.surveyed("docker", [found(exit=Exit(0))], 5)
    supervisor.exited("t", Exit(0), "", 5)
    assert supervisor.tasks["t"].status.state == state


def test_an_agent_that_lost_its_record_adopts_its_tasks_and_removes_only_this_incarnations_orphans():
    supervisor = Supervisor(Memory(), {}, ["docker"], "boot")
    supervisor.surveyed("docker", [found(), found("orphan"), found("stranger", incarnation="earlier")], 0)
    assert set(actions(supervisor)) == {Action.WATCH}
    told = TaskStatus(TaskState.RUNNING, attempt=4, serial=20)
    supervisor.obey(orders(replace(ORDER, status=told)), 1)
    assert sorted(supervisor.take_instructions(), key=str) == [(Action.STOP, "orphan"), (Action.WATCH, "t")]
    report = supervisor.take_report()
    assert report.statuses["t"].follows(told) and (
        report.statuses["t"].attempt,
        report.statuses["t"].pid,
    ) == (4, 7)
    assert [stranger.id for stranger in report.strangers] == ["stranger"]


def test_a_finished_task_is_not_run_again_by_an_agent_that_lost_its_record():
    supervisor = Supervisor(Memory(), {}, ["docker"], "boot")
    supervisor.surveyed("docker", [], 0)
    supervisor.obey(orders(replace(ORDER, status=TaskStatus(TaskState.COMPLETED))), 1)
    assert actions(supervisor) == []


def test_memory_comes_back_from_disk_and_damage_costs_only_the_record(tmp_path):
    supervisor, files = running(), MemoryFiles(tmp_path)
    files.save(files.unsaved(supervisor.memory, supervisor.bundles))
    assert not files.unsaved(supervisor.memory, supervisor.bundles)
    assert MemoryFiles(tmp_path).load() == (supervisor.memory, supervisor.bundles)
    saved = (tmp_path / "tasks").read_bytes()
    (tmp_path / "tasks").write_bytes(saved[:20])
    assert MemoryFiles(tmp_path).load()[0] == Memory()
    (tmp_path / "tasks").write_bytes(saved.replace(b"format\x01", b"format\x09"))
    with pytest.raises(Invalid, match="newer version"):
        MemoryFiles(tmp_path).load()


def test_a_record_that_cannot_be_brought_up_to_date_is_not_left_to_bring_a_task_back(tmp_path, monkeypatch):
    def full(path, data):
        raise Unavailable("the disk is full")

    supervisor, files = running(), MemoryFiles(tmp_path)
    files.save(files.unsaved(supervisor.memory, supervisor.bundles))
    supervisor.obey(orders(replace(ORDER, desired=Desired.REMOVE)), 1)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(memory, "write_private", full)
        files.save(files.unsaved(supervisor.memory, supervisor.bundles))
    assert MemoryFiles(tmp_path).load()[0] == Memory()
    files.save(files.unsaved(supervisor.memory, supervisor.bundles))
    assert MemoryFiles(tmp_path).load()[0].tasks["t"].desired is Desired.REMOVE
