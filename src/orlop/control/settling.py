"""Works through the agenda until nothing more changes."""

from collections.abc import Callable, Iterator
from functools import partial

from orlop.control import scheduler
from orlop.control.reconcile import reconcile
from orlop.control.scaling import welcome
from orlop.control.state import State

_MOST_ROUNDS = 200  # What is left after these stays on the agenda, so a loop cannot hang the server.
_RETRY_FAULT_S = 10


def settle(state: State) -> None:
    for _ in settling(state):
        pass


def settling(state: State) -> Iterator[str]:
    """Yields each service once it has been looked at. Its caller may pause there, but not use the state."""
    agenda = state.agenda
    reconcile_one = partial(reconcile, state)
    for _ in range(_MOST_ROUNDS):
        if agenda.dirty:
            for service_id in list(agenda.dirty):
                agenda.dirty.pop(service_id, None)
                _contain(state, reconcile_one, service_id)
                yield service_id
        elif agenda.untried or agenda.room_changed:
            welcome.seat_planned_work(state)
            if agenda.dirty:
                continue
            queue = scheduler.Round(state)
            for service_id in queue.services:
                _contain(state, queue.attempt, service_id)
                yield service_id
        else:
            break


def _contain(state: State, work: Callable[[str], None], service_id: str) -> None:
    """A bug that one service runs into must not stop the whole cluster's work."""
    agenda, mark = state.agenda, state.mark
    try:
        work(service_id)
    except Exception as error:
        state.undo(mark)
        agenda.faults.append((service_id, error))
        agenda.dirty.pop(service_id, None)
        agenda.queue.pop(service_id, None)
        agenda.wake_at(state.now + _RETRY_FAULT_S, service_id)
