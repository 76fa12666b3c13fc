"""One service's tasks, sorted into the parts that they play."""

from orlop.control.state import State
from orlop.control.tasks import SlotKey, is_never_twice, lost_among, stops_first
from orlop.model.records import Service, Task
from orlop.model.spec import UpdatePolicy
from orlop.model.status import Desired


class Roster:
    """A snapshot: once a step has changed anything, the reconcile begins again with a new one."""

    def __init__(self, state: State, service: Service) -> None:
        self.service = service
        self.revision = state.revisions[service.revision]
        self.spec = self.revision.spec
        self.never_twice = is_never_twice(state, service.id, self.spec)
        self.slots: dict[SlotKey, Task] = {}
        self.retiring: dict[SlotKey, Task] = {}
        self.saved: dict[SlotKey, Task] = {}  # Retiring too, but suspended, or on the way to it.
        self.leaving: list[Task] = []
        self.earlier: list[Task] = []  # Of a job's earlier runs.
        for task in state.tasks_of[service.id]:
            if task.desired is Desired.RUN and task.run == service.run:
                self.slots[task.bound_to or task.slot] = task
            elif task.leaving:
                self.leaving.append(task)
            elif task.run != service.run:
                self.earlier.append(task)
            elif task.is_saved or (task.freeze.kind == "suspend" and not task.finished):
                self.saved[task.bound_to or task.slot] = task
            else:
                self.retiring[task.bound_to or task.slot] = task
        self.lost = lost_among(state, self.slots.values())  # The ids of slots' tasks that have not finished.
        # A job is not updated task by task: a new shape is a new run.
        self.outdated_revisions = {
            revision.id
            for revision in state.revisions_of[service.id]
            if revision.shape != self.revision.shape and not self.spec.mode.is_job
        }

    @property
    def paused(self) -> bool:
        return self.service.rollout.state == "failed"

    @property
    def revision_for_new_tasks(self) -> str:
        """While an update is paused, a task that must be replaced comes back as what is known to work."""
        good = self.service.good_revision
        return good if self.paused and good in self.outdated_revisions else self.service.revision

    @property
    def policy(self) -> UpdatePolicy:
        rollout = self.service.rollout
        return self.spec.rollback if rollout.back and rollout.state != "done" else self.spec.update

    @property
    def stops_first(self) -> bool:
        return stops_first(self.spec, self.policy) or (self.never_twice and not self.policy.order)

    def is_outdated(self, task: Task) -> bool:
        return task.revision in self.outdated_revisions
