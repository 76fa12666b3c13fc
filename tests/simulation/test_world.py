"""What a simulation costs, counted in cycles and objects rather than in seconds."""

import gc
from types import SimpleNamespace

import pytest

from orlop.control.core import Control
from orlop.control.liveness import Liveness
from orlop.simulation.meter import Meter
from orlop.simulation.replay import Replay
from orlop.simulation.traces import Arrival
from orlop.simulation.world import World
from tests.simulation.support import fleet_of

YEAR_S = 365 * 86400


@pytest.fixture
def calls(monkeypatch):
    counts = SimpleNamespace(begin=0, heard=0)

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*arguments):
            setattr(counts, name, getattr(counts, name) + 1)
            assert getattr(counts, name) < 10_000
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(Control, "begin")
    count(Liveness, "heard")
    return counts


def world_of(count, **options):
    world = World(**options)
    world.add_nodes(fleet_of(count).nodes.values())
    return world


def test_many_nodes_join_in_one_commit():
    world, sizes = World(), []
    world.on_commit.append(lambda plan: sizes.append(len(world.state.nodes)))
    world.add_nodes(fleet_of(50).nodes.values())
    assert sizes == [50]


def test_an_idle_year_takes_a_few_cycles_even_with_a_lost_node_and_a_waiting_task(calls):
    world = world_of(20)
    replay = Replay(world, [Arrival(0, {"cpu": 1}, replicas=10), Arrival(0, {"cpu": 99})])
    replay.run_to(10)
    world.power_off("n-1")
    replay.run_to(YEAR_S)
    assert calls.begin < 100 and calls.heard < 400
    assert [node.id for node in world.state.nodes.values() if node.condition != "ready"] == ["n-1"]


def test_a_node_that_goes_after_a_long_calm_is_judged_on_time():
    world = world_of(3)
    world.advance(YEAR_S)
    world.power_off("n-2")
    for seconds, condition in ((4, "ready"), (3, "suspect"), (7, "suspect"), (3, "lost")):
        world.advance(seconds)
        assert [node.condition for node in world.state.nodes.values()] == ["ready", condition, "ready"]


def test_a_starving_task_is_still_reviewed_when_nothing_else_happens():
    world = world_of(1)
    arrivals = [Arrival(0, {"cpu": 2}, 500, kind="job"), Arrival(1, {"cpu": 4}), Arrival(400, {"cpu": 2})]
    Replay(world, arrivals).run_to(600)
    running = [task for task in world.state.tasks_on["n-1"] if not task.finished]
    assert [world.state.spec(task).task.reservations for task in running] == [{"cpu": 4}]


@pytest.mark.slow
def test_memory_does_not_grow_with_finished_work():
    world = World()
    Meter(world, ["cpu"], 10_000)
    world.add_nodes(fleet_of(4).nodes.values())
    replay = Replay(world, (Arrival(n * 10, {"cpu": 1}, 15, replicas=2) for n in range(1000)))
    sizes = []
    for time_s in (3000, 9000):
        replay.run_to(time_s)
        world.write(lambda state: [state.delete(event) for event in list(state.events.values())])
        sizes.append(reachable_from(replay))
    # Events have a limit of their own. One reference kept for each of these 600 arrivals would show.
    assert sizes[1] - sizes[0] < 600


def reachable_from(root):
    """The references that the data hold. Classes and code are not followed."""
    seen, stack, references = set(), [root], 0
    while stack:
        item = stack.pop()
        if id(item) not in seen and not isinstance(item, (type, type(gc), type(reachable_from))):
            seen.add(id(item))
            inner = [*item, *item.values()] if isinstance(item, dict) else gc.get_referents(item)
            references += len(inner)
            stack += inner
    return references
