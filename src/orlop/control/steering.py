"""What bends a task's choice of node: a move to a given node, nodes that keep failing, and the waiver."""

from collections.abc import Iterator
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from orlop import placement
from orlop.control.planner import Move
from orlop.control.requests import by_pool, service_ids
from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import dismiss, is_never_twice, label, may_be_running, replace_at_once, stops_first
from orlop.model.records import Availability, Intent, Pool, Service, Task
from orlop.model.status import Desired, TaskState, TaskStatus
from orlop.model.units import format_duration

_PATIENCE_S = 30.0  # With a move whose node turns out to have no room.
_LONGEST_MOVE_S = 1800.0
_SPARED_S = 600.0  # After a move is called off, so that it is not tried over and over.
_FAILED_STARTS = 3
_AVOIDED_S = 300.0


def why_fixed(state: State, task: Task) -> str:
    """Why a task is not moved for the sake of cost or balance. Completes "the node stays, because ..."."""
    service, spec = state.services[task.service], state.spec(task)
    if spec.mode.is_job or service.one_off or service.framework_task:
        return f"it runs the job {service.id}"
    if is_never_twice(state, service.id, spec):
        return f"it runs {service.id}, which must never run twice"
    if task.freeze.kind:
        return f"{service.id} is paused there"
    if task.move_to or task.desired is not Desired.RUN or task.replaces:
        return f"{service.id} is being moved"
    # A first deploy that only waits for room for its other tasks is no change in progress.
    is_changing = service.rollout.state == "failed" or service.revision != task.revision
    if is_changing or service.intent is not Intent.RUNNING:
        return f"{service.id} is in the middle of a change"
    if task.status.state is not TaskState.RUNNING or task.status.health in ("starting", "unhealthy"):
        return f"{service.id} is not well, or still starting"
    for watcher in state.watchers[service.id]:
        if service.id in service_ids(watcher.app, state.spec(watcher).placement.affinity):
            return f"{watcher.id} must stay beside {service.id}"
    if stops_first(spec, spec.update):
        return f"it runs {service.id}, which would have to stop before it could start elsewhere"
    return ""


def may_direct(state: State, move: Move) -> bool:
    task, target = state.tasks.get(move.work), state.nodes.get(move.target)
    if task is None or target is None or task.node != move.source:
        return False
    is_open = target.condition == "ready" and not state.findings.avoided_until(target.id, state.now)
    return is_open and not why_fixed(state, task)


def direct(state: State, move: Move, cause: str) -> None:
    """The move is made start-first, when the service's disruption budget allows."""
    state.put(replace(state.tasks[move.work], move_to=move.target, move_cause=cause))


def call_off(state: State, task: Task) -> None:
    if task.move_to and not task.leaving:
        state.put(replace(task, move_to="", move_cause=""))
        successor = _successor(state, task)
        if successor and successor.revision == task.revision:
            dismiss(state, successor, "the move was called off")


def moves_under_way(state: State) -> int:
    return len(state.moving_to.all())


def spared(state: State) -> frozenset[str]:
    unmovable = state.findings.unmovable
    for key in [key for key, until in unmovable.items() if until <= state.now]:
        del unmovable[key]
    return frozenset(unmovable)


def _successor(state: State, task: Task) -> Task | None:
    if task.desired is not Desired.RETIRE:
        return None
    return next((t for t in state.tasks_of[task.service] if t.replaces == task.id and not t.leaving), None)


def why_stuck(state: State, task: Task) -> str:
    if successor := _successor(state, task):
        return _why_stuck(state, task, successor)
    # Another slot's successor may hold the service's budget, so that this move cannot even begin.
    for other in () if task.bound_to or task.leaving else state.tasks_of[task.service]:
        if other.replaces and not other.node and state.now >= other.created_at + _PATIENCE_S:
            return f"{label(task)} waits behind {label(other)}, which has found no room"
    return ""


def _why_stuck(state: State, task: Task, successor: Task | None) -> str:
    if successor is None:
        return ""
    if successor.status.failures >= _FAILED_STARTS or successor.status.state is TaskState.FAILED:
        return f"{label(task)} keeps failing on {successor.node}"
    if not successor.node and state.now >= successor.created_at + _PATIENCE_S:
        return f"{label(task)} has found no room"
    if state.now >= successor.created_at + _LONGEST_MOVE_S:
        return f"{label(task)} has not become ready on {successor.node}"
    return ""


def review(state: State, roster: Roster) -> None:
    """A step of the reconcile. Moves off a draining node are left to whoever drains it."""
    if not (state.moving_to or state.findings.avoided):
        return
    for task in (*roster.retiring.values(), *roster.slots.values()):
        if task.move_to and task.finished:
            call_off(state, task)
        elif task.move_to and state.nodes[task.node].availability is not Availability.DRAINING:
            _review_move(state, roster, task)
        elif task.status.failure == "start" and state.findings.avoided_until(task.node, state.now):
            _flee(state, roster, task)


