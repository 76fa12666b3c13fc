"""Replacing tasks that work: in updates, drains and other moves alike, within one budget per service.

The successor is always made first, and its predecessor is marked as retiring. Even stop-first, the
predecessor is stopped only once the scheduler has found room for the successor, so a change that cannot be
placed never takes a service down.
"""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from orlop.control import resuming, volumes
from orlop.control.dependencies import unmet_dependency
from orlop.control.requests import open_pools
from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import (
    SlotKey,
    create,
    dismiss,
    is_lost,
    is_ready,
    may_be_running,
    ready_at,
    replace_at_once,
)
from orlop.model.records import Availability, Node, Task
from orlop.model.status import Desired, TaskState

UPDATED = "the service was updated"


def adopt_revision(state: State, roster: Roster) -> None:
    """A change that needs no restart reaches the tasks where they are."""
    current = roster.revision
    for task in roster.slots.values():
        if task.revision != current.id and state.revisions[task.revision].shape == current.shape:
            state.put(replace(task, revision=current.id))


def finish_moves(state: State, roster: Roster) -> None:
    for key, old in roster.retiring.items():
        new = roster.slots.get(key)
        if old.finished or (is_lost(state, old) and not roster.never_twice):
            dismiss(state, old, old.cause)
        elif new is None:
            state.put(replace(old, desired=Desired.RUN, cause=""))
        elif roster.is_outdated(new) and not roster.paused:
            dismiss(state, new, UPDATED)
        elif is_ready(state, new) or new.status.state is TaskState.COMPLETED or _is_tolerated(roster, new):
            dismiss(state, old, old.cause)
    for key, task in roster.slots.items():
        if task.replaces and key not in roster.retiring:
            _release_budget(state, roster, task)


def _is_tolerated(roster: Roster, task: Task) -> bool:
    """It has failed, and the file says to go on regardless."""
    return task.id in roster.service.rollout.failed_tasks and not roster.paused


def _release_budget(state: State, roster: Roster, task: Task) -> None:
    old = state.tasks.get(task.replaces)
    if old and may_be_running(old) and not is_lost(state, old):
        return
    # One that has failed for good keeps the budget, or each slot in turn could be given up for the like.
    is_over = task.status.state is TaskState.COMPLETED or task.is_saved or _is_tolerated(roster, task)
    ready = task.since if is_over else ready_at(task)
    if ready is not None:
        if ready + roster.policy.delay_s <= state.now:
            state.put(replace(task, replaces=""))
        else:
            state.agenda.wake_at(ready + roster.policy.delay_s, task.service)


def begin_moves(state: State, roster: Roster) -> None:
    if roster.spec.mode.is_job:
        return
    causes = _causes(state, roster)
    for key in roster.retiring:
        if key not in causes and not roster.slots[key].node:
            dismiss(state, roster.slots[key], "the move is no longer needed")
    if not causes:
        return
    budget = _budget_left(state, roster)
    revision = roster.revision_for_new_tasks
    for key, cause in causes.items():
        task = roster.slots[key]
        if key in roster.retiring:
            continue
        if not _is_serving(task):
            replace_at_once(state, roster.service, task, revision, cause)
        elif cause != UPDATED and volumes.pinned_node(state, roster.service, task):
            if state.nodes[task.node].stop_pinned:
                replace_at_once(state, roster.service, task, revision, cause)
        elif budget > 0 and not resuming.must_stay(task):
            budget -= 1
            state.put(replace(task, desired=Desired.RETIRE, cause=cause))
            if cause != UPDATED and resuming.can_carry(state, roster, task):
                resuming.create_successor(state, task, replaces=task.id)
            else:
                create(state, roster.service, revision, key, replaces=task.id)


def _is_serving(task: Task) -> bool:
    """Or about to: one that is merely slow to start may be all that the service has."""
    is_down = task.status.state is not TaskState.RUNNING or task.status.health in ("starting", "unhealthy")
    return may_be_running(task) and not (is_down and task.status.failures)


