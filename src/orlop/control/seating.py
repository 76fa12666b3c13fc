"""Asks the placement engine for nodes on behalf of pending tasks, and records its answers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from orlop import placement
from orlop.control import ceilings, hook_runs, resuming, steering, volumes
from orlop.control.requests import by_pool, named_pools, varied
from orlop.control.state import State
from orlop.control.tasks import label, may_be_running
from orlop.model.records import Intent, Service, Task
from orlop.model.status import TaskState, TaskStatus

_ASSIGNED = TaskStatus(TaskState.ASSIGNED)


class Party(NamedTuple):
    """Pending tasks that are alike to the engine, and its requests for them: one for each kind of pool."""

    service: Service
    tasks: list[Task]
    requests: list[placement.Request]
    tie: volumes.Tie | None


class Seat(NamedTuple):
    task: Task
    request: placement.Request
    node: str
    devices: tuple[int, ...]
    reason: str


class Refusal(NamedTuple):
    tasks: list[Task]
    explanation: placement.Explanation | None
    note: str = ""

    @property
    def summary(self) -> str:
        return ": ".join(filter(None, (self.note, self.explanation.summary if self.explanation else "")))


def parties(state: State, service: Service, tasks: list[Task]) -> Iterator[Party]:
    """Made one at a time, since where one party goes may pin the data of the next."""
    by_revision: dict[str, list[Task]] = {}
    for task in tasks:
        if task.resumes:
            yield _resuming_party(state, service, task)
        else:
            by_revision.setdefault(task.revision, []).append(task)
    for revision, group in by_revision.items():
        spec = state.revisions[revision].spec
        requests = by_pool(state.occupancy.request(revision), state.pools, spec)
        if spec.mode.is_global or not volumes.has_data(state, service, spec):
            for alike, steered in steering.steer(state, service, group, requests):
                yield Party(service, alike, steered, None)
            continue
        requests = steering.avoiding(state, requests)
        for task in group:
            tie = volumes.tie_of(state, service, spec, task.slot)
            nodes = volumes.nodes_for(state, tie)
            yield Party(service, [task], [only_on(request, nodes) for request in requests], tie)


def _resuming_party(state: State, service: Service, task: Task) -> Party:
    """Its disks, if it has any of its own, are where its memory is."""
    requests = by_pool(state.occupancy.request(task.revision), state.pools, state.spec(task))
    choices = resuming.nodes_for(state, task)
    return Party(service, [task], [only_on(each, nodes) for nodes in choices for each in requests], None)


def only_on(request: placement.Request, nodes: list[str] | None) -> placement.Request:
    if nodes is None:
        return request
    allowed = tuple(node for node in nodes if request.nodes is None or node in request.nodes)
    return replace_fields(request, nodes=allowed)


def choose(state: State, party: Party) -> tuple[list[Seat], Refusal | None]:
    """Finds nodes for as many as fit, and changes nothing."""
    if obstacle := _obstacle(state, party):
        return [], Refusal(party.tasks, None, obstacle)
    engine, left, seats = state.occupancy.engine, party.tasks, list[Seat]()
    explanation = None
    for request in party.requests:
        if left[0].bound_to:
            result = engine.choose_each(request, [task.bound_to for task in left])
            by_node = {task.bound_to: task for task in left}
            seated = [by_node.pop(node) for node in result.nodes]
            left = list(by_node.values())
        else:
            # A waiver tries nodes that have been tried already, and must see the seats found there.
            with _counted(engine, seats) if request.waive else nullcontext():
                result = engine.choose(varied(request, count=len(left), scan_from=state.cluster.scan_from))
            seated, left = left[: len(result.nodes)], left[len(result.nodes) :]
        for task, node, devices, reason in zip(
            seated, result.nodes, result.devices, result.reasons, strict=True
        ):
            seats.append(Seat(task, request, node, tuple(devices), reason))
        if not left:
            return seats, None
        explanation = explanation or result.explanation
    return seats, Refusal(left, explanation, _whereabouts(state, party))


@contextmanager
def _counted(engine: placement.Cluster, seats: list[Seat]) -> Iterator[None]:
    for seat in seats:
        engine.add(seat.request, [seat.node], [seat.devices])
    try:
        yield
    finally:
        for seat in seats:
            engine.remove(seat.request, [seat.node], [seat.devices])


def _whereabouts(state: State, party: Party) -> str:
    return volumes.whereabouts(state, party.tie) if party.tie else resuming.whereabouts(state, party.tasks[0])


def _obstacle(state: State, party: Party) -> str:
    if not party.requests:
        spec = state.spec(party.tasks[0])
        if too_large := ceilings.refusal(named_pools(state.pools, spec), spec):
            return too_large
        return "every pool is exclusive, and the service names none"
    for name in party.tie.names if party.tie else ():
        for volume in volumes.copies(state, name):
            node = state.nodes[volume.node]
            if volume.pinned and node.condition != "ready":
                return (
                    f"its data ({name}) is on node {node.id}, which is {node.condition}; "
                    f"it waits for that node, unless you run `orlop volume forget {name}`"
                )
            # A service that was renamed must let go of its data before the new one opens it.
            for task in volumes.users_of(state, volume):
                if state.services[task.service].intent is Intent.REMOVED and may_be_running(task):
                    return f"waiting for {label(task)} to let go of {name}"
    return ""


def assign(state: State, party: Party, seats: list[Seat]) -> None:
    if not seats:
        return
    _pass_the_turn(state, seats[-1])
    spec, now = state.spec(party.tasks[0]), state.now
    place = _whereabouts(state, party)
    for task, request, node, devices, reason in seats:
        reserved = None if spec.task.reservations or not request.resources else dict(request.resources)
        state.put(
            replace(
                task,
                node=node,
                devices=devices,
                reserved=reserved,
                held_on="",
                status=_ASSIGNED,
                since=now,
                placed_at=now,
                reason=place or reason,
            )
        )
        if state.hooks:
            hook_runs.begin(state, state.tasks[task.id])
        if party.tie:
            volumes.claim(state, party.service.app, node, party.tie.written, pin=True)
        elif task.bound_to and spec.task.mounts:
            volumes.claim(
                state, party.service.app, node, volumes.names_of(state, party.service, spec, 0), pin=False
            )


def _pass_the_turn(state: State, last: Seat) -> None:
    if last.request.strategy in ("fewest-tasks", "most-tasks") and not last.request.target:
        names = list(state.nodes)
        state.put(replace(state.cluster, scan_from=names[(names.index(last.node) + 1) % len(names)]))


def hold(state: State, seat: Seat) -> None:
    """Keeps room for a task that cannot have it yet."""
    reserved = None if state.spec(seat.task).task.reservations else dict(seat.request.resources) or None
    state.put(replace(seat.task, held_on=seat.node, devices=seat.devices, reserved=reserved))


def release(state: State, task: Task) -> None:
    task = state.tasks[task.id]
    if task.held_on:
        state.put(replace(task, held_on="", devices=(), reserved=None))
