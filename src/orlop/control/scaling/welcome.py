"""A new node first takes the work that it was bought for.

A fleet is packed more tightly than placing in order of age would pack it, and the rest would need more nodes.
"""

from orlop.control import seating
from orlop.control.scaling import purchases
from orlop.control.state import State
from orlop.model.records import Task
from orlop.model.status import Desired
from orlop.model.units import plural


def seat_planned_work(state: State) -> None:
    names, state.agenda.newcomers = state.agenda.newcomers, []
    if not names:
        return
    queue = state.agenda.queue
    top = max((state.spec(tasks[0]).placement.priority for tasks in queue.values()), default=0)
    for name in names:
        machine = state.machines.get(name)
        purchase = state.purchases.get(machine.purchase) if machine and name in state.nodes else None
        if purchase is None:
            continue
        if state.addresses.bar(state.nodes[name]):
            state.agenda.newcomers.append(name)  # Until it is on the network.
            continue
        wanted = {key: tasks for key in purchase.planned if (tasks := _unplaced(state, key))}
        if wanted and not any(_may_run_on(state, tasks[0], name) for tasks in wanted.values()):
            purchases.pause(state, purchase, f"{name} could not take {next(iter(wanted))}")
            continue
        purchases.went_well(state, purchase)
        for key, tasks in wanted.items():
            wishes = state.spec(tasks[0]).placement
            if purchase.type and wishes.priority >= top and not wishes.gang:
                _seat(state, name, tasks[: purchase.planned[key]])


def _unplaced(state: State, service_id: str) -> list[Task]:
    """Successors are left to the scheduler, which knows whether they may start first."""
    tasks = (state.tasks.get(task.id) for task in state.agenda.queue.get(service_id, ()))
    return [
        task
        for task in tasks
        if task
        and not task.node
        and not ((old := state.tasks.get(task.replaces)) and old.desired is Desired.RETIRE)
    ]


def _party(state: State, tasks: list[Task], node: str) -> seating.Party:
    party = next(seating.parties(state, state.services[tasks[0].service], tasks))
    return party._replace(requests=[seating.only_on(r, [node]) for r in party.requests if not r.waive])


def _may_run_on(state: State, task: Task, node: str) -> bool:
    return any(
        state.occupancy.engine.allows(request, node) for request in _party(state, [task], node).requests
    )


def _seat(state: State, node: str, tasks: list[Task]) -> None:
    placed = 0
    with state.occupancy.without(task.id for task in tasks):
        while placed < len(tasks):
            party = _party(state, tasks[placed:], node)
            seats = [
                seat._replace(reason="the node was bought for it") for seat in seating.choose(state, party)[0]
            ]
            seating.assign(state, party, seats)
            placed += len(seats)
            if len(seats) < len(party.tasks):
                break
    if placed:
        state.record("placed", f"{plural(placed, 'task')} placed on {node}", tasks[0].service)
