"""A node is drained, then removed, and its machine is on record until the provider says that it is gone.

A dead node is the exception: it stays until then, since only that shows that its work runs no more.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from orlop.control import nodes, steering
from orlop.control.planner import Release
from orlop.control.resuming import saved_on
from orlop.control.scaling.purchases import keep_sample
from orlop.control.state import State
from orlop.control.tasks import label, may_be_running
from orlop.model.records import Availability, Machine, Node, NodeState

_CHECK_DRAIN_S = 10.0
_LONGEST_DRAIN_S = 3600.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 300.0


def machine_of(state: State, node: Node) -> Machine | None:
    """A node that merely has the name of a machine that we bought is not that machine."""
    machine = state.machines.get(node.id)
    return machine if machine and machine.token == node.token else None


def why_kept(state: State, node: Node) -> str:
    """What a release would destroy. Completes "the node stays, because ..."."""
    for volume in state.volumes_on[node.id]:
        if (volume.app or volume.pinned) and not volume.forgotten:
            return f"it holds the data {volume.name}"
    if saved := saved_on(state, node.id):
        return f"it holds the memory of a suspended guest of {saved[0].service}"
    if node.role == "manager" or node.facts.address in state.findings.servers:
        return "a server runs there"
    if node.strangers:
        return "it runs tasks that this store does not know"
    machine = machine_of(state, node)
    if machine and machine.pool != node.pool:
        return f"it was moved out of the pool {machine.pool}, which bought it"
    if machine and not machine.handle:
        return "its provider has not yet said that it made it"
    if node.availability is not Availability.ACTIVE and not (
        machine and machine.state in ("draining", "releasing")
    ):
        return f"an operator has left it {node.availability.value}"
    return "it is reserved" if node.reserved_for else ""


def begin(state: State, release: Release) -> None:
    """The decision was made on a picture, so it is dropped if the node has changed since."""
    node = state.nodes.get(release.node)
    machine = node and machine_of(state, node)
    if not node or not machine or why_kept(state, node):
        return
    if machine.state == "dead" and node.state is NodeState.LOST:
        state.put(replace(machine, state="releasing", since=state.now, reason=release.reason))
    elif machine.state == "joined" and _is_as_pictured(state, node, release):
        state.put(replace(machine, state="draining", since=state.now, reason=release.reason))
        for move in release.moves:
            steering.direct(state, move, f"node {node.id} is being released")
    else:
        return
    state.put(replace(node, availability=Availability.DRAINING))
    state.record("releasing", f"the node is to be released, because {release.reason}", node=node.id)


def _is_as_pictured(state: State, node: Node, release: Release) -> bool:
    live = {task.id for task in state.tasks_on[node.id] if may_be_running(task) and not task.bound_to}
    return (
        node.state is NodeState.READY
        and not (state.holds_on[node.id] or state.moving_to[node.id])
        and live == {move.work for move in release.moves}
        and all(steering.may_direct(state, move) for move in release.moves)
    )


def follow(state: State) -> float:
    """Takes each machine a step further where it can. Returns when to look again."""
    next_at = math.inf
    for machine in list(state.machines.values()):
        if machine.state in ("booting", "releasing"):
            continue
        node = state.nodes.get(machine.id)
        if node is None or node.token != machine.token:
            if machine.handle:
                state.put(replace(machine, state="releasing", since=state.now, reason="its node was removed"))
            elif machine.purchase not in state.purchases:
                state.delete(machine)
        elif machine.state == "draining":
            next_at = min(next_at, _follow_drain(state, machine, node))
    return next_at


def _follow_drain(state: State, machine: Machine, node: Node) -> float:
    if why := _why_call_off(state, machine, node):
        state.put(replace(machine, state="joined", since=state.now))
        if node.availability is Availability.DRAINING:
            state.put(replace(node, availability=Availability.ACTIVE))
        for task in list(state.tasks_on[node.id]):
            steering.call_off(state, task)
        state.record("kept", f"the node is kept after all: {why}", node=node.id)
    elif any(map(may_be_running, state.tasks_on[node.id])):
        return state.now + _CHECK_DRAIN_S
    else:
        if not node.facts.problem:
            keep_sample(state, machine.pool, machine.type, node.facts)
        nodes.remove_node(state, node.id)
        state.put(replace(machine, state="releasing", since=state.now))
    return math.inf


def _why_call_off(state: State, machine: Machine, node: Node) -> str:
    if node.availability is not Availability.DRAINING:
        return f"an operator has made it {node.availability.value}"
    if node.state is NodeState.LOST:
        return "it is lost"
    if why := why_kept(state, node):
        return why
    for task in filter(may_be_running, state.tasks_on[node.id]):
        if why := steering.why_stuck(state, task):
            return why
        if state.now > machine.since + _LONGEST_DRAIN_S:
            return f"{label(task)} has not left in an hour"
    return ""


def confirmed(state: State, names: Sequence[str], gone: Sequence[str], trouble: str = "") -> None:
    """Takes the provider's answer about these machines. Those that it did not confirm are tried again."""
    for machine in [state.machines[name] for name in names if name in state.machines]:
        if machine.handle in gone:
            node = state.nodes.get(machine.id)
            if node and node.token == machine.token:
                nodes.forget_node(state, node)
            state.delete(machine)
            state.record("released", f"the machine was released, because {machine.reason}", node=machine.id)
            continue
        cause = trouble or "the provider did not say that it is gone"
        if cause != machine.trouble:
            state.record("warning", f"the machine could not be released yet: {cause}", node=machine.id)
        wait_s = min(_FIRST_RETRY_S * 2 ** min(machine.attempts, 10), _LONGEST_RETRY_S)
        state.put(replace(machine, attempts=machine.attempts + 1, retry_at=state.now + wait_s, trouble=cause))
