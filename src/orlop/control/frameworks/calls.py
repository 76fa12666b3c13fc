"""What a subscribed framework's calls do."""

from orlop.control.frameworks import events, launching, registry, updates
from orlop.control.frameworks.master import Master, Session
from orlop.control.frameworks.offers import Offer, Taker
from orlop.control.frameworks.resources import total
from orlop.control.frameworks.translation import seconds
from orlop.control.state import State
from orlop.model import mesos
from orlop.model.errors import Forbidden, Invalid, OrlopError
from orlop.model.records import Framework, Update

# These need a commit. The others are answered from committed state, and so in step with stored updates.
WRITES = ("ACCEPT", "KILL", "SHUTDOWN", "ACKNOWLEDGE", "TEARDOWN", "UPDATE_FRAMEWORK")

_REFUSE_S = 5.0
_LAUNCHES = ("LAUNCH", "LAUNCH_GROUP")


class Unsupported(OrlopError):
    code = "unsupported"
    http_status = 501


def session_of(master: Master, state: State, call: mesos.Call, token_id: str, stream_id: str) -> Session:
    owner, framework = registry.principal_of(state, token_id), state.frameworks.get(call.framework_id)
    if framework is None or framework.removed_at or framework.owner != owner.id:
        raise Invalid(f"{owner.id} has no framework {call.framework_id[:300]}")
    session = master.sessions.get(framework.id)
    if session is None:
        raise Forbidden("the framework is not subscribed")
    if stream_id != session.id:
        raise Invalid(
            "the header Mesos-Stream-Id is missing, or is not that of the framework's present stream"
        )
    return session


def handle(master: Master, state: State, session: Session, call: mesos.Call) -> list[events.Event]:
    """Returns the events that answer it, which are to be sent once its changes are committed."""
    framework, taker = state.frameworks[session.framework], master.allocator.takers[session.framework]
    match call.payload:
        case mesos.Accept() as accept:
            return _accept(master, state, taker, accept)
        case mesos.Decline(offer_ids, filters):
            for offer in _take_offers(master, taker, offer_ids):
                master.allocator.refuse(taker, offer.node, offer.resources, state.now, _refuse_s(filters))
        case mesos.Roles(roles):
            _suppress_or_revive(master, taker, call.type == "SUPPRESS", roles)
        case mesos.TaskName(task_id, agent_id, policy):
            return _kill(state, framework, task_id.value, agent_id.value, policy)
        case mesos.Shutdown(executor_id, agent_id):  # A command's executor has the id of its task.
            _kill(state, framework, executor_id.value, agent_id.value, mesos.KillPolicy())
        case mesos.Acknowledge(_, task_id, uuid):
            updates.acknowledge(state, f"{framework.id}/{task_id.value}", uuid)
        case mesos.Reconcile(tasks):
            names = {task.task_id.value: task.agent_id.value for task in tasks}
            names = names or {record.name: record.node for record in state.launched_by[framework.id]}
            return [_reconciled(state, framework, name, node) for name, node in names.items()]
        case mesos.ReconcileOperations(operations):
            ids = (operation.operation_id.value for operation in operations)
            return [
                events.operation_status(each, "OPERATION_UNKNOWN", "Orlop keeps no operations")
                for each in ids
            ]
        case mesos.Subscribe() as update:
            _update_framework(master, state, taker, update)
        case _:
            _handle_bare(state, session, call.type)
    return []


def _handle_bare(state: State, session: Session, kind: str) -> None:
    """The rest need no deed: Mesos ignores REQUEST too, and they answer events that Orlop never sends."""
    if kind == "TEARDOWN":
        session.is_leaving = True
        registry.remove(state, session.framework, "it asked to be torn down")
    elif kind == "MESSAGE":
        raise Unsupported("Orlop runs no custom executors, so there is nobody to take a message")
    elif kind == "UNKNOWN":
        raise Unsupported("the call is of type UNKNOWN")


