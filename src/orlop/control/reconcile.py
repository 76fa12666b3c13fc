"""Brings one service's tasks in line with what is wanted. It serves events, start-up and failover alike."""

from collections.abc import Callable

from orlop.control import (
    hook_runs,
    jobs,
    moves,
    pruning,
    replica_scaling,
    resuming,
    rollouts,
    slots,
    steering,
    volumes,
)
from orlop.control.dependencies import unmet_dependency
from orlop.control.frameworks import updates
from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import (
    SlotKey,
    dismiss,
    is_lost,
    label,
    loss,
    may_be_running,
    ready_at,
    slot_key,
    trouble,
)
from orlop.model.records import Intent, Progress, Service, Task
from orlop.model.status import Desired, TaskState

# The first step that changes anything ends the pass. Its change marks the service dirty again, so each step
# can rely on those before it having nothing left to do.
_STEPS: tuple[Callable[[State, Roster], None], ...] = (
    jobs.follow_schedule,
    jobs.clear_earlier_runs,
    resuming.follow,
    slots.replace_lost,
    rollouts.judge_failures,
    moves.finish_moves,
    steering.review,
    replica_scaling.adjust,
    slots.resize,
    moves.adopt_revision,
    moves.begin_moves,
)


def reconcile(state: State, service_id: str) -> None:
    service = state.services.get(service_id)
    if service is None:
        state.agenda.enqueue(service_id, [])
        return
    if service.framework_task:
        service = updates.follow(state, service)
    if state.hook_runs:
        hook_runs.follow(state, service_id)
    if service.intent is not Intent.RUNNING:
        _wind_down(state, service)
        return
    roster = Roster(state, service)
    mark = state.mark
    # A framework decides for itself what to run again, and where.
    for step in (rollouts.judge_failures,) if service.framework_task else _STEPS:
        step(state, roster)
        if state.mark != mark:
            state.agenda.dirty[service_id] = None
            return
    placeable, blocked = _placeable(state, roster)
    state.agenda.enqueue(service_id, placeable)
    if state.hook_runs:
        blocked = hook_runs.hold_up(state, service_id, "create") or blocked
    progress = _count(state, roster, blocked)
    if placeable and progress != service.progress:
        state.agenda.untried[service_id] = None  # A move may have been waiting for another to end.
    rollouts.conclude(state, roster, progress)
    state.annotate(service_id, progress=progress, waiting=service.waiting if placeable else "")
    pruning.prune_service(state, roster)


def _wind_down(state: State, service: Service) -> None:
    state.agenda.enqueue(service.id, [])
    is_removed = service.intent is Intent.REMOVED
    needed_by = _live_dependant(state, service)
    for task in list(state.tasks_of[service.id]):
        if task.is_saved and not is_removed:
            dismiss(state, task, "the service was stopped")  # Or it would hold on to its disks.
        if task.finished and not is_removed:
            continue
        if not (needed_by and may_be_running(task)):
            cause = "the service was removed" if is_removed else "the service was stopped"
            dismiss(state, task, cause, Desired.REMOVE if is_removed else Desired.STOP)
    tasks = state.tasks_of[service.id]
    runs = state.hook_runs_of[service.id]
    if is_removed and not (tasks or runs):
        pruning.delete_service(state, service)
        return
    leaving = sum(not is_lost(state, task) and (is_removed or not task.finished) for task in tasks)
    blocked = f"waiting for {needed_by} to stop" if needed_by and leaving else ""
    leaving += sum(run.event == "destroy" for run in runs)
    blocked = hook_runs.hold_up(state, service.id, "destroy") or blocked
    state.annotate(service.id, progress=Progress(leaving=leaving, blocked=blocked), waiting="")
    pruning.prune_abandoned(state, service)


