import pytest

from orlop.control import costs
from orlop.model.costs import TypeCost
from orlop.model.records import Machine
from tests.control.harness import service
from tests.scaling.support import LARGE, SMALL, Elastic


def noted(cluster):
    cluster.do(costs.note_changes)
    (pool,) = costs.pool_costs(cluster.state)
    return pool


def test_a_machine_costs_from_its_purchase_until_its_release():
    cluster = Elastic(SMALL, LARGE)
    assert noted(cluster).price == 0
    cluster.submit(service("web", 5, cpu=2))
    cluster.advance(30)
    booting = noted(cluster)
    assert (booting.machines, booting.price) == ({"booting": 2}, 8)
    assert booting.types == [TypeCost("large", 1, 6), TypeCost("small", 1, 2)]

    cluster.advance(100)
    assert noted(cluster).history == booting.history
    cluster.submit(service("web", 0, cpu=2))
    cluster.advance(1700)
    cluster.restart_server()
    history = noted(cluster).history
    assert [(point.machines, point.price) for point in history] == [(0, 0), (2, 8), (0, 0)]
    assert history[-1].spent == pytest.approx(8 * 0.5, abs=0.01)


def test_thinning_keeps_the_ends_and_the_sum():
    state = Elastic(SMALL).state
    began = state.now
    for step in range(costs.MOST_POINTS + 101):
        state.now = began + 1800 * step
        machine = Machine("m", "default", "", "joined", 0, "", "small", 2)
        state.delete(machine) if step % 2 else state.put(machine)
        costs.note_changes(state)
    points = state.spendings["default"].points
    assert (len(points), points[0].time, points[-1].time) == (costs.MOST_POINTS, began, state.now)
    assert points[-1].spent == pytest.approx(350 * 0.5 * SMALL.price)

    state.now += 2 * costs.KEPT_S
    state.delete(machine)
    costs.note_changes(state)
    assert [point.machines for point in state.spendings["default"].points] == [1, 0]