def _review_move(state: State, roster: Roster, task: Task) -> None:
    target = state.nodes.get(task.move_to)
    successor = roster.slots.get(task.slot) if task.desired is Desired.RETIRE else None
    why = _why_stuck(state, task, successor)
    if not (successor and successor.node) and (target is None or target.condition != "ready"):
        why = f"{task.move_to} takes no new work"
    if successor is None and (roster.paused or roster.is_outdated(task)):
        why = "the service is being updated"
    if why:
        state.findings.unmovable[task.service] = state.now + _SPARED_S
        state.record("move", f"a move is called off: {why}", task.service, task.id, task.node)
        call_off(state, task)
    elif successor:
        state.agenda.wake_at(
            successor.created_at + (_LONGEST_MOVE_S if successor.node else _PATIENCE_S), task.service
        )


def _flee(state: State, roster: Roster, task: Task) -> None:
    """A task that cannot start on an avoided node is replaced, if a node that is not avoided has room."""
    if roster.never_twice or task.bound_to or task.slot in roster.retiring or not may_be_running(task):
        return
    if task.status.state is TaskState.RUNNING or not task.status.failures or not _is_proven(state, task):
        return
    request = replace_fields(state.occupancy.request(task.revision), avoid=_avoided(state))
    for each in by_pool(request, state.pools, state.spec(task)):
        if any(node not in request.avoid for node in state.occupancy.engine.choose(each).nodes):
            cause = f"it keeps failing to start on {task.node}"
            state.record("replaced", f"{label(task)} is replaced: {cause}", task.service, task.id, task.node)
            replace_at_once(state, roster.service, task, task.revision, cause)
            return


def note_status(state: State, task: Task, was: TaskStatus) -> None:
    """Counts starts that fail in a row on a node, of work that is known to start well."""
    findings, status = state.findings, task.status
    if status.state is TaskState.RUNNING and was.state is not TaskState.RUNNING:
        findings.failed_starts.pop(task.node, None)
    elif status.failure == "start" and status.failures > was.failures and _is_proven(state, task):
        findings.failed_starts[task.node] += status.failures - was.failures
        if findings.failed_starts[task.node] >= _FAILED_STARTS:
            if not findings.avoided_until(task.node, state.now):
                message = (
                    f"tasks keep failing to start, so the node is avoided for {format_duration(_AVOIDED_S)}"
                )
                state.record("avoided", f"{message}: {status.message}", node=task.node)
            findings.avoided[task.node] = state.now + _AVOIDED_S


def _is_proven(state: State, task: Task) -> bool:
    """Otherwise the fault may be the task's own, as with an image that does not exist."""
    return state.revisions[task.revision].rolled_out or any(
        other.revision == task.revision
        and other.node != task.node
        and other.status.state is TaskState.RUNNING
        for other in state.tasks_of[task.service]
    )


def _avoided(state: State) -> list[str]:
    avoided = state.findings.avoided
    for node in [node for node, until in avoided.items() if until <= state.now]:
        del avoided[node]
    return list(avoided)


def avoiding(state: State, requests: list[placement.Request]) -> list[placement.Request]:
    avoided = _avoided(state)
    return [replace_fields(request, avoid=avoided) for request in requests] if avoided else requests


def steer(
    state: State, service: Service, tasks: list[Task], requests: list[placement.Request]
) -> Iterator[tuple[list[Task], list[placement.Request]]]:
    """Splits alike tasks by what steers them, and gives each part its requests, in the order to try them."""
    requests, free = avoiding(state, requests), []
    for task in tasks:
        old = state.tasks.get(task.replaces)
        if (
            old is None
            or not old.move_to
            or old.desired is not Desired.RETIRE
            or old.revision != task.revision
        ):
            free.append(task)
            continue
        there = [
            replace_fields(r, nodes=[old.move_to])
            for r in requests
            if old.move_to in (r.nodes or [old.move_to])
        ]
        # Anywhere will do for a drain. For any other move, only that node is an improvement.
        is_drain = state.nodes[old.node].availability is Availability.DRAINING
        yield [task], there + requests * is_drain or requests
    if free:
        yield free, requests + _waivers(state, service, free, requests)


def _waivers(
    state: State, service: Service, tasks: list[Task], requests: list[placement.Request]
) -> list[placement.Request]:
    """Only for work that can be moved off again, to a machine that the pool can still buy."""
    pools = [state.pools[name] for name in state.findings.decision.growing if name in state.pools]
    pools = [pool for pool in pools if pool.scaling and pool.scaling.waive]
    spec = state.spec(tasks[0])
    if (
        not pools
        or spec.mode.is_global
        or any(task.replaces and task.replaces in state.tasks for task in tasks)
    ):
        return []
    if is_never_twice(state, service.id, spec) or stops_first(spec, spec.update):
        return []
    return [
        replace_fields(request, pools=[pool.id], waive=pool.scaling.waive)
        for request in requests
        for pool in pools
        if pool.scaling and (pool.id in request.pools or not request.pools) and _fits_a_type(pool, request)
    ]


def _fits_a_type(pool: Pool, request: placement.Request) -> bool:
    assert pool.scaling
    return not pool.scaling.types or any(
        all(
            amount <= kind.resources.get(name, 0) * pool.overcommit.get(name, 1)
            for name, amount in request.resources.items()
        )
        for kind in pool.scaling.types
    )
