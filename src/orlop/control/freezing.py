"""What users ask of single tasks: to pause and unpause them, and to suspend and resume guests.

A pause belongs to its task, which stays running as far as room and rollouts are concerned. A suspended
guest's task has finished, and holds its slot until another resumes it.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from orlop.control import resuming
from orlop.control.apps import find_services
from orlop.control.state import State
from orlop.control.tasks import label, order_freeze, shown_state, slot_key
from orlop.model.errors import Conflict, NotFound
from orlop.model.records import Intent, Service, Task
from orlop.model.status import Desired

_MOST_NAMED = 5


def pause(state: State, app: str, names: Iterable[str] = ()) -> list[str]:
    """Each of these takes services, or slots such as web.2, and returns the ids of the tasks to watch."""
    tasks = _choose(state, app, names, "paused", "running")
    return [_begin(state, order_freeze(task, "pause"), "pause") for task in tasks]


def unpause(state: State, app: str, names: Iterable[str] = ()) -> list[str]:
    tasks = _choose(state, app, names, "unpaused", "paused")
    return [_begin(state, order_freeze(task, ""), "unpause") for task in tasks]


def suspend(state: State, app: str, names: Iterable[str] = ()) -> list[str]:
    tasks = _choose(state, app, names, "suspended", "running", _why_not_suspend)
    return [_begin(state, order_freeze(task, "suspend"), "suspend") for task in tasks]


def resume(state: State, app: str, names: Iterable[str] = ()) -> list[str]:
    successors = []
    for task in _choose(state, app, names, "resumed", "suspended", _why_not_suspend):
        _begin(state, replace(task, desired=Desired.RETIRE), "resume")
        successors.append(resuming.create_successor(state, task))
    return successors


def _begin(state: State, task: Task, verb: str) -> str:
    state.put(task)
    state.record(verb, f"{label(task)} was told to {verb}", task.service, task.id, task.node)
    return task.id


def _why_not_suspend(state: State, service: Service) -> str:
    spec = state.spec(service)
    if spec.task.driver != "vm":
        return f"{service.name} is not a guest"
    return f"{service.name} is a job" if spec.mode.is_job else ""


def _choose(
    state: State,
    app: str,
    names: Iterable[str],
    done: str,
    needed: str,
    why_not: Callable[[State, Service], str] = lambda state, service: "",
) -> list[Task]:
    """Those that are in the state needed. Each name must have one, or the whole app if none is named."""
    groups = {name: _tasks_named(state, app, name) for name in names}
    if not groups:
        groups[app] = [task for service in find_services(state, app) for task in _holders(state, service)]
    chosen: dict[str, Task] = {}
    for name, tasks in groups.items():
        obstacles = [_obstacle(state, task, needed, why_not) for task in tasks]
        if all(obstacles):
            causes = "; ".join(list(dict.fromkeys(obstacles))[:_MOST_NAMED]) or "it has no tasks"
            raise Conflict(f"{name} cannot be {done}: {causes}", f"Only what is {needed} can be.")
        chosen |= {task.id: task for task, obstacle in zip(tasks, obstacles, strict=True) if not obstacle}
    return list(chosen.values())


def _obstacle(state: State, task: Task, needed: str, why_not: Callable[[State, Service], str]) -> str:
    service = state.services[task.service]
    if cause := why_not(state, service):
        return cause
    if service.intent is not Intent.RUNNING:
        return f"{service.name} is {service.intent.value}"
    if (shown := shown_state(state, task)) != needed:
        return f"{label(task)} is {shown}"
    return ""


def _tasks_named(state: State, app: str, name: str) -> list[Task]:
    # Both a service's name and a node's, which is a global service's slot, may have dots in them.
    cuts = [len(name), *(at for at, character in enumerate(name) if character == ".")]
    cut = next((at for at in cuts if f"{app}/{name[:at]}" in state.services), len(name))
    (service,) = find_services(state, app, [name[:cut]])
    tasks = _holders(state, service)
    if cut < len(name) and not (tasks := [task for task in tasks if str(slot_key(task)) == name[cut + 1 :]]):
        raise NotFound(f"there is no task {name}", f"See `orlop ps -p {app}`.")
    return tasks


def _holders(state: State, service: Service) -> list[Task]:
    """A task that is giving way to another is no longer its slot's."""
    tasks = [task for task in state.tasks_of[service.id] if task.run == service.run]
    return [task for task in tasks if task.desired is Desired.RUN] or [task for task in tasks if task.leaving]