def _budget_left(state: State, roster: Roster) -> int:
    if not roster.policy.parallelism:
        return len(roster.slots)
    failed, stops_first = roster.service.rollout.failed_tasks, roster.stops_first
    disrupted = sum(
        bool(task.replaces)
        or (
            stops_first
            and may_be_running(task)
            and not roster.is_outdated(task)
            and not is_ready(state, task)
        )
        for task in roster.slots.values()
        if task.id not in failed or (roster.paused and stops_first)
    )
    return roster.policy.parallelism - disrupted


def can_update(state: State, task: Task) -> bool:
    """A global task is left as it is while its node takes no new work."""
    node = state.nodes.get(task.bound_to)
    return node is None or node.condition == "ready"


def _causes(state: State, roster: Roster) -> dict[SlotKey, str]:
    """Why each slot's present task should give way, in the order in which they should."""
    incumbents = roster.slots | roster.retiring
    causes = {} if roster.spec.mode.is_global else _misplaced(state, roster, incumbents)
    if roster.outdated_revisions and not roster.paused and not unmet_dependency(state, roster):
        for key in sorted(incumbents):
            if roster.is_outdated(incumbents[key]) and can_update(state, incumbents[key]):
                causes[key] = UPDATED
    return causes


def _misplaced(state: State, roster: Roster, incumbents: dict[SlotKey, Task]) -> dict[SlotKey, str]:
    wishes, pools = roster.spec.placement, None
    has_rules = not roster.paused and bool(
        wishes.constraints or wishes.nodes or wishes.target or wishes.affinity or wishes.anti_affinity
    )
    verdicts: dict[str, str] = {}
    seen: dict[str, int] = {}
    causes = {}
    for key, task in incumbents.items():
        node = state.nodes.get(task.node)
        if node is None or task.finished:
            continue
        if pools is None:
            pools = {pool.id for pool in open_pools(state.pools, roster.spec)}
        if task.move_to:
            causes[key] = task.move_cause
        elif node.availability is Availability.DRAINING:
            causes[key] = f"node {node.id} is draining"
        elif node.pool not in pools and not roster.paused:
            causes[key] = f"node {node.id} is not in one of the service's pools"
        elif has_rules:
            if node.id not in verdicts:
                verdicts[node.id] = _broken_rule(state, roster, node)
            if verdicts[node.id]:
                causes[key] = verdicts[node.id]
        if wishes.max_per_node and key not in causes and not roster.paused:
            seen[node.id] = seen.get(node.id, 0) + 1
            if seen[node.id] > wishes.max_per_node:
                causes[key] = f"node {node.id} has more than {wishes.max_per_node} of the service's tasks"
    return causes


def _broken_rule(state: State, roster: Roster, node: Node) -> str:
    request = state.occupancy.request(roster.service.revision)
    # Reserving a node keeps others' new tasks off it, and moves none that are there.
    standing = replace_fields(request, user=node.reserved_for[0]) if node.reserved_for else request
    # Nor does a fault of its network, since stopping a task that may have nowhere to go would mend nothing.
    if not state.occupancy.engine.allows(replace_fields(standing, networked=False), node.id):
        return f"node {node.id} no longer meets the service's placement rules"
    if not (request.affinity or request.anti_affinity):
        return ""
    here = [task for task in state.tasks_on[node.id] if may_be_running(task)]
    for other in request.anti_affinity:
        if other != request.name and any(t.service == other and t.desired is Desired.RUN for t in here):
            return f"{other} runs on node {node.id} too"
    for other in request.affinity:
        is_elsewhere = any(may_be_running(task) and not task.leaving for task in state.tasks_of[other])
        if is_elsewhere and not any(task.service == other and not task.leaving for task in here):
            return f"{other} no longer runs on node {node.id}"
    return ""
