"""Gives waiting tasks their nodes, the most deserving first."""

from orlop.control import making_room, seating
from orlop.control.roster import Roster
from orlop.control.seating import Refusal
from orlop.control.state import State
from orlop.control.tasks import dismiss, is_lost, is_ready, label, may_be_running, order_freeze, slot_key
from orlop.model.records import Service, Task
from orlop.model.status import Desired
from orlop.model.units import plural

# A review searches the whole cluster, and held room lies idle, so both are kept few.
_MOST_REVIEWS = 16
_MOST_HOLDS = 4
_MOST_TASK_VISITS = 100_000


class Round:
    """One pass over the queue."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.services = in_order(state, state.agenda.take_untried())
        self._tried: set[str] = set()
        # A queue of like one-off tasks would otherwise cost a search each, whenever any of them finishes.
        self._refused: dict[str, str] = {}

    def attempt(self, service_id: str) -> None:
        if service_id in self._tried:
            return
        state, service = self._state, self._state.services[service_id]
        members = _gang_of(state, service)
        self._tried.update(member.id for member in members)
        likeness = _likeness(state, service)
        if likeness in self._refused:
            waiting = self._refused[likeness]
        else:
            waiting = (
                _try_gang(state, members) if state.spec(service).placement.gang else _try(state, service)
            )
        if likeness and waiting:
            self._refused[likeness] = waiting
        for member in members:
            if waiting and not state.services[member.id].waiting:
                state.record("waiting", waiting, member.id)
            state.annotate(member.id, waiting=waiting)


def review_queue(state: State) -> None:
    """Lets preemption try again, and holds room for what has waited too long."""
    agenda, queue = state.agenda, state.agenda.queue
    agenda.untried.update(dict.fromkeys(agenda.no_victims))
    agenda.no_victims.clear()
    limit = state.now - state.settings.starving_after_s
    starving = [key for key, tasks in queue.items() if tasks[0].created_at <= limit and not tasks[0].replaces]
    # Room that is held lies idle, and there is no need of it where a node is on its way.
    starving = [key for key in starving if key not in state.findings.decision.provided_for]
    reviews_left = min(_MOST_REVIEWS, 1 + _MOST_TASK_VISITS // (1 + len(state.tasks)))
    holds_left = _MOST_HOLDS
    seen: set[str] = set()
    for service_id in in_order(state, starving):
        service = state.services[service_id]
        likeness = _likeness(state, service) or service_id
        if likeness in seen or likeness in agenda.passed_over:
            continue
        if not reviews_left:
            return
        if not holds_left:
            break
        members = _gang_of(state, service)
        seen.update([likeness, *(member.id for member in members)])
        wanted = [(member, queue[member.id]) for member in members if member.id in queue]
        # One that has its hold must not use up the turns of those behind it.
        reviews_left -= not queue[service_id][0].held_on
        if making_room.keep_room(state, wanted, together=bool(state.spec(service).placement.gang)):
            holds_left -= 1
        else:
            agenda.passed_over.add(likeness)
    agenda.passed_over.clear()  # All have had their turn.


def in_order(state: State, service_ids: list[str]) -> list[str]:
    """By priority. Then global services, whose nodes are given, and moves, which hand room back. Then age."""

    def rank(service_id: str) -> tuple[int, bool, bool, str]:
        first = state.agenda.queue[service_id][0]
        return -state.spec(first).placement.priority, not first.bound_to, not first.replaces, first.id

    return sorted(service_ids, key=rank)


def _likeness(state: State, service: Service) -> str:
    spec = state.spec(service)
    if not service.one_off or spec.task.mounts or state.agenda.queue[service.id][0].held_on:
        return ""
    task = spec.task
    return repr(
        (
            service.app,
            service.owner,
            task.driver,
            task.platform,
            state.occupancy.request(service.revision).networked,
            task.ports,
            task.reservations,
            spec.placement,
        )
    )


def _gang_of(state: State, service: Service) -> list[Service]:
    gang = state.spec(service).placement.gang
    if not gang:
        return [service]
    return [other for other in state.services_of[service.app] if state.spec(other).placement.gang == gang]


def _try(state: State, service: Service) -> str:
    """Places what it can, and returns why the rest must wait."""
    refusal = _place(state, service, state.agenda.queue[service.id])
    if refusal is None:
        return ""
    return making_room.preempt(state, [(service, refusal.tasks)]) or refusal.summary


def _try_gang(state: State, members: list[Service]) -> str:
    queue = state.agenda.queue
    # Once a gang runs, its tasks are updated and moved like any others.
    if any(_predecessor(state, task) for member in members for task in queue.get(member.id, ())):
        return "; ".join(filter(None, (_try(state, member) for member in members if member.id in queue)))
    for member in members:
        if member.progress.pending > len(queue.get(member.id, ())):
            return f"its gang starts together, and {member.name} is held up: {member.progress.blocked}"
    wanted = [(member, queue[member.id]) for member in members if member.id in queue]
    mark, room_changed = state.mark, state.agenda.room_changed
    with state.occupancy.without(task.id for _, tasks in wanted for task in tasks):
        refusal = next(filter(None, (_place(state, member, tasks) for member, tasks in wanted)), None)
        if refusal is None:
            return ""
        summary = f"its gang starts together, and {label(refusal.tasks[0])} does not fit: {refusal.summary}"
    state.undo(mark)
    state.agenda.room_changed = room_changed  # The room that undoing gave back was never taken.
    return making_room.preempt(state, wanted, together=True) or summary


def _place(state: State, service: Service, tasks: list[Task]) -> Refusal | None:
    moving = [task for task in tasks if task.replaces and _predecessor(state, task)]
    roster = Roster(state, service) if moving else None
    stop_first = {task.id for task in moving} if roster and roster.stops_first else set()
    refusal, left, placed = None, [], 0
    with state.occupancy.without(_holds_to_ignore(state, tasks)):
        for party in seating.parties(state, service, [task for task in tasks if task.id not in stop_first]):
            seats, refused = seating.choose(state, party)
            seating.assign(state, party, seats)
            placed += len(seats)
            if refused:
                refusal = refusal or refused
                left += refused.tasks
        if placed:
            state.record("placed", _placed_message(state, tasks, placed), service.id)
        for task in moving if stop_first else ():
            if refused := _stop_first(state, service, task):
                refusal = refusal or refused
                left.append(task)
        if roster and not stop_first:
            left = _fall_back(state, roster, left, refusal)
    return refusal._replace(tasks=left) if refusal and left else None


def _placed_message(state: State, tasks: list[Task], count: int) -> str:
    nodes = list(dict.fromkeys(filter(None, (state.tasks[task.id].node for task in tasks))))
    where = ", ".join(nodes) if len(nodes) <= 5 else plural(len(nodes), "node")
    return f"{plural(count, 'task')} placed on {where}"


def _holds_to_ignore(state: State, tasks: list[Task]) -> list[str]:
    """Held room is open to those it is held for, to higher priorities, and to moves, which give room back."""
    holds = state.holds_on.all()
    if not holds:
        return []
    own, priority = {task.id for task in tasks}, state.spec(tasks[0]).placement.priority
    is_move = all(task.replaces for task in tasks)
    return [
        held.id
        for held in holds
        if held.id in own
        or (other := state.spec(held).placement.priority) < priority
        or (is_move and other == priority and not held.replaces)
    ]


def _predecessor(state: State, task: Task) -> Task | None:
    old = state.tasks.get(task.replaces)
    return old if old and old.desired is Desired.RETIRE and not old.finished else None


def _stop_first(state: State, service: Service, task: Task) -> Refusal | None:
    """Stops the predecessor, but only if the successor then fits. Its room is held meanwhile."""
    old = state.tasks[task.replaces]
    with state.occupancy.without([old.id]):
        (party,) = seating.parties(state, service, [task])
        seats, refusal = seating.choose(state, party)
    if seats:
        if task.resumes:
            state.put(order_freeze(old, "suspend"))
        else:
            dismiss(state, old, old.cause)
        seating.hold(state, seats[0])
    return refusal


def _fall_back(state: State, roster: Roster, left: list[Task], refusal: Refusal | None) -> list[Task]:
    """With no room for an extra task, a start-first change goes on stop-first, one task at a time."""
    stuck = [task for task in left if _predecessor(state, task)]
    is_busy = any(may_be_running(task) and not is_lost(state, task) for task in roster.leaving) or any(
        task.replaces and may_be_running(state.tasks[task.id]) and not is_ready(state, task)
        for task in roster.slots.values()
    )
    if refusal is None or not stuck:
        return left
    if is_busy:
        # The move under way will hand room back. Until then these are not short of it.
        return [task for task in left if task not in stuck]
    for task in stuck:
        if _stop_first(state, roster.service, task) is None:
            message = f"slot {slot_key(task)} is replaced stop-first, for want of room for an extra task"
            state.record("stop-first", f"{message}: {refusal.summary}", task.service, task.id)
            return [other for other in left if other not in stuck]
    return left
