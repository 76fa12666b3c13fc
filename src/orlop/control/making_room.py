"""Room for tasks that fit nowhere: taken from lower priorities, or kept for them as it comes free.

Either way the room is held for the waiting task. Without that, whatever is smaller would take each part of
it as it appeared, starting with the successors of the very tasks that were preempted.
"""

from collections.abc import Iterable

from orlop import placement
from orlop.control import seating
from orlop.control.seating import Seat
from orlop.control.state import State
from orlop.control.tasks import create, dismiss, is_never_twice, label, slot_key
from orlop.model.records import Service, Task
from orlop.model.status import Desired

Wanted = list[tuple[Service, list[Task]]]

# Each seat costs a search of the occupants. Further tasks have their turn as the first are placed.
_MOST_AT_ONCE = 64
_MOST_OCCUPANT_VISITS = 100_000


def preempt(state: State, wanted: Wanted, *, together: bool = False) -> str:
    """Stops the least work of lower priority that makes room. Returns what is then awaited, if anything."""
    priority = min(state.spec(tasks[0]).placement.priority for _, tasks in wanted)
    first = wanted[0][1][0]
    if (
        not state.occupancy.may_have_work_below(priority)
        or state.agenda.no_victims.get(first.service) == first.id
    ):
        return ""
    tiers: dict[int, list[placement.Occupant]] = {}
    for service in state.services.values():
        spec = state.spec(service)
        if spec.placement.priority < priority:
            may_go = spec.placement.preemptible
            may_go = not is_never_twice(state, service.id, spec) if may_go is None else may_go
            tasks = [task for task in state.tasks_of[service.id] if may_go or task.leaving]
            tiers.setdefault(spec.placement.priority, []).extend(_occupants(state, tasks))
    seats, victims = _find_room(state, wanted, [tiers[level] for level in sorted(tiers)], together)
    if not seats:
        state.agenda.no_victims[first.service] = first.id
        return ""
    _hold_only(state, wanted, seats)
    for task in (state.tasks[victim] for victim in victims):
        if not task.leaving:
            _evict(state, task, wanted[0][0])
    return f"making room on {_nodes(seats)}, where work of lower priority is stopping"


def _nodes(seats: list[Seat]) -> str:
    return ", ".join(sorted({seat.node for seat in seats}))


def _evict(state: State, task: Task, winner: Service) -> None:
    cause = f"preempted by {winner.id}"
    service = state.services[task.service]
    state.record("preempted", f"{label(task)} was {cause}", task.service, task.id, task.node)
    is_moving = any(
        other.desired is Desired.RETIRE and slot_key(other) == slot_key(task)
        for other in state.tasks_of[service.id]
    )
    dismiss(state, task, cause)
    if not is_moving and task.run == service.run:
        # If its slot was in mid-update, it still is, and must go on counting against the budget.
        create(state, service, task.revision, slot_key(task), replaces=task.replaces)


def keep_room(state: State, wanted: Wanted, *, together: bool) -> bool:
    """Holds room where a long wait is down to jobs, which end, and to tasks that came later and slipped past.

    Where lasting work that was there first is in the way, a hold would only keep room idle, and none is made.
    """
    since = min(tasks[0].created_at for _, tasks in wanted)
    occupants = []
    for service in state.services.values():
        if all(service.id != member.id for member, _ in wanted):
            is_job = state.spec(service).mode.is_job
            tasks = state.tasks_of[service.id]
            passing = (t for t in tasks if is_job or t.leaving or (t.placed_at > since and not t.bound_to))
            occupants += _occupants(state, passing)
    first_only = wanted if together else [(service, tasks[:1]) for service, tasks in wanted]
    held = [task for _, tasks in first_only for task in tasks if task.held_on]
    # A hold that moved each time would give away all the room that it had gathered.
    nodes = {task.held_on for task in held}
    tiers = [[o for o in occupants if o.node in nodes], [o for o in occupants if o.node not in nodes]]
    seats, _ = _find_room(state, first_only, tiers, together)
    _hold_only(state, first_only, seats)
    if seats and not held:
        state.record(
            "held", f"it has waited long, so room is now kept for it on {_nodes(seats)}", wanted[0][0].id
        )
    return bool(seats)


def _occupants(state: State, tasks: Iterable[Task]) -> list[placement.Occupant]:
    occupants = []
    for task in tasks:
        claim = state.occupancy.claims.get(task.id)
        if claim and task.node:
            capacity = state.nodes[task.node].facts.resources
            share = sum(
                amount / capacity[name]
                for name, amount in claim.request.resources.items()
                if capacity.get(name)
            )
            cost = 0 if task.leaving else share + 0.001
            occupants.append(
                placement.Occupant(task.id, task.node, claim.request, claim.devices, cost, claim.leaving)
            )
    return occupants


def _find_room(
    state: State, wanted: Wanted, tiers: list[list[placement.Occupant]], together: bool
) -> tuple[list[Seat], list[str]]:
    """A seat for each task and who must go for it, sparing later tiers where earlier ones suffice."""
    seats: list[Seat] = []
    victims: dict[str, None] = {}
    most = min(_MOST_AT_ONCE, 1 + _MOST_OCCUPANT_VISITS // (1 + sum(map(len, tiers))))
    pending = [(service, task) for service, tasks in wanted for task in tasks]
    room_changed = state.agenda.room_changed
    with state.trial(), state.occupancy.without() as lifted:
        for _, task in pending:
            seating.release(state, task)
        for service, task in pending if together else pending[:most]:
            found = _find_seat(
                state, service, task, [[o for o in tier if o.id not in victims] for tier in tiers]
            )
            if found is None:
                seats, victims = ([], {}) if together else (seats, victims)
                break
            seats.append(found[0])
            victims.update(dict.fromkeys(found[1]))
            state.occupancy.lift(found[1], lifted)
            seating.hold(state, found[0])
    state.agenda.room_changed = room_changed  # The trial is undone, so it freed nothing.
    return seats, list(victims)


def _find_seat(
    state: State, service: Service, task: Task, tiers: list[list[placement.Occupant]]
) -> tuple[Seat, tuple[str, ...]] | None:
    (party,) = seating.parties(state, service, [task])
    seats, refusal = seating.choose(state, party)
    if seats:
        return seats[0], ()
    if refusal is None or refusal.explanation is None:
        return None  # It waits for something other than room.
    candidates: list[placement.Occupant] = []
    for tier in filter(None, tiers):
        candidates += tier
        for request in party.requests:
            narrowed = seating.only_on(request, [task.bound_to] if task.bound_to else None)
            if eviction := state.occupancy.engine.evict_for(narrowed, candidates):
                return Seat(task, request, eviction.node, tuple(eviction.devices), ""), tuple(
                    eviction.occupants
                )
    return None


def _hold_only(state: State, wanted: Wanted, seats: list[Seat]) -> None:
    by_task = {seat.task.id: seat for seat in seats}
    for _, tasks in wanted:
        for task in tasks:
            seat = by_task.get(task.id)
            if seat is None:
                seating.release(state, task)
            elif (task.held_on, task.devices) != (seat.node, seat.devices):
                seating.hold(state, seat)
