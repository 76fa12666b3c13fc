"""Which slots a service has."""

from collections import Counter
from itertools import count, islice

from orlop.control import volumes
from orlop.control.requests import by_pool
from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import (
    create,
    dismiss,
    is_lost,
    is_ready,
    loss,
    may_be_running,
    replace_at_once,
    slot_key,
)
from orlop.model.records import Availability, Node, Task
from orlop.model.status import Desired


def replace_lost(state: State, roster: Roster) -> None:
    """A task that must never run twice keeps its slot instead, as does one with nowhere else to go."""
    if not roster.lost or roster.never_twice or roster.spec.mode.is_global:
        return
    for key, task in roster.slots.items():
        if task.id in roster.lost:
            cause = loss(state, task)
            state.record("replaced", f"{cause}, so the task is replaced", task.service, task.id, task.node)
            if key in roster.retiring:
                dismiss(state, task, cause)
            else:
                replace_at_once(state, roster.service, task, roster.revision_for_new_tasks, cause)


def resize(state: State, roster: Roster) -> None:
    for task in roster.leaving:
        if task.desired is Desired.STOP:
            dismiss(state, task, "the service was started again")
    if roster.spec.schedule and not roster.service.run:
        for task in [*roster.slots.values(), *roster.retiring.values()]:
            dismiss(state, task, "the service now runs on a schedule")
    elif roster.spec.mode.is_global:
        _cover_nodes(state, roster)
    else:
        _match_count(state, roster)


def _room_for_more(roster: Roster) -> int | None:
    if not (roster.spec.max_concurrent and roster.spec.mode.is_job):
        return None
    return max(0, roster.spec.max_concurrent - sum(not task.finished for task in roster.slots.values()))


def _vacate(state: State, roster: Roster, task: Task, cause: str) -> None:
    dismiss(state, task, cause)
    if old := roster.retiring.get(slot_key(task)):
        dismiss(state, old, cause)


def _match_count(state: State, roster: Roster) -> None:
    if bound := [task for task in roster.slots.values() if task.bound_to]:
        for task in bound:
            _vacate(state, roster, task, "the service is no longer global")
        return
    missing = roster.service.replicas - len(roster.slots)
    if missing > 0:
        free = islice((number for number in count(1) if number not in roster.slots), missing)
        revision = roster.revision_for_new_tasks
        for number in islice(free, _room_for_more(roster)):
            create(state, roster.service, revision, number)
    elif missing < 0:
        for task in _victims(state, roster, -missing):
            _vacate(state, roster, task, "the service was scaled down")


def _victims(state: State, roster: Roster, wanted: int) -> list[Task]:
    tasks = sorted(roster.slots.values(), key=lambda task: -task.slot)
    if volumes.has_data_per_slot(state, roster.service, roster.spec):
        # Growing again takes the lowest free numbers, and must find the data that these leave.
        return tasks[:wanted]
    # A slot in mid-move is judged by the task that serves it.
    serving = {task.id: roster.retiring.get(task.slot, task) for task in tasks}
    tiers: list[list[Task]] = [[], [], [], []]
    for task in tasks:
        tiers[_usefulness(state, serving[task.id])].append(task)
    victims = (tiers[0] + tiers[1])[:wanted]
    for tier in tiers[2:]:
        if len(victims) + len(tier) <= wanted:
            victims += tier
        elif len(victims) < wanted:
            victims += _lowest_ranked(state, roster, tier, victims, wanted - len(victims))
    return victims


def _usefulness(state: State, task: Task) -> int:
    if not task.node:
        return 0
    if task.finished or is_lost(state, task):
        return 1
    is_unwell = task.status.failures > 0 or task.status.health in ("starting", "unhealthy")
    return 2 if is_unwell and not is_ready(state, task) else 3


def _lowest_ranked(
    state: State, roster: Roster, tier: list[Task], gone: list[Task], wanted: int
) -> list[Task]:
    # A slot whose successor has no node yet, or has failed, holds no place to be ranked by.
    candidates = [task for task in tier if may_be_running(task)]
    chosen = [task for task in tier if not may_be_running(task)][:wanted]
    on_node: dict[str, list[Task]] = {}
    for task in sorted(candidates, key=lambda task: (not roster.is_outdated(task), -task.slot)):
        on_node.setdefault(task.node, []).append(task)
    plain = state.occupancy.request(roster.service.revision)
    request = next(iter(by_pool(plain, state.pools, roster.spec)), plain)  # No pool may be open to it now.
    with state.occupancy.without(task.id for task in gone):
        among = {node: len(tasks) for node, tasks in on_node.items()}
        nodes = state.occupancy.engine.victims(request, wanted - len(chosen), among) if among else []
    return chosen + [task for node, taken in Counter(nodes).items() for task in on_node[node][:taken]]


def _cover_nodes(state: State, roster: Roster) -> None:
    requests = by_pool(state.occupancy.request(roster.service.revision), state.pools, roster.spec)
    eligible = {name: None for request in requests for name in state.occupancy.engine.eligible(request)}
    for key, task in roster.slots.items():
        node = state.nodes.get(task.bound_to)
        if node is None or (key not in eligible and not (task.node and node.reserved_for)):
            _vacate(state, roster, task, "its node no longer suits the service")
        elif not task.node and key not in roster.retiring and node.condition != "ready":
            dismiss(state, task, f"its node is {node.condition}")
        elif not roster.spec.mode.is_job and _is_emptied(state, node):
            _vacate(state, roster, task, f"node {node.id} was drained")
    bare = (name for name in eligible if name not in roster.slots and state.nodes[name].condition == "ready")
    for name in islice(bare, _room_for_more(roster)):
        create(state, roster.service, roster.revision_for_new_tasks, name)


def _is_emptied(state: State, node: Node) -> bool:
    """Global tasks leave last, since the others may need them for their logs or their traffic."""
    return node.availability is Availability.DRAINING and not any(
        may_be_running(task) and not task.bound_to for task in state.tasks_on[node.id]
    )
