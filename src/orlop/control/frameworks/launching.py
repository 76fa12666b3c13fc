"""Starts a framework's task, under the rules that bind any other of its owner's."""

from msgspec.structs import replace

from orlop.control import quotas, seating, tasks
from orlop.control.admission import admit
from orlop.control.entitlement import check_name_is_free, entitled
from orlop.control.frameworks import registry
from orlop.control.frameworks.resources import Resources, read_resources
from orlop.control.frameworks.translation import translate
from orlop.control.frameworks.updates import lost_or
from orlop.control.rollouts import add_revision, roll_to
from orlop.control.state import State
from orlop.model import mesos
from orlop.model.errors import Forbidden, Invalid, NoRoom, OrlopError
from orlop.model.records import App, Framework, FrameworkTask, Node, Rollout, Service, Update
from orlop.model.spec import AppSpec, Deployment, ServiceSpec
from orlop.model.validation import check_deployment

_MOST_TASKS = 100_000  # Of one framework, with those whose end it has not acknowledged.


def launch(
    state: State, framework: Framework, info: mesos.TaskInfo, node: Node, offered: Resources
) -> Resources | Update:
    """What the task took of the offers, or else the update that refuses it."""
    mark = state.mark
    try:
        return _launch(state, framework, info, node, offered)
    except OrlopError as error:
        state.undo(mark)
        if isinstance(error, NoRoom):
            return dropped(state, framework, str(error))
        reason = "REASON_TASK_UNAUTHORIZED" if isinstance(error, Forbidden) else "REASON_TASK_INVALID"
        return Update("TASK_ERROR", state.now, reason=reason, message=str(error))


def dropped(state: State, framework: Framework, cause: str) -> Update:
    """For a task that never started, and may well on another offer."""
    return Update(
        lost_or(framework, "TASK_DROPPED"), state.now, reason="REASON_INVALID_OFFERS", message=cause
    )


def _launch(
    state: State, framework: Framework, info: mesos.TaskInfo, node: Node, offered: Resources
) -> Resources:
    key = f"{framework.id}/{info.task_id.value}"
    mesos.check_id("a task", info.task_id.value)
    if key in state.framework_tasks:
        raise Invalid("the framework already has a task with this id")
    if len(state.launched_by[framework.id]) >= _MOST_TASKS:
        raise Invalid(
            f"the framework has {_MOST_TASKS:,} tasks", "Acknowledge the updates of those that ended."
        )
    if info.node != node.id:
        raise Invalid(f"it names the agent {info.node!r}, and the offer is of {node.id}")
    asked = read_resources(info.resources)
    if not asked:
        raise Invalid("it asks for no resources")
    if not asked <= offered:
        raise Invalid(f"it asks for more than is left of the offers: {asked - offered} too much")
    app = registry.app_of(state, framework)
    spec = translate(_free_name(state, app, info.task_id.value), info, asked, framework, node)
    check_deployment(Deployment(AppSpec(app, (spec,))))
    if spec.task.driver not in node.facts.drivers:
        cause = node.facts.missing_drivers.get(spec.task.driver, "it is not enabled")
        raise Invalid(f"the node {node.id} has no {spec.task.driver} driver: {cause}")
    service = _add_service(state, framework, app, spec, key)
    _seat(state, service, f"the framework {framework.name[:100]} launched it on an offer of this node")
    state.put(FrameworkTask(key, service.id, node.id))
    state.record("created", f"the framework {framework.id} launched a task", service.id, node=node.id)
    return asked


def _free_name(state: State, app: str, task_id: str) -> str:
    name = registry.plain_name(task_id) or "task"
    return f"{name}-{state.new_id()[-8:]}" if f"{app}/{name}" in state.services else name


def _add_service(state: State, framework: Framework, app: str, spec: ServiceSpec, key: str) -> Service:
    # An offer can be cut to a quota of CPUs, but cannot say how many tasks it is good for.
    most = state.users[framework.owner].quota.get(quotas.TASKS)
    if most is not None and quotas.used_by(state, framework.owner).get(quotas.TASKS, 0) + 1 > most:
        raise NoRoom(f"{framework.owner} has as many tasks as the quota allows, which is {most:g}")
    check_name_is_free(state, app)
    if app not in state.apps:
        state.put(App(app, framework.owner))
    service = Service(
        f"{app}/{spec.name}", app, spec.name, "", 1, framework.owner, one_off=True, framework_task=key
    )
    service = roll_to(state, service, add_revision(state, service.id, spec, 0), Rollout())
    with entitled(state, app):
        state.put(service)
    admit(state, [service])
    return service


def _seat(state: State, service: Service, reason: str) -> None:
    """An offer holds no room, so the engine has the last word."""
    tasks.create(state, service, service.revision, 1)
    (party,) = seating.parties(state, service, list(state.tasks_of[service.id]))
    seats, refusal = seating.choose(state, party)
    if refusal:
        raise NoRoom(f"the offer no longer holds: {refusal.summary}")
    seating.assign(state, party, [seats[0]._replace(reason=reason)])


def set_grace(state: State, record: FrameworkTask, grace_s: float) -> None:
    """A kill may bring a grace period of its own. The task's agent learns of it as of any new revision."""
    service = state.services[record.service]
    spec = state.spec(service)
    if 0 <= grace_s != spec.task.stop_grace_s:
        revision = add_revision(
            state, service.id, replace(spec, task=replace(spec.task, stop_grace_s=grace_s)), 0
        )
        state.put(replace(service, revision=revision.id))
        for task in list(state.tasks_of[service.id]):
            state.put(replace(task, revision=revision.id))
