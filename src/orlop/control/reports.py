"""What agents say they have seen."""

from msgspec.structs import replace

from orlop.control import replica_scaling, resuming, steering, volumes
from orlop.control.nodes import check_node
from orlop.control.state import State
from orlop.control.tasks import label
from orlop.model.records import Node, Task
from orlop.model.status import Desired, TaskState, TaskStatus
from orlop.model.units import plural
from orlop.model.wire import Report


def apply_report(state: State, node_name: str, report: Report) -> None:
    """An agent speaks for its own node's tasks alone, and only what is news counts."""
    node = state.nodes.get(node_name)
    if node is None:
        return
    for task_id, status in report.statuses.items():
        task = state.tasks.get(task_id)
        if task and task.node == node_name and not task.finished and status.follows(task.status):
            _advance(state, task, status)
    for task_id in report.removed:
        task = state.tasks.get(task_id)
        if task and task.node == node_name and task.desired is Desired.REMOVE:
            state.delete(task)
    replica_scaling.note_usage(state, node_name, report.usage)
    if report.volumes is not None:
        volumes.note_reported(state, node_name, report.volumes)
    if report.facts or report.strangers is not None:
        _update_node(state, node, report)


def _advance(state: State, task: Task, status: TaskStatus) -> None:
    was = task.status
    is_same = (was.state, was.health, was.attempt) == (status.state, status.health, status.attempt)
    task = replace(task, status=status, since=task.since if is_same else state.now)
    state.put(task)
    steering.note_status(state, task, was)
    if status.state is TaskState.RUNNING and task.desired is Desired.RUN:
        volumes.note_image_volumes(state, task)
    resuming.note_failed_freeze(state, task)
    if status.warning and status.warning != was.warning:
        state.record("warning", f"{label(task)}: {status.warning}", task.service, task.id, task.node)
    if status.failures > was.failures or status.state is TaskState.FAILED:
        state.record("task-failed", f"{label(task)}: {status.message}", task.service, task.id, task.node)
    elif status.state is TaskState.COMPLETED:
        state.record("completed", f"{label(task)} completed", task.service, task.id, task.node)
    elif status.state is TaskState.SUSPENDED:
        state.record("suspended", f"{label(task)} was suspended", task.service, task.id, task.node)


def _update_node(state: State, node: Node, report: Report) -> None:
    updated = replace(
        node,
        facts=report.facts or node.facts,
        strangers=node.strangers if report.strangers is None else report.strangers,
    )
    if updated == node:
        return
    check_node(updated)
    state.put(updated)
    for warning in updated.facts.warnings:
        if warning not in node.facts.warnings:
            state.record("warning", warning, node=node.id)
    if updated.facts.problem != node.facts.problem:
        problem = updated.facts.problem
        news = f"the node takes no new work: it is {problem}" if problem else "the node takes new work again"
        state.record("problem" if problem else "ready", news, node=node.id)
    if len(updated.strangers) > len(node.strangers):
        count = plural(len(updated.strangers), "task")
        state.record(
            "strangers", f"the node runs {count} that this store does not know, and keeps them", node=node.id
        )
