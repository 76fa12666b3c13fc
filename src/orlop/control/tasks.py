"""Making tasks, sending them away, and telling how they are."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from orlop.control.state import State
from orlop.model.records import NodeState, Service, Task
from orlop.model.spec import ServiceSpec, UpdatePolicy
from orlop.model.status import Desired, Freeze, TaskState
from orlop.model.views import Address
from orlop.model.volumes import writes_local_data

# With no health check, a task must stay up this long to be ready: one that dies at once has not started.
STEADY_S = 1.0

SlotKey = int | str

_LOST = NodeState.LOST  # Looking a member up in its enum is slow.


def slot_key(task: Task) -> SlotKey:
    return task.bound_to or task.slot


def create(state: State, service: Service, revision: str, slot: SlotKey, replaces: str = "") -> Task:
    number, node = (0, slot) if isinstance(slot, str) else (slot, "")
    task = Task(
        state.new_id(),
        service.id,
        revision,
        number,
        state.now,
        since=state.now,
        bound_to=node,
        replaces=replaces,
        run=service.run,
    )
    state.put(task)
    return task


def order_freeze(task: Task, kind: Literal["", "pause", "suspend"]) -> Task:
    """The task with a new order, not yet stored. Its agent may know of later ones than the store does."""
    number = 1 + max(task.freeze.number, task.status.failed_freeze)
    return replace(task, freeze=Freeze(kind, number), setback=None)


def dismiss(state: State, task: Task, cause: str, desired: Desired = Desired.REMOVE) -> None:
    """A task that an agent may know stays on record, and keeps its room, until that agent confirms."""
    if task.node not in state.nodes:
        state.delete(task)
    elif task.desired is not desired and task.desired is not Desired.REMOVE:
        state.put(replace(task, desired=desired, cause=cause, since=state.now))


def replace_at_once(state: State, service: Service, task: Task, revision: str, cause: str) -> None:
    """For a task that serves nobody, so that there is nothing to gain by keeping it meanwhile."""
    dismiss(state, task, cause)
    create(state, service, revision, slot_key(task), replaces=task.id if task.node else task.replaces)


def ready_at(task: Task) -> float | None:
    status = task.status
    if status.state is not TaskState.RUNNING:
        return None
    if status.health == "healthy" or status.paused:  # Nothing should wait for a paused task's check.
        return task.since
    return None if status.health else task.since + STEADY_S


def is_ready(state: State, task: Task) -> bool:
    time = ready_at(task)
    return time is not None and time <= state.now


def is_lost(state: State, task: Task) -> bool:
    """Nothing can be learnt of it, since its node is lost or that node's engine is."""
    node = state.nodes.get(task.node)
    if node is None:
        return False
    return node.state is NodeState.LOST or state.spec(task).task.driver not in node.facts.drivers


def lost_among(state: State, tasks: Iterable[Task]) -> set[str]:
    """Those that are lost and have not finished. It is `is_lost`, made quick for many tasks."""
    nodes, revision, driver, lost = state.nodes, "", "", set()
    for task in tasks:
        if node := nodes.get(task.node):
            if task.revision != revision:
                revision, driver = task.revision, state.spec(task).task.driver
            if (node.state is _LOST or driver not in node.facts.drivers) and not task.finished:
                lost.add(task.id)
    return lost


def loss(state: State, task: Task) -> str:
    is_node_lost = state.nodes[task.node].state is NodeState.LOST
    return f"node {task.node} " + (
        "is lost" if is_node_lost else f"has lost its {state.spec(task).task.driver} driver"
    )


def may_be_running(task: Task) -> bool:
    return bool(task.node) and not task.finished


def is_never_twice(state: State, service_id: str, spec: ServiceSpec) -> bool:
    return (
        spec.never_twice
        or spec.mode.is_job
        or spec.task.driver == "vm"
        or writes_local_data(spec)
        or bool(state.image_volumes_of[service_id])
    )


def port_addresses(state: State, task: Task) -> list[Address]:
    addresses = []
    for endpoint in task.status.endpoints:
        host = endpoint.host_ip or state.nodes[task.node].facts.address
        address = f"[{host}]:{endpoint.port}" if ":" in host else f"{host}:{endpoint.port}"
        addresses.append(Address(endpoint.target, endpoint.protocol, address))
    return addresses


def shown_state(state: State, task: Task) -> str:
    """Its state as users see it, which also tells where it is headed."""
    status = task.status
    if task.finished or not task.node:
        return status.state.value
    if is_lost(state, task):
        return "lost"
    if task.leaving:
        return TaskState.STOPPING.value
    if status.state is not TaskState.RUNNING:
        return "resuming" if task.resumes and not status.attempt else status.state.value
    if task.freeze.kind == "suspend":
        return "suspending"
    if task.freeze.kind == "pause":
        return "paused" if status.paused else "pausing"
    return "unpausing" if status.paused and task.freeze.number else status.state.value


def stops_first(spec: ServiceSpec, policy: UpdatePolicy) -> bool:
    if policy.order:
        return policy.order == "stop-first"
    task = spec.task
    # Side by side, two of these would clash in a way that placement cannot see or cannot avoid.
    return (
        task.network_mode == "host"
        or any(network.ipv4_address or network.ipv6_address for network in task.networks)
        or (spec.mode.is_global and any(port.fixed for port in task.ports))
    )


def label(task: Task) -> str:
    """Such as web.3, or logs.node1 in a global service."""
    return f"{task.service.partition('/')[2]}.{slot_key(task)}"


def trouble(task: Task) -> str:
    return f"{label(task)} on {task.node}: {task.setback.message if task.setback else task.status.message}"
