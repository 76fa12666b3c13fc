"""What a deploy would do. The real rules are played forward as if every task started well, then undone."""

from typing import Literal

from msgspec.structs import replace

from orlop.control.apps import Sealed, deploy
from orlop.control.reports import apply_report
from orlop.control.settling import settle
from orlop.control.state import State
from orlop.control.tasks import SlotKey, is_lost, slot_key
from orlop.model.records import Task
from orlop.model.status import Desired, TaskState, TaskStatus
from orlop.model.views import Changes, Step
from orlop.model.wire import Report

# The server does nothing else meanwhile. Slots that a long rollout has not reached by then are listed as
# replaced, without a node.
_MOST_TASK_VISITS = 50_000
_LONG_AGO_S = 1e9

Slots = dict[tuple[str, SlotKey], Task]


def plan_deploy(state: State, sealed: Sealed, remove_orphans: bool = False) -> Changes:
    app = sealed.app.name
    no_victims = dict(state.agenda.no_victims)
    with state.trial() as mark:
        before = _slots(state, app)
        changes = deploy(state, sealed, remove_orphans)
        state.agenda.room_changed = True
        settle(state)
        preempted: dict[str, Task] = {}
        visits = 0
        while visits < _MOST_TASK_VISITS and (played := _play_agents(state, app, mark, preempted)):
            settle(state)
            visits += played
        steps = _steps(state, before, _slots(state, app), list(preempted.values()))
    state.agenda.room_changed, state.agenda.no_victims = True, no_victims
    state.agenda.forget_undone(state.tasks)
    return replace(changes, steps=steps)


def _slots(state: State, app: str) -> Slots:
    """The task that stands for each slot: the one that runs, until its successor has a node."""
    slots: Slots = {}
    for service in state.services_of[app]:
        for task in state.tasks_of[service.id]:
            key = (service.id, slot_key(task))
            if not task.leaving and task.run == service.run and (task.node or key not in slots):
                slots[key] = task
    return slots


def _play_agents(state: State, app: str, mark: int, preempted: dict[str, Task]) -> int:
    """Does at once what agents would do next. Returns how many tasks it looked at, or 0 if none changed."""
    start = state.mark
    changed = [change.after for change in state.changes(mark) if change.kind is Task and change.after]
    victims = {task.id: task for task in changed if task.cause.startswith("preempted")}
    preempted.update(victims)
    tasks = {task.id: task for service in state.services_of[app] for task in state.tasks_of[service.id]}
    awaited = {
        f"{app}/{dependency.service}"
        for service in state.services_of[app]
        for dependency in state.spec(service).depends_on
        if dependency.condition == "completed"
    }
    for task in (tasks | victims).values():
        if not task.node or is_lost(state, task):
            continue
        if task.desired is Desired.REMOVE:
            apply_report(state, task.node, Report(removed=(task.id,)))
        elif task.status.state is TaskState.ASSIGNED:
            status = TaskStatus(TaskState.COMPLETED if task.service in awaited else TaskState.RUNNING)
            state.put(replace(task, status=status, since=state.now - _LONG_AGO_S))
    return len(tasks) + len(changed) if state.mark != start else 0


def _steps(state: State, before: Slots, after: Slots, preempted: list[Task]) -> list[Step]:
    steps = []
    for key in sorted(before.keys() | after.keys(), key=lambda key: (key[0], str(key[1]).zfill(7))):
        old, new = before.get(key), after.get(key)
        if step := _step(state, old, new):
            steps.append(step)
    for task in preempted:
        app, _, name = task.service.partition("/")
        steps.append(Step("preempt", app, name, task.slot, None, task.node, task.cause))
    return steps


def _step(state: State, old: Task | None, new: Task | None) -> Step | None:
    task = new or old
    assert task
    app, _, name = task.service.partition("/")
    from_node = old.node or None if old else None
    if new is None:
        return Step("stop", app, name, task.slot, None, from_node, "") if from_node else None
    service = state.services[new.service]
    if not new.node or new.desired is Desired.RETIRE:
        return Step("wait", app, name, new.slot, None, from_node, service.waiting or service.progress.blocked)
    if old and old.id == new.id and old.node:
        is_outdated = state.revisions[new.revision].shape != state.revisions[service.revision].shape
        reason = "it has its turn later in the rollout"
        return Step("replace", app, name, new.slot, None, from_node, reason) if is_outdated else None
    if old is None or from_node is None:
        return Step("start", app, name, new.slot, new.node, None, new.reason)
    is_same = (
        old.revision in state.revisions
        and state.revisions[old.revision].shape == state.revisions[new.revision].shape
    )
    action: Literal["move", "replace"] = "move" if is_same and old.node != new.node else "replace"
    return Step(action, app, name, new.slot, new.node, from_node, new.reason)
