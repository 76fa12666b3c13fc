"""What a framework is told about its tasks.

An update is stored in the commit that stores its cause, and stays until it is acknowledged. So a crash can
repeat one, and can never lose one.
"""

from msgspec.structs import replace

from orlop.control.state import State
from orlop.control.tasks import is_lost, loss
from orlop.model.records import Framework, FrameworkTask, Intent, NodeState, Service, Task, Update
from orlop.model.status import TaskState

_LIVE = ("TASK_STAGING", "TASK_RUNNING", "TASK_KILLING", "TASK_UNREACHABLE")
_MOST_UNACKNOWLEDGED = 100  # Of one task, whose node may come and go while nobody listens.
_FAILURES = {
    "start": ("TASK_FAILED", "SOURCE_AGENT", "REASON_CONTAINER_LAUNCH_FAILED"),
    "time-limit": ("TASK_FAILED", "SOURCE_EXECUTOR", "REASON_MAX_COMPLETION_TIME_REACHED"),
    "unhealthy": ("TASK_KILLED", "SOURCE_EXECUTOR", "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"),
}


def is_live(record: FrameworkTask) -> bool:
    return record.state in _LIVE


def lost_or(framework: Framework, finer_state: str) -> str:
    return finer_state if "PARTITION_AWARE" in framework.capabilities else "TASK_LOST"


def follow(state: State, service: Service) -> Service:
    """Turns what has become of a framework's task into updates. Returns its service as it then is."""
    task = next(iter(state.tasks_of[service.id]), None)
    record = state.framework_tasks.get(service.framework_task)
    if record and record.service == service.id and is_live(record):
        record = _advance(state, record, service, task)
        if record.state == "TASK_LOST":
            kill(state, record)  # Its framework will run it elsewhere, so it must end if its node returns.
    service = state.services[service.id]
    if service.intent is Intent.STOPPED and task and task.finished:
        state.agenda.wake_at(task.since + state.settings.kept_for_s, service.id)
    is_spent = task is None or (task.finished and task.since + state.settings.kept_for_s <= state.now)
    if is_spent and service.intent is not Intent.REMOVED:
        state.put(replace(service, intent=Intent.REMOVED))
    return state.services[service.id]


def kill(state: State, record: FrameworkTask) -> None:
    """Its logs stay."""
    service = state.services.get(record.service)
    if (
        service
        and service.framework_task == record.id
        and service.intent is Intent.RUNNING
        and not all(task.finished for task in state.tasks_of[service.id])
    ):
        state.put(replace(service, intent=Intent.STOPPED))


def acknowledge(state: State, key: str, uuid: bytes) -> None:
    record = state.framework_tasks.get(key)
    if record and record.updates and record.updates[0].uuid == uuid:
        record = replace(record, updates=record.updates[1:])
        (state.put if record.updates or is_live(record) else state.delete)(record)


def reconciled(state: State, framework: Framework, name: str, node_name: str) -> Update:
    """The answer runs no further ahead than the update that is now being delivered."""
    if record := state.framework_tasks.get(f"{framework.id}/{name}"):
        known = record.updates[0] if record.updates else record
        return Update(known.state, state.now, reason="REASON_RECONCILIATION", healthy=known.healthy)
    node = state.nodes.get(node_name)
    finer = (
        "TASK_UNKNOWN"
        if node is None
        else "TASK_UNREACHABLE"
        if node.state is NodeState.LOST
        else "TASK_GONE"
    )
    return Update(
        lost_or(framework, finer), state.now, reason="REASON_RECONCILIATION", message="no such task is known"
    )


def _advance(state: State, record: FrameworkTask, service: Service, task: Task | None) -> FrameworkTask:
    update = _observe(state, record, service, task)
    if update is None or (update.state, update.healthy) == (record.state, record.healthy):
        return record
    news = [update]
    if update.state == record.state:
        news = [replace(update, reason="REASON_TASK_HEALTH_CHECK_STATUS_UPDATED")]
    elif record.state == "TASK_STAGING" and task and _has_run(task):
        # A brief task's start and end come in one report, and frameworks count on hearing of both.
        news.insert(0, Update("TASK_RUNNING", state.now, source="SOURCE_EXECUTOR"))
    waiting = (*record.updates, *(replace(each, uuid=state.random.randbytes(16)) for each in news))
    if len(waiting) > _MOST_UNACKNOWLEDGED:
        waiting = (waiting[0], *waiting[1 - _MOST_UNACKNOWLEDGED :])
    record = replace(record, state=update.state, healthy=update.healthy, updates=waiting)
    state.put(record)
    return record


def _has_run(task: Task) -> bool:
    return task.status.state in (TaskState.COMPLETED, TaskState.FAILED) and task.status.failure != "start"


def _observe(state: State, record: FrameworkTask, service: Service, task: Task | None) -> Update | None:
    framework, now = state.frameworks[record.framework], state.now
    if task is None and record.node not in state.nodes:
        gone = lost_or(framework, "TASK_GONE_BY_OPERATOR")
        return Update(gone, now, reason="REASON_AGENT_REMOVED_BY_OPERATOR", message="its node was removed")
    if task is None or task.status.state is TaskState.STOPPED:
        return Update("TASK_KILLED", now, source="SOURCE_EXECUTOR", message="it was stopped")
    status = task.status
    if status.state is TaskState.COMPLETED:
        return Update("TASK_FINISHED", now, source="SOURCE_EXECUTOR", message="it exited with 0")
    if status.state is TaskState.FAILED:
        ending, source, reason = _FAILURES.get(status.failure, ("TASK_FAILED", "SOURCE_EXECUTOR", ""))
        healthy = False if status.failure == "unhealthy" else None
        return Update(ending, now, b"", source, reason, status.message, healthy)
    if is_lost(state, task):
        unreachable = lost_or(framework, "TASK_UNREACHABLE")
        return Update(unreachable, now, reason="REASON_AGENT_REMOVED", message=loss(state, task))
    if service.intent is not Intent.RUNNING and "TASK_KILLING_STATE" in framework.capabilities:
        return Update("TASK_KILLING", now, source="SOURCE_EXECUTOR")
    if status.state is TaskState.RUNNING:
        healthy = {"healthy": True, "unhealthy": False}.get(status.health)
        return Update("TASK_RUNNING", now, source="SOURCE_EXECUTOR", healthy=healthy)
    return None
