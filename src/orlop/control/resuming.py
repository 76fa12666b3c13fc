"""Handing a guest from one task to the next with its memory, in a resume or in a move.

The successor names its predecessor in `resumes`. In a move, the predecessor is suspended only once the
scheduler has found room for the successor. It then retires, but stays on record until the successor runs:
its agent deletes the saved memory along with it, and after a failed resume it holds the slot again.
"""

from msgspec.structs import replace

from orlop.control import volumes
from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import create, dismiss, is_lost, label, order_freeze, slot_key
from orlop.model.records import Availability, Node, NodeState, Setback, Task
from orlop.model.status import Desired, TaskState

# After a failed suspend a move waits this long, since each try stops the guest for a moment.
_RETRY_S = 60.0
_NOT_YET_RUN = (TaskState.PENDING, TaskState.ASSIGNED, TaskState.PREPARING)


def create_successor(state: State, task: Task, replaces: str = "") -> str:
    new = create(state, state.services[task.service], task.revision, slot_key(task), replaces)
    new = replace(new, resumes=task.id)
    state.put(order_freeze(new, "pause") if task.freeze.kind == "pause" else new)
    return new.id


def can_carry(state: State, roster: Roster, task: Task) -> bool:
    """Whether a move can take its memory along."""
    if (
        roster.spec.task.driver != "vm"
        or task.status.state is not TaskState.RUNNING
        or roster.is_outdated(task)
    ):
        return False
    store = state.nodes[task.node].facts.guest_store
    others = (
        state.nodes[name] for name in volumes.eligible_nodes(state, roster.service) if name != task.node
    )
    return bool(store) and any(node.facts.guest_store == store and _is_staying(node) for node in others)


def _is_staying(node: Node) -> bool:
    return node.state is not NodeState.LOST and node.availability is not Availability.DRAINING


def must_stay(task: Task) -> bool:
    """A move waits for a suspend that is under way, and for a while after one that has failed."""
    return task.freeze.kind == "suspend" or (task.setback is not None and not task.finished)


def follow(state: State, roster: Roster) -> None:
    for key, old in roster.saved.items():
        _hand_over(state, old, roster.slots.get(key))
    for task in (*roster.slots.values(), *roster.retiring.values()):
        if task.resumes and not task.node and not _is_kept(state, task.resumes):
            dismiss(state, task, "what it was to resume has been given up")
        elif task.setback and not task.finished:
            _follow_setback(state, roster, task, task.setback)


def _is_kept(state: State, task_id: str) -> bool:
    return task_id in state.tasks and not state.tasks[task_id].leaving


def _hand_over(state: State, old: Task, new: Task | None) -> None:
    if not old.is_saved and old.status.state is not TaskState.RUNNING:
        dismiss(state, old, old.cause)  # It went down before it was saved, so there is no memory to carry.
    elif new is None:
        state.put(replace(old, desired=Desired.RUN, cause=""))
    elif new.resumes != old.id:
        dismiss(state, old, "another task has taken its slot")
    elif new.status.failure == "resume":
        message = f"it could not resume on {new.node}: {new.status.message}"
        dismiss(state, new, message)
        state.put(replace(old, desired=Desired.RUN, cause="", setback=Setback(message, state.now, new.node)))
    elif new.status.attempt or new.status.state not in _NOT_YET_RUN:
        dismiss(state, old, f"it was resumed on {new.node}")
        state.record("resumed", f"{label(new)} was resumed", new.service, new.id, new.node)


def _follow_setback(state: State, roster: Roster, task: Task, setback: Setback) -> None:
    successor = roster.slots.get(slot_key(task))
    if successor and successor.resumes == task.id:
        dismiss(state, successor, setback.message)
    elif setback.time + _RETRY_S <= state.now:
        state.put(replace(task, setback=None))
    else:
        state.agenda.wake_at(setback.time + _RETRY_S, task.service)


def note_failed_freeze(state: State, task: Task) -> None:
    """Takes back an order that its agent could not carry out."""
    status, kind = task.status, task.freeze.kind
    if status.failed_freeze and status.failed_freeze == task.freeze.number:
        message = f"it could not {kind or 'unpause'}: {status.freeze_error}"
        task = order_freeze(task, "pause" if status.paused else "")
        state.put(replace(task, setback=Setback(message, state.now)))
        state.record("task-failed", f"{label(task)}: {message}", task.service, task.id, task.node)


def awaited(state: State, task: Task) -> str:
    """Why a pending successor cannot be given a node yet, if so."""
    old = state.tasks.get(task.resumes)
    if old is None or old.finished or old.freeze.kind != "suspend":
        return ""
    if is_lost(state, old):
        return f"{label(old)} was being suspended on {old.node}, which does not answer"
    return f"waiting for {label(old)} to be suspended on {old.node}"


def nodes_for(state: State, task: Task) -> list[list[str] | None]:
    """The nodes that can reach its memory, the better choices first. None is any."""
    old = state.tasks.get(task.resumes)
    if old is None:
        return [None]
    store = old.status.saved_in if old.finished else state.nodes[old.node].facts.guest_store
    if not store:
        return [[old.node]]
    nodes = [node.id for node in state.nodes.values() if node.facts.guest_store == store]
    if old.setback and old.setback.node in nodes:
        return [[name for name in nodes if name != old.setback.node], nodes]
    return [nodes]


def whereabouts(state: State, task: Task) -> str:
    old = state.tasks.get(task.resumes)
    if old is None:
        return ""
    if old.finished and not old.status.saved_in:
        return f"its memory is saved on {old.node}"
    return f"it takes its memory along, through the folder that {old.node} shares"


def saved_on(state: State, node: str) -> list[Task]:
    """Suspended guests whose memory would be lost with the node."""
    return [task for task in state.tasks_on[node] if task.is_saved and not task.status.saved_in]
