"""The checkers can fail: each catches a bug that is put into the real code on purpose."""

import pytest
from msgspec.structs import replace

from orlop.agent.supervisor import Supervisor
from orlop.control import hook_runs, moves, roster
from orlop.control.agenda import Agenda
from orlop.control.occupancy import Occupancy
from orlop.control.scaling import survey
from orlop.control.state import State
from orlop.model.records import Availability, Node, NodeState
from tests.faults.clock import Violation
from tests.faults.run import Run

pytestmark = pytest.mark.slow


def room_is_freed_before_its_task_has_stopped(real, occupancy, task):
    return None if task.leaving else real(occupancy, task)


def a_node_that_returns_is_uncordoned(real, state, record):
    before = state.nodes.get(record.id) if isinstance(record, Node) else None
    if before and before.state is not record.state is NodeState.READY:
        record = replace(record, availability=Availability.ACTIVE)
    real(state, record)


def the_budget_is_one_too_large(real, *arguments):
    return real(*arguments) + 1


def asking_for_never_twice_has_no_effect(real, state, service_id, spec):
    return real(state, service_id, replace(spec, never_twice=False))


def an_agent_forgets_whom_it_has_obeyed(real, supervisor, orders, now):
    supervisor.memory.fence = None
    real(supervisor, orders, now)


def a_task_is_destroyed_as_soon_as_it_is_told_to_stop(real, state, task):
    return task.leaving or real(state, task)


def machines_on_order_are_not_counted(real, state):
    return []


def freed_room_wakes_nobody(real, agenda):
    agenda.room_changed = False
    return real(agenda)


BUGS = {
    "capacity": (Occupancy, "_claim_of", room_is_freed_before_its_task_has_stopped),
    "writes": (State, "put", a_node_that_returns_is_uncordoned),
    "budget": (moves, "_budget_left", the_budget_is_one_too_large),
    "never-twice": (roster, "is_never_twice", asking_for_never_twice_has_no_effect),
    "orders": (Supervisor, "obey", an_agent_forgets_whom_it_has_obeyed),
    "hooks": (hook_runs, "_is_over", a_task_is_destroyed_as_soon_as_it_is_told_to_stop),
    "machines": (survey, "_without_nodes", machines_on_order_are_not_counted),
    "convergence": (Agenda, "take_untried", freed_room_wakes_nobody),
}


@pytest.mark.parametrize("checker", BUGS)
def test_a_planted_bug_is_caught(checker, monkeypatch):
    owner, name, bug = BUGS[checker]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: bug(real, *arguments))
    for seed in range(300):
        try:
            Run(seed).play()
        except Violation as violation:
            if violation.checker == checker:
                break
    else:
        pytest.fail(f"no seed showed that {bug.__name__.replace('_', ' ')}")
    monkeypatch.undo()
    Run(seed).play()
