"""What agents must be told."""

from collections.abc import Iterable

from orlop.control.state import Change, State
from orlop.model.records import Task
from orlop.model.status import Desired, TaskState
from orlop.model.wire import Assignment


def assignment(state: State, task: Task) -> Assignment:
    desired = Desired.RUN if task.desired is Desired.RETIRE else task.desired
    status = None if task.status.state is TaskState.ASSIGNED else task.status
    return Assignment(
        task.id, task.revision, state.spec(task).task.driver, task.slot, desired, task.devices, status
    )


def task_orders(state: State, changes: Iterable[Change]) -> dict[str, dict[str, Assignment | None]]:
    """By node, the tasks whose orders have changed. None is for one that was dropped unconfirmed."""
    orders: dict[str, dict[str, Assignment | None]] = {}
    for kind, key, before, after in changes:
        if kind is not Task:
            continue
        if after is None:
            if before.node:
                orders.setdefault(before.node, {})[key] = None
        elif after.node and (before is None or _gist(before) != _gist(after)):
            orders.setdefault(after.node, {})[key] = assignment(state, after)
    return orders


def _gist(task: Task) -> tuple[str, str, Desired | None]:
    return task.node, task.revision, task.desired if task.leaving else None
