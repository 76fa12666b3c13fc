"""Revisions, and the verdict on each: rolled out, paused or rolled back."""

from hashlib import sha256

import msgspec
from msgspec.structs import replace

from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import is_lost, ready_at, trouble
from orlop.model.records import Progress, Revision, Rollout, Service, Task
from orlop.model.spec import ServiceSpec
from orlop.model.status import TaskState

# How many failures in a row condemn a task, where the file sets no policy. Programs often crash a few times
# while their database starts, and Compose users expect them to pull through.
_PATIENCE = {"": 1, "exit": 5, "start": 2, "unhealthy": 1, "time-limit": 1}


def add_revision(state: State, service_id: str, spec: ServiceSpec, restarts: int, note: str = "") -> Revision:
    number = 1 + max((revision.number for revision in state.revisions_of[service_id]), default=0)
    embodied = msgspec.msgpack.encode((spec.task, spec.mode, restarts), order="deterministic")
    shape = sha256(embodied).hexdigest()[:20]
    revision = Revision(
        state.new_id(), service_id, number, spec, shape, state.now, state.author, restarts, note
    )
    state.put(revision)
    return revision


def roll_to(state: State, service: Service, revision: Revision, rollout: Rollout) -> Service:
    """The service with another revision, not yet stored."""
    before, spec = state.revisions.get(service.revision), revision.spec
    run, next_run_at = service.run, service.next_run_at
    if before is None or before.spec.schedule != spec.schedule:
        next_run_at = 0
    if not spec.mode.is_job:
        run = 0
    elif not spec.schedule and (before is None or before.shape != revision.shape or not run):
        run += 1
    # Dependants must not take the last revision's progress for this one's.
    progress = Progress(wanted=max(1, service.replicas))
    return replace(
        service, revision=revision.id, rollout=rollout, progress=progress, run=run, next_run_at=next_run_at
    )


def roll_back(state: State, service: Service, target: Revision, rollout: Rollout) -> None:
    note = f"rollback to revision {target.number}"
    revision = add_revision(state, service.id, target.spec, target.restarts, note)
    state.put(roll_to(state, service, revision, rollout))
    state.record("rollback", f"{note}: {rollout.failure}" if rollout.failure else note, service.id)


def judge_failures(state: State, roster: Roster) -> None:
    service, rollout, policy = roster.service, roster.service.rollout, roster.policy
    if rollout.state != "rolling" or roster.spec.schedule:
        return
    failed = [
        task
        for task in roster.slots.values()
        if task.status.failures and task.id not in rollout.failed_tasks and _has_failed(roster, task)
    ]
    if not failed:
        return
    rollout = replace(rollout, failed_tasks=(*rollout.failed_tasks, *(task.id for task in failed)))
    if not (rollout.back and rollout.failure):
        rollout = replace(rollout, failure=trouble(failed[0]), last_output=failed[0].status.last_output)
    if policy.failure_action == "continue" or _is_within_ratio(roster, rollout):
        state.put(replace(service, rollout=rollout))
    elif (
        policy.failure_action == "rollback"
        and not rollout.back
        and service.good_revision in roster.outdated_revisions
    ):
        back = Rollout(back=True, failure=rollout.failure, last_output=rollout.last_output)
        roll_back(state, service, state.revisions[service.good_revision], back)
    else:
        state.put(replace(service, rollout=replace(rollout, state="failed")))
        state.record("failed", f"revision {roster.revision.number} failed: {trouble(failed[0])}", service.id)


def _has_failed(roster: Roster, task: Task) -> bool:
    if roster.is_outdated(task):
        return False
    if task.status.state is TaskState.FAILED:
        return True
    if roster.spec.mode.is_job:
        return False  # It has retries left.
    is_strict = roster.policy.monitor_s is not None or roster.policy.failure_action == "rollback"
    is_update = roster.service.good_revision in roster.outdated_revisions
    return task.status.failures >= (1 if is_strict and is_update else _PATIENCE[task.status.failure])


def _is_within_ratio(roster: Roster, rollout: Rollout) -> bool:
    return len(rollout.failed_tasks) <= roster.policy.max_failure_ratio * len(roster.slots)


def conclude(state: State, roster: Roster, progress: Progress) -> None:
    """Ends a rollout whose tasks are all in place, and have all been watched for long enough."""
    service, rollout = roster.service, roster.service.rollout
    if rollout.state == "done":
        return
    if not roster.spec.schedule and not _is_in_place(state, roster, progress):
        return
    if rollout.state == "rolling" and rollout.failed_tasks and not _is_within_ratio(roster, rollout):
        state.put(replace(service, rollout=replace(rollout, state="failed")))
        state.record("failed", f"revision {roster.revision.number} failed: {rollout.failure}", service.id)
        return
    done = replace(rollout, state="done", failed_tasks=()) if rollout.back else Rollout("done")
    state.put(replace(service, rollout=done, good_revision=service.revision))
    if service.good_revision != service.revision and not service.one_off:
        state.put(replace(roster.revision, rolled_out=True))
        state.record("deployed", f"revision {roster.revision.number} is rolled out", service.id)


def _is_in_place(state: State, roster: Roster, progress: Progress) -> bool:
    if progress.outdated or progress.pending or progress.leaving or roster.retiring:
        return False
    service = roster.service
    is_update = service.good_revision in roster.outdated_revisions
    monitor_s = (roster.policy.monitor_s or 0) if is_update else 0
    watched_until = 0.0
    for task in roster.slots.values():
        if (
            task.status.state is TaskState.COMPLETED
            or task.is_saved
            or (task.bound_to and is_lost(state, task))
        ):
            continue
        if task.id in service.rollout.failed_tasks and not roster.paused:
            continue
        ready = ready_at(task)
        # What has failed counts as mended only after a steady run, which its agent shows by clearing these.
        if ready is None or is_lost(state, task) or (roster.paused and task.status.failures):
            return False
        watched_until = max(watched_until, ready, task.since + monitor_s)
    if watched_until > state.now:
        state.agenda.wake_at(watched_until, service.id)
    return watched_until <= state.now