def _refuse_s(filters: mesos.Filters) -> float:
    return min(filters.refuse_seconds, mesos.YEAR_S) if filters.refuse_seconds >= 0 else _REFUSE_S


def _take_offers(master: Master, taker: Taker, ids: tuple[mesos.Id, ...]) -> list[Offer]:
    offers = [taker.offers[each.value] for each in dict.fromkeys(ids) if each.value in taker.offers]
    for offer in offers:
        master.allocator.withdraw(offer)
    return offers


def _accept(master: Master, state: State, taker: Taker, call: mesos.Accept) -> list[events.Event]:
    answers = [_unsupported(operation) for operation in call.operations if operation.type not in _LAUNCHES]
    framework, offers = state.frameworks[taker.framework.id], _take_offers(master, taker, call.offer_ids)
    tasks = [(operation.type, task) for operation in call.operations for task in operation.tasks]
    if fault := _fault_in(state, offers, len(call.offer_ids)):
        refusal = launching.dropped(state, framework, fault)
        return answers + [events.update(task.task_id.value, task.node, refusal) for _, task in tasks]
    node = state.nodes[offers[0].node]
    launcher = launching.Launcher(state, framework, node, total(offer.resources for offer in offers))
    for kind, task in tasks:
        if news := launcher.launch(task) if kind == "LAUNCH" else _no_groups(state):
            answers.append(events.update(task.task_id.value, task.node, news))
    master.allocator.refuse(taker, node.id, launcher.left, state.now, _refuse_s(call.filters))
    return answers


def _unsupported(operation: mesos.Operation) -> events.Event:
    message = f"Orlop does not support the operation {operation.type}"
    if operation.id is None:
        raise Unsupported(f"{message}, so the call has had no effect")  # No event could tell of it.
    return events.operation_status(operation.id.value, "OPERATION_ERROR", message)


def _no_groups(state: State) -> Update:
    message = "Orlop does not launch task groups"
    return Update("TASK_ERROR", state.now, reason="REASON_TASK_GROUP_INVALID", message=message)


def _fault_in(state: State, offers: list[Offer], named: int) -> str:
    if not offers or len(offers) < named or offers[0].node not in state.nodes:
        return "an offer was rescinded, already used, named twice, or never made"
    if len({(offer.node, offer.role) for offer in offers}) > 1:
        return "offers that are accepted together must be of one agent and one role"
    return ""


def _suppress_or_revive(master: Master, taker: Taker, suppress: bool, roles: tuple[str, ...]) -> None:
    if strange := set(roles) - set(taker.framework.roles):
        raise Invalid(f"the role {min(strange)[:300]!r} is not one of the framework's")
    if suppress:
        taker.suppressed.update(roles or taker.framework.roles)
    else:
        taker.suppressed.difference_update(roles or taker.framework.roles)
        taker.filters.clear()
        master.allocator.look_again()


def _kill(
    state: State, framework: Framework, name: str, node: str, policy: mesos.KillPolicy
) -> list[events.Event]:
    record = state.framework_tasks.get(f"{framework.id}/{name}")
    if record is None:
        return [_reconciled(state, framework, name, node)]
    if updates.is_live(record):
        if policy.grace_period:
            launching.set_grace(state, record, seconds(policy.grace_period, 0))
        updates.kill(state, record)
    return []


def _reconciled(state: State, framework: Framework, name: str, node: str) -> events.Event:
    news = updates.reconciled(state, framework, name, node)
    record = state.framework_tasks.get(f"{framework.id}/{name}")
    return events.task_update(state, record, news) if record else events.update(name, node, news)


def _update_framework(master: Master, state: State, taker: Taker, call: mesos.Subscribe) -> None:
    info, framework = call.framework_info, taker.framework
    given = (info.user, info.checkpoint, info.principal or framework.owner)
    if given != (framework.user, framework.checkpoint, framework.owner):
        raise Invalid("a framework's user, checkpoint and principal cannot change")
    registry.register(state, call, state.users[framework.owner], master.allocator.pool)
    taker.suppressed = set(call.suppressed_roles)
    master.allocator.look_again()
