"""Small scenes whose figures can be worked out on paper."""

import pytest

from orlop.model.spec import Dependency, Mode, Mount, RestartPolicy
from orlop.simulation.outcome import Share, Spread, Waits
from orlop.simulation.summary import duration
from orlop.simulation.traces import Arrival, read_trace
from tests.control.harness import service
from tests.simulation.support import fleet_of, simulate

DATA = (Mount("volume", "/data", "data"),)


@pytest.mark.parametrize(
    ("strategy", "node_hours", "of_used", "spread"),
    [("spread", 4, 0.25, Spread(0.25, 0.5)), ("most-tasks", 1, 1, Spread(1, 1))],
)
def test_four_tasks_for_one_hour_of_two(strategy, node_hours, of_used, spread):
    fleet = fleet_of(4, zones="ab")
    outcome = simulate(fleet, Arrival(600, {"cpu": 1}, 3600, 4), strategy=strategy, until_s=7200)
    assert (outcome.placed, outcome.left_waiting, outcome.moves) == (4, 0, 0)
    assert (outcome.node_hours, outcome.nodes_in_use_peak) == (node_hours, node_hours)
    assert outcome.nodes_in_use_mean == node_hours / 2
    assert outcome.reserved == {"cpu": Share(0.125, 0.25, of_used)}
    assert outcome.spread == spread


def test_a_lifetime_begins_when_its_task_does():
    outcome = simulate(fleet_of(1), Arrival(0, {"cpu": 4}, 100, 10), until_s=2000)
    assert outcome.waits == Waits(400, 800, 900, 900)
    assert outcome.reserved["cpu"].mean == 0.5


def test_room_that_is_freed_serves_what_arrives_at_that_moment():
    outcome = simulate(fleet_of(1), *(Arrival(n * 300, {"cpu": 4}, 300) for n in range(5)))
    assert (outcome.placed, outcome.waits.max_s) == (5, 0)


def test_what_never_fits_is_left_waiting_and_counts_its_wait_so_far():
    outcome = simulate(fleet_of(2), Arrival(100, {"cpu": 3}, replicas=3, name="big"), until_s=1000)
    assert (outcome.placed, outcome.left_waiting, outcome.waits.max_s) == (2, 1, 900)
    (queue,) = outcome.unplaced
    assert (queue.service, queue.tasks) == ("big/big", 1) and "cpu" in queue.reason


@pytest.mark.parametrize(("kind", "busy_s"), [("service", 1000), ("job", 1200)])
def test_a_preempted_service_carries_on_and_a_job_begins_again(kind, busy_s):
    low, high = Arrival(0, {"cpu": 4}, 1000, kind=kind), Arrival(100, {"cpu": 4}, 100, priority=1)
    outcome = simulate(fleet_of(1), low, high, until_s=2000)
    assert (outcome.placed, outcome.preemptions, outcome.moves) == (2, 1, 1)
    assert outcome.reserved["cpu"].mean == busy_s / 2000


def test_a_gang_waits_until_all_of_it_fits():
    work = Arrival(0, {"cpu": 4}, 100), Arrival(10, {"cpu": 4}, 50, 2, kind="gang")
    assert simulate(fleet_of(2), *work).waits.p50_s == 90


def test_global_tasks_keep_no_node_in_use():
    outcome = simulate(fleet_of(3), service("logs", cpu=1, mode=Mode.GLOBAL), service("web", cpu=1))
    assert (outcome.placed, outcome.nodes_in_use_peak, outcome.reserved["cpu"].of_nodes_in_use) == (4, 1, 0.5)


@pytest.mark.parametrize(("condition", "wait_s"), [("healthy", 11), ("completed", 40)])
def test_a_task_does_what_its_dependants_wait_for(condition, wait_s):
    first = service("first", restart=RestartPolicy("no"))
    second = service("second", depends_on=(Dependency("first", condition),))
    assert simulate(fleet_of(1), first, second, start_s=10, job_s=30).waits.max_s == wait_s


def test_a_lost_zone_takes_the_time_to_notice_and_the_time_to_start():
    fleet = fleet_of(6, zones="abc")
    outcome = simulate(fleet, service("web", 6, cpu=1), faults=["1m lose zone=a for 10m"], start_s=20)
    (found,) = outcome.faults
    assert (found.hit, found.not_recovered, outcome.moves, outcome.placed) == (2, 0, 2, 6)
    assert 15 + 20 < found.recovery_s <= 15 + 20 + 3
    assert outcome.reserved["cpu"].peak == 6 / 16


def test_a_task_with_data_is_back_only_when_the_last_of_two_outages_ends():
    faults = ["1m lose n-1 for 5m", "2m lose n-1 for 10m"]
    outcome = simulate(fleet_of(3), service("db", mounts=DATA, target="n-1"), faults=faults)
    assert [found.recovery_s for found in outcome.faults] == [661, 601]


def test_an_outage_too_short_to_be_noticed_still_counts():
    (found,) = simulate(fleet_of(1), service("web"), faults=["1m lose n-1 for 3s"], start_s=5).faults
    assert found.recovery_s == 3 + 5 + 1


def test_what_has_nowhere_to_go_is_not_recovered():
    outcome = simulate(fleet_of(3), service("web", 3, cpu=3), faults=["1m lose n-1"])
    (found,) = outcome.faults
    assert (found.hit, found.not_recovered, found.recovery_s, outcome.left_waiting) == (1, 1, None, 1)


def test_a_drain_moves_one_task_at_a_time_and_its_end_opens_the_node_again():
    faults = ["1m drain n-1 for 5m", "10m scale web=8"]
    outcome = simulate(fleet_of(2), service("web", 4, cpu=1), faults=faults, start_s=10)
    assert [(found.hit, found.recovery_s) for found in outcome.faults] == [(2, 22), (4, 11)]


def test_a_killed_task_restarts_in_place_and_a_server_restart_moves_nothing():
    faults = ["1m kill web.2", "2m restart-server", "3m kill web.9"]
    outcome = simulate(fleet_of(3), service("web", 3), faults=faults, start_s=10)
    killed, restarted, missed = outcome.faults
    assert killed.hit == 1 and 11 <= killed.recovery_s < 13
    assert (restarted.hit, outcome.moves, outcome.placed) == (0, 0, 3)
    assert missed.note == "no such task was running"


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.25, "0.2s"), (90, "90s"), (481, "8m1s"), (3599.9, "60m"), (300_300, "3d11h")]
)
def test_durations_have_two_units(seconds, text):
    assert duration(seconds) == text


@pytest.mark.slow
def test_the_first_hours_of_the_azure_trace_reserve_what_its_rows_add_up_to(shared_data):
    path = shared_data / "traces/azure/azure_2017_vms.csv"
    if not path.exists():
        pytest.skip("needs the extract of github.com/Azure/AzurePublicDataset (V1) under ORLOP_DATA")
    whole, until_s = read_trace(path), 7200
    assert sum(arrival.replicas for arrival in whole) == 259_159
    arrivals = [a._replace(resources={"cpu": a.resources["cpu"]}) for a in whole if a.time_s <= until_s]
    outcome = simulate(fleet_of(200, cpu=32), *arrivals, strategy="pack", until_s=until_s)
    core_s = sum(
        a.replicas
        * a.resources["cpu"]
        * min(until_s - a.time_s, 1e9 if a.lifetime_s is None else a.lifetime_s)
        for a in arrivals
    )
    assert outcome.placed == sum(arrival.replicas for arrival in arrivals)
    assert outcome.reserved["cpu"].mean == pytest.approx(core_s / (200 * 32 * until_s), abs=1e-4)
