"""Puts a snapshot's work back on the nodes where it was."""

from msgspec.structs import asdict, replace

from orlop.control.rollouts import add_revision, roll_to
from orlop.control.state import State
from orlop.model.records import App, Rollout, Service, Task, Volume
from orlop.model.snapshot import PlacedTask, RunningService, Snapshot
from orlop.model.status import FINISHED, TaskState, TaskStatus

RESTORED = "it was there in the snapshot"


def restore_work(state: State, snapshot: Snapshot) -> None:
    """A deploy would check and place it afresh, so the records are written as they were."""
    for volume in snapshot.volumes:
        state.put(Volume(f"{volume.node}/{volume.name}", pinned=True, exists=True, **asdict(volume)))
    for found in snapshot.services:
        service = _restore_service(state, found)
        for task in found.tasks:
            _restore_task(state, service, task)


def _restore_service(state: State, found: RunningService) -> Service:
    key, spec = f"{found.app}/{found.spec.name}", found.spec
    state.put(App(found.app, found.owner))
    revision = add_revision(state, key, spec, 0)
    service = Service(key, found.app, spec.name, "", spec.replicas, found.owner, good_revision=revision.id)
    service = roll_to(state, service, revision, Rollout("done"))
    if spec.schedule and found.tasks:
        service = replace(service, run=1)
    state.put(service)
    return service


def _restore_task(state: State, service: Service, task: PlacedTask) -> None:
    spec = state.spec(service)
    state.put(
        Task(
            state.new_id(),
            service.id,
            service.revision,
            task.slot,
            state.now,
            task.node,
            status=TaskStatus(task.state if task.state in FINISHED else TaskState.ASSIGNED),
            since=state.now,
            placed_at=state.now,
            devices=task.gpus,
            reserved=None if task.reserved == spec.task.reservations else task.reserved,
            bound_to=task.node if spec.mode.is_global else "",
            run=service.run,
            reason=RESTORED,
        )
    )
