"""What agents must be told."""

from collections.abc import Iterable

from orlop.control.state import Change, State
from orlop.control.tasks import is_lost, is_ready
from orlop.model.records import Intent, Service, Task
from orlop.model.spec import Port
from orlop.model.status import Desired, TaskState
from orlop.model.wire import Assignment, Listener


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


def listeners(state: State, service_id: str) -> tuple[Listener, ...]:
    """A service's balanced ports, each with the tasks that are fit to answer on it."""
    service = state.services.get(service_id)
    if service is None or service.intent is not Intent.RUNNING:
        return ()
    tasks = _in_rotation(state, service)
    backends: dict[tuple[str, int, str], list[tuple[str, int]]] = {
        _listening_on(port): [] for port in state.spec(service).task.ports if port.balanced
    }
    for task in tasks:
        for port, endpoint in zip(state.spec(task).task.ports, task.status.endpoints, strict=False):
            if port.balanced:
                address = endpoint.host_ip or state.nodes[task.node].facts.address
                backends.setdefault(_listening_on(port), []).append((address, endpoint.port))
    return tuple(Listener(*where, tuple(sorted(found))) for where, found in backends.items())


def _listening_on(port: Port) -> tuple[str, int, str]:
    return port.host_ip, port.published, port.protocol


def _in_rotation(state: State, service: Service) -> list[Task]:
    running = [
        task
        for task in state.tasks_of[service.id]
        if task.status.state is TaskState.RUNNING and not task.leaving and not is_lost(state, task)
    ]
    # One that has only just started may not be listening yet, but it is better than none.
    return [task for task in running if is_ready(state, task)] or [t for t in running if not t.status.health]