def _live_dependant(state: State, service: Service) -> str:
    """Services stop in the reverse of the order in which they start."""
    for watcher in state.watchers[service.id]:
        other = state.services[watcher.id]
        if (
            other.intent is not Intent.RUNNING
            and other.app == service.app
            and any(dependency.service == service.name for dependency in state.spec(other).depends_on)
            and any(may_be_running(task) and not is_lost(state, task) for task in state.tasks_of[other.id])
        ):
            return other.name
    return ""


def _placeable(state: State, roster: Roster) -> tuple[list[Task], str]:
    """The pending tasks that may be given a node now, and what holds up any others."""
    pending = [task for task in roster.slots.values() if not task.node]
    if not (pending or roster.outdated_revisions):
        return [], ""
    if blocked := unmet_dependency(state, roster):
        return [
            task for task in pending if task.revision == roster.service.good_revision and roster.paused
        ], blocked
    if not (roster.leaving or roster.saved):
        return pending, ""
    # A suspended guest keeps its disks until its agent has removed it.
    unconfirmed: dict[SlotKey, Task] = {
        slot_key(task): task
        for task in roster.leaving
        if may_be_running(task) or (task.status.state is TaskState.SUSPENDED and not is_lost(state, task))
    }
    placeable = []
    for task in pending:
        old = unconfirmed.get(slot_key(task))
        if awaited := resuming.awaited(state, task):
            blocked = awaited
        elif old and (roster.never_twice or (task.replaces and not is_lost(state, old))):
            blocked = _unconfirmed(state, old)
        else:
            placeable.append(task)
    return placeable, blocked


def _unconfirmed(state: State, task: Task) -> str:
    if not is_lost(state, task):
        return f"waiting for {label(task)} to stop on {task.node}"
    data = volumes.names_of(state, state.services[task.service], state.spec(task), task.slot)
    word = f"orlop volume forget {data[0]}" if data and not task.bound_to else f"orlop node rm {task.node}"
    return (
        f"{loss(state, task)}, and {label(task)} {'has its data there' if data else 'must never run twice'}; "
        f"it waits for that node, unless you run `{word}`"
    )


def _count(state: State, roster: Roster, blocked: str) -> Progress:
    wanted = len(roster.slots)
    pending = running = ready = completed = failed = outdated = paused = suspended = 0
    unwell = None
    for task in roster.slots.values():
        status = task.status
        if not task.node:
            pending += 1
        elif task.id in roster.lost:
            wanted -= bool(task.bound_to)
            blocked = blocked if task.bound_to else _unconfirmed(state, task)
        elif task.revision in roster.outdated_revisions:
            is_stuck = not moves.can_update(state, task)
            outdated += not is_stuck
            wanted -= is_stuck
        elif status.state is TaskState.RUNNING:
            running += 1
            paused += status.paused
            ready += _note_readiness(state, task)
        else:
            completed += status.state is TaskState.COMPLETED
            failed += status.state is TaskState.FAILED
            suspended += status.state is TaskState.SUSPENDED
        if status.failures or task.setback:
            unwell = task
    if not roster.spec.mode.is_global and (roster.service.run or not roster.spec.schedule):
        wanted = roster.service.replicas
    leaving = still_ready = 0
    for task in roster.retiring.values():
        outdated += roster.is_outdated(task)
    for task in roster.leaving:
        leaving += not is_lost(state, task)
    for task in _on_their_way_out(roster):
        still_ready += _note_readiness(state, task)
    word = trouble(unwell) if unwell else ""
    return Progress(
        wanted,
        pending,
        running,
        ready,
        completed,
        failed,
        outdated,
        leaving,
        blocked,
        word,
        paused,
        suspended,
        still_ready,
    )


def _on_their_way_out(roster: Roster) -> list[Task]:
    outdated = filter(roster.is_outdated, roster.slots.values()) if roster.outdated_revisions else ()
    return [*outdated, *roster.retiring.values(), *roster.earlier]


def _note_readiness(state: State, task: Task) -> bool:
    time = ready_at(task)
    if time is not None and time > state.now:
        state.agenda.wake_at(time, task.service)
    return time is not None and time <= state.now
