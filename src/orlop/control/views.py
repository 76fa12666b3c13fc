"""The state as users see it.

A long listing is an iterator that works on copies. It may be gone through after later commits, and still
shows the state as it was when it was asked for.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

import msgspec
from msgspec import UNSET

from orlop.control import hook_runs, volumes
from orlop.control.apps import find_services, is_visible
from orlop.control.network import address_of, node_network
from orlop.control.occupancy import Claim
from orlop.control.state import State
from orlop.control.tasks import is_lost, may_be_running, port_addresses, shown_state
from orlop.model import views
from orlop.model.errors import NotFound
from orlop.model.records import Event, Intent, Node, Pool, Service, Task, Volume
from orlop.model.snapshot import outline
from orlop.model.spec import Port, ServiceSpec
from orlop.model.status import Desired, TaskState

_FEW = 500  # So many views take a few milliseconds.


def _copy(state: State) -> State:
    """All that the view of a task or a service reads. Records are frozen, so they are shared."""
    copy = State(state.settings, state.random, state.now)
    copy.nodes.update(state.nodes)
    copy.services.update(state.services)
    copy.revisions.update(state.revisions)
    copy.leases.update(state.leases)
    copy.addresses.guests.update(state.addresses.guests)
    for run in state.hook_run_of.all():
        copy.hook_run_of.update(run.id, None, run.task.id, run)
    return copy


def task_view(state: State, task: Task) -> views.TaskView:
    status, service = task.status, state.services[task.service]
    shown = shown_state(state, task)
    message = task.cause or (task.setback.message if task.setback else "") or status.message or status.warning
    if not task.node:
        message = _wait(service) or service.progress.blocked
    elif shown not in ("lost", "stopping") and (run := hook_runs.run_of(state, task.id)) and run.ahead:
        message = hook_runs.describe(run)
    addresses = port_addresses(state, task) if status.state is TaskState.RUNNING else []
    return views.TaskView(
        task.id,
        service.app,
        service.name,
        task.slot,
        task.node or None,
        shown,
        status.health,
        state.revisions[task.revision].number,
        status.attempt,
        addresses[0].address if addresses else None,
        addresses,
        list(task.devices) if task.node else [],
        status.exit_code,
        status.failure,
        message,
        task.since,
        status.pid or UNSET,
        task.move_to or UNSET,
        ip=address_of(state, task) or UNSET,
    )


def _wait(service: Service) -> str:
    return service.waiting and "; ".join(filter(None, (service.waiting, service.supply)))


def task_views(
    state: State, services: Iterable[Service], *, past: bool = False, node: str = "", limit: int | None = None
) -> Iterable[views.TaskView]:
    """Those that are past are the tasks of earlier runs, those replaced when their node was lost, and those
    whose guest another task is resuming."""
    keys = {service.id: None for service in services}
    if node:
        groups = [[task for task in state.tasks_on[node] if task.service in keys]]
    else:
        groups = [list(state.tasks_of[key]) for key in sorted(keys)]
    if sum(map(len, groups)) <= _FEW:
        return list(islice(_task_views(state, groups, past), limit))
    return islice(_task_views(_copy(state), groups, past), limit)


def _task_views(state: State, groups: list[list[Task]], past: bool) -> Iterator[views.TaskView]:
    for group in groups:
        group.sort(key=attrgetter("service", "slot", "bound_to", "id"))
        yield from (task_view(state, task) for task in group if past or not _is_past(state, task))


def _is_past(state: State, task: Task) -> bool:
    if task.status.state is TaskState.SUSPENDED and task.desired is not Desired.RUN:
        return True
    is_of_earlier_run = task.finished and task.run != state.services[task.service].run
    return is_of_earlier_run or (task.leaving and is_lost(state, task))


def find_task(state: State, task_id: str) -> Task:
    if task_id not in state.tasks:
        raise NotFound(f"there is no task {task_id}", "See `orlop ps`.")
    return state.tasks[task_id]


def service_view(state: State, service: Service) -> views.ServiceView:
    revision, progress, rollout = state.revisions[service.revision], service.progress, service.rollout
    spec = revision.spec
    shown = _service_state(service, spec)
    has_failed = shown in ("failed", "rolled-back", "rolling-back")
    message = (
        (rollout.failure if has_failed else "") or _wait(service) or progress.blocked or progress.trouble
    )
    return views.ServiceView(
        service.app,
        service.name,
        spec.mode.value,
        spec.task.image,
        revision.number,
        shown,
        rollout.state != "rolling" if service.intent is Intent.RUNNING else not progress.leaving,
        progress.wanted,
        progress.pending,
        progress.running - progress.paused,
        progress.ready - progress.paused,
        progress.completed,
        progress.failed,
        progress.outdated,
        [_port_text(port) for port in spec.task.ports if port.published],
        message,
        rollout.last_output if has_failed else "",
        service.one_off,
        service.owner,
    )


def _service_state(service: Service, spec: ServiceSpec) -> views.ServiceState:
    progress, rollout = service.progress, service.rollout
    if service.intent is Intent.REMOVED:
        return "removing"
    if service.intent is Intent.STOPPED:
        return "stopping" if progress.leaving else "stopped"
    if rollout.state == "failed":
        return "failed"
    if rollout.back and (rollout.state == "rolling" or rollout.failure):
        return "rolling-back" if rollout.state == "rolling" else "rolled-back"
    if service.waiting or progress.blocked:
        return "waiting"
    if rollout.state == "rolling":
        return "updating" if service.good_revision not in ("", service.revision) else "starting"
    if spec.schedule:
        return "scheduled"
    if progress.failed and progress.failed + progress.completed >= progress.wanted:
        return "failed"
    if progress.completed >= progress.wanted > 0:
        return "completed"
    if progress.paused + progress.suspended >= progress.wanted > 0:
        return "paused" if progress.paused else "suspended"
    is_whole = progress.ready - progress.paused + progress.completed >= progress.wanted
    return "ready" if is_whole or (spec.mode.is_job and not progress.failed) else "degraded"


def _port_text(port: Port) -> str:
    published = f"{port.published}-{port.published_end}" if port.published_end else str(port.published)
    host = f"[{port.host_ip}]" if ":" in port.host_ip else port.host_ip
    return f"{host}{':' if host else ''}{published}:{port.target}/{port.protocol}"


def service_views(state: State, services: Iterable[Service]) -> Iterable[views.ServiceView]:
    shown = sorted(filter(is_visible, services), key=attrgetter("id"))
    if len(shown) <= _FEW:
        return [service_view(state, service) for service in shown]
    copy = _copy(state)
    return (service_view(copy, service) for service in shown)


def service_detail(state: State, app: str, name: str) -> views.ServiceDetail:
    """Without its tasks, which may be many."""
    (service,) = find_services(state, app, [name])
    revisions = [
        views.RevisionView(
            r.number, r.created_at, r.author, r.spec.task.image, r.note, r.id == service.revision
        )
        for r in sorted(state.revisions_of[service.id], key=lambda revision: revision.number)
    ]
    user = state.users.get(state.author)
    is_stranger = user and user.role != "admin" and user.id != service.owner
    spec = msgspec.to_builtins(outline(state.spec(service)) if is_stranger else state.spec(service))
    return views.ServiceDetail(service_view(state, service), spec, revisions, [])


def node_view(state: State, node: Node) -> views.NodeView:
    return _node_view(node, state.tasks_on[node.id], state.occupancy.claims, node_network(state, node))


def node_views(state: State) -> Iterator[views.NodeView]:
    claims = state.occupancy.claims.copy()
    found = [
        (node, list(state.tasks_on[name]), node_network(state, node))
        for name, node in sorted(state.nodes.items())
    ]
    return (_node_view(node, tasks, claims, network) for node, tasks, network in found)


def _node_view(
    node: Node, tasks: Iterable[Task], by_task: dict[str, Claim], network: views.NodeNetwork
) -> views.NodeView:
    claims = [claim for task in tasks if (claim := by_task.get(task.id))]
    reserved: dict[str, float] = {}
    for claim in claims:
        for name, amount in claim.request.resources.items():
            reserved[name] = round(reserved.get(name, 0) + amount, 3)
    facts = node.facts
    return views.NodeView(
        node.id,
        node.state.value,
        node.availability.value,
        facts.problem,
        node.pool,
        node.role,
        facts.address,
        facts.platform,
        node.all_labels,
        list(facts.drivers),
        facts.resources,
        reserved,
        list(node.reserved_for),
        len(claims),
        list(node.strangers),
        facts.version,
        network,
    )


def drain_view(state: State, node: Node) -> views.DrainView:
    view = views.DrainView(node.id, [], [], [], {})
    for task in filter(may_be_running, state.tasks_on[node.id]):
        service = state.services[task.service]
        if task.leaving:
            group = view.moving
        elif state.spec(task).mode.is_job:
            group = view.jobs
        elif not task.bound_to and volumes.pinned_node(state, service, task):
            group = view.pinned
        else:
            group = view.moving
            if cause := service.waiting or service.progress.blocked or service.progress.trouble:
                view.stuck[service.id] = cause
        group.append(task_view(state, task))
    if view.pinned:
        # Global tasks stay for as long as anything else does.
        view.moving[:] = [task for task in view.moving if task.slot]
    return view


def pool_view(state: State, pool: Pool) -> views.PoolView:
    count = sum(node.pool == pool.id for node in state.nodes.values())
    return views.PoolView(
        pool.id,
        pool.strategy,
        pool.overcommit,
        pool.exclusive,
        pool.default_reservation,
        pool.ceiling,
        count,
        pool.allow_privileged,
        pool.rebalance,
        pool.scaling.provider if pool.scaling else "",
    )


def volume_view(volume: Volume) -> views.VolumeView:
    view = views.VolumeView(volume.name, volume.node, volume.app, "found", volume.used_by)
    if volume.forgotten:
        return msgspec.structs.replace(view, state="forgotten")
    if volume.app:
        return msgspec.structs.replace(view, state="pinned" if volume.pinned else "in-use")
    return view


def event_view(event: Event) -> views.EventView:
    return views.EventView(*msgspec.structs.astuple(event))
