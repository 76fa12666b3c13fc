"""Starts a framework's task, under the rules that bind any other of its owner's."""

from msgspec.structs import replace

from orlop.control import quotas, seating, tasks
from orlop.control.admission import admit
from orlop.control.entitlement import check_name_is_free, check_service
from orlop.control.frameworks import registry
from orlop.control.frameworks.resources import Resources, read_resources
from orlop.control.frameworks.translation import translate
from orlop.control.frameworks.updates import lost_or
from orlop.control.rollouts import add_revision, roll_to
from orlop.control.state import State
from orlop.model import mesos
from orlop.model.errors import Forbidden, Invalid, NoRoom, OrlopError
from orlop.model.records import App, Framework, FrameworkTask, Intent, Node, Rollout, Service, Update
from orlop.model.spec import AppSpec, Deployment, ServiceSpec
from orlop.model.validation import check_deployment

_MOST_TASKS = 100_000  # Of one framework, with those whose end it has not acknowledged.


class Launcher:
    """Launches tasks on one node's offers, for as long as those and their owner's quota last."""

    def __init__(self, state: State, framework: Framework, node: Node, offered: Resources) -> None:
        self.left = offered
        self._state = state
        self._framework = framework
        self._node = node
        self._owner = state.users[framework.owner]
        self._app = registry.app_of(state, framework)
        # Counted once, since that goes through all of the owner's services.
        self._used = quotas.used_by(state, self._owner.id) if self._owner.quota else {}

    def launch(self, info: mesos.TaskInfo) -> Update | None:
        """Returns the update that refuses it, if it is refused."""
        state, mark = self._state, self._state.mark
        try:
            self._launch(info)
        except OrlopError as error:
            state.undo(mark)
            if isinstance(error, NoRoom):
                return dropped(state, self._framework, str(error))
            reason = "REASON_TASK_UNAUTHORIZED" if isinstance(error, Forbidden) else "REASON_TASK_INVALID"
            return Update("TASK_ERROR", state.now, reason=reason, message=str(error))
        return None

    def _launch(self, info: mesos.TaskInfo) -> None:
        state, framework, node = self._state, self._framework, self._node
        key, asked = f"{framework.id}/{info.task_id.value}", read_resources(info.resources)
        self._check_task(info, key, asked)
        spec = translate(self._free_name(info.task_id.value), info, asked, framework, node)
        check_deployment(Deployment(AppSpec(self._app, (spec,))))
        if spec.task.driver not in node.facts.drivers:
            cause = node.facts.missing_drivers.get(spec.task.driver, "it is not enabled")
            raise Invalid(f"the node {node.id} has no {spec.task.driver} driver: {cause}")
        service = self._add_service(spec, key)
        taken = spec.task.reservations | {quotas.TASKS: 1}
        for name, most in self._owner.quota.items():
            # Offers are cut to a quota, but cannot say how many tasks they are good for.
            if taken.get(name) and round(self._used.get(name, 0) + taken[name], 3) > most:
                raise NoRoom(f"it would take {self._owner.id} over the quota of {name}")
        _seat(state, service, f"the framework {framework.name[:100]} launched it on an offer of this node")
        state.put(FrameworkTask(key, service.id, node.id))
        state.record("created", f"the framework {framework.id} launched a task", service.id, node=node.id)
        self._used |= {name: self._used.get(name, 0) + amount for name, amount in taken.items()}
        self.left -= asked

    def _check_task(self, info: mesos.TaskInfo, key: str, asked: Resources) -> None:
        mesos.check_id("a task", info.task_id.value)
        if key in self._state.framework_tasks:
            raise Invalid("the framework already has a task with this id")
        if len(self._state.launched_by[self._framework.id]) >= _MOST_TASKS:
            raise Invalid(
                f"the framework has {_MOST_TASKS:,} tasks", "Acknowledge the updates of those that ended."
            )
        if info.node != self._node.id:
            raise Invalid(f"it names the agent {info.node!r}, and the offer is of {self._node.id}")
        if not asked:
            raise Invalid("it asks for no resources")
        if not asked <= self.left:
            raise Invalid(f"it asks for more than is left of the offers: {asked - self.left} too much")

    def _free_name(self, task_id: str) -> str:
        name = registry.plain_name(task_id) or "task"
        is_taken = f"{self._app}/{name}" in self._state.services
        return f"{name}-{self._state.new_id()[-8:]}" if is_taken else name

    def _add_service(self, spec: ServiceSpec, key: str) -> Service:
        state, app, owner = self._state, self._app, self._owner
        check_name_is_free(state, app)
        if app not in state.apps:
            state.put(App(app, owner.id))
        service = Service(
            f"{app}/{spec.name}", app, spec.name, "", 1, owner.id, one_off=True, framework_task=key
        )
        service = roll_to(state, service, add_revision(state, service.id, spec, 0), Rollout())
        state.put(service)
        if owner.role != "admin":
            check_service(state, owner, service)
        admit(state, [service])
        return service


def dropped(state: State, framework: Framework, cause: str) -> Update:
    """For a task that never started, and may well on another offer."""
    return Update(
        lost_or(framework, "TASK_DROPPED"), state.now, reason="REASON_INVALID_OFFERS", message=cause
    )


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
    if service.intent is Intent.RUNNING and 0 <= grace_s != spec.task.stop_grace_s:
        revision = add_revision(
            state, service.id, replace(spec, task=replace(spec.task, stop_grace_s=grace_s)), 0
        )
        state.put(replace(service, revision=revision.id))
        for task in list(state.tasks_of[service.id]):
            state.put(replace(task, revision=revision.id))
