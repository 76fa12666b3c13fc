"""What agents must be told."""

from collections.abc import Iterable

from orlop.control.hook_runs import holds, is_held
from orlop.control.state import Change, State
from orlop.model.records import HookRun, Task
from orlop.model.status import Desired, Freeze, TaskState
from orlop.model.wire import Assignment


def assignment(state: State, task: Task) -> Assignment:
    desired = Desired.RUN if task.desired is Desired.RETIRE else task.desired
    status = None if task.status.state is TaskState.ASSIGNED else task.status
    return Assignment(
        task.id,
        task.revision,
        state.spec(task).task.driver,
        task.slot,
        desired,
        task.devices,
        status,
        task.freeze,
        task.resumes,
    )


def whole_assignment(state: State, node: str) -> dict[str, Assignment]:
    return {task.id: assignment(state, task) for task in state.tasks_on[node] if not is_held(state, task)}


def task_orders(state: State, changes: Iterable[Change]) -> dict[str, dict[str, Assignment | None]]:
    """By node, the tasks whose orders have changed. None is for one that was dropped unconfirmed."""
    orders: dict[str, dict[str, Assignment | None]] = {}
    for kind, key, before, after in changes:
        if kind is HookRun and holds(before) and not holds(after) and key in state.tasks:
            kind, before, after = Task, None, state.tasks[key]  # To its agent, it is new.
        if kind is not Task:
            continue
        if after is None:
            if before.node:
                orders.setdefault(before.node, {})[key] = None
        elif after.node and (before is None or _gist(before) != _gist(after)) and not is_held(state, after):
            orders.setdefault(after.node, {})[key] = assignment(state, after)
    return orders


def _gist(task: Task) -> tuple[str, str, Desired | None, Freeze]:
    return task.node, task.revision, task.desired if task.leaving else None, task.freeze
