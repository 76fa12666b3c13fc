"""What must come to hold once faults stop. Each function yields what does not hold yet."""

from collections import Counter
from random import Random

from msgspec.structs import replace

from orlop.control.core import Control
from orlop.control.directory import Directory
from orlop.model.records import Intent, Service, Task
from orlop.model.status import Desired, TaskState
from orlop.model.volumes import slot_data


def disagreements(run):
    """Between the store, the machines and the outside world. No user need do anything to end these."""
    state = run.leader.state
    for name, machine in run.machines.items():
        if machine.is_destroyed or name not in state.nodes:
            continue
        if state.nodes[name].state != "ready" or state.nodes[name].facts != machine.agent.facts:
            yield f"{name} is {state.nodes[name].state}, with {state.nodes[name].facts}"
        placed = {task.id: task for task in state.tasks_on[name]}
        if set(machine.running()) != {key for key, task in placed.items() if not task.finished}:
            yield f"{name} runs {machine.running()}, and should run {list(placed)}"
        for key in machine.tasks | placed:
            seen, stored = (tasks[key].status if key in tasks else None for tasks in (machine.tasks, placed))
            # An agent that has lost its records may count differently what no longer matters.
            if seen != stored and not (
                seen and stored and placed[key].finished and machine.tasks[key].finished
            ):
                yield f"{name} has {key} as {seen}, and the store as {stored}"
    for task in state.tasks.values():
        is_settled = task.finished or task.status.state is TaskState.RUNNING or not task.node
        is_starting = task.status.health == "starting" and not task.status.paused
        if task.desired is Desired.REMOVE or not is_settled or is_starting:
            yield f"{task.id} is {task.status.state}, and should {task.desired}"
    yield from _hook_debts(run, state)
    yield from _machine_debts(run, state)


def _machine_debts(run, state):
    for name in sorted(run.cloud.provider.machines.keys() ^ state.machines.keys()):
        yield f"the machine {name} is {'gone' if name in state.machines else 'paid for, and not on record'}"
    for record in (*state.machines.values(), *state.purchases.values()):
        if record.state not in ("joined", "answered", "abandoned"):
            yield f"{record.id} is {record.state}"


def _hook_debts(run, state):
    tasks = [task for task in state.tasks.values() if task.is_saved or (task.node and not task.finished)]
    live = {run.hooks.run_of(task.id) for task in tasks}
    if leaked := sorted(entry for entry in run.hooks.registered if entry[0] not in live):
        yield f"these were never destroyed: {leaked}"
    if missing := sorted({(key, name) for key in live for name in run.standing_hooks} - run.hooks.registered):
        yield f"these were destroyed too soon: {missing}"
    for hook_run in state.hook_runs.values():
        if hook_run.ahead:
            yield f"{hook_run} has calls to make"


def oversights(run):
    """A server that has just loaded the store looks at everything, so it finds whatever was overlooked."""
    leader = run.leader
    fresh = Control(run.store.records(), leader.epoch, 0, run.settings, Random(0), leader.wall_time)
    if fresh.state.occupancy.claims != leader.state.occupancy.claims:
        yield "the room that is counted as taken differs from what the records say"
    directory = Directory(fresh.state)
    for name in leader.links:
        known, true = run.machines[name].agent.picture.entries, directory.whole(name)
        for key in (key for key in known | true if known.get(key) != true.get(key)):
            yield f"{name} has {key} in its directory as {known.get(key)}, not {true.get(key)}"
    fresh.begin(leader.wall_time)
    for kind, _, before, after in fresh.plan().changes:
        if kind is Task or (kind is Service and _gist(before) != _gist(after)):
            yield f"a new server would change {before} to {after}"


def _gist(service):
    """Which of several causes is named may differ."""
    progress = service and replace(service.progress, trouble="", blocked=bool(service.progress.blocked))
    return service and (service.revision, service.rollout, progress, bool(service.waiting))


def shortfalls(run):
    """Every service is as its user last asked, but for tasks that really fit nowhere."""
    state = run.leader.state
    for service in state.services.values():
        spec, tasks = state.spec(service), list(state.tasks_of[service.id])
        if service.intent is Intent.REMOVED:
            yield f"{service.id} lingers"
        elif service.intent is Intent.STOPPED:
            yield from (
                f"{task.id} of the stopped {service.id} goes on" for task in tasks if not task.finished
            )
        elif not (spec.schedule or _awaits_dependency(state, service, spec)):
            yield from _shortfalls_of(state, service, spec, [t for t in tasks if t.run == service.run])


def _awaits_dependency(state, service, spec):
    others = [state.services.get(f"{service.app}/{dependency.service}") for dependency in spec.depends_on]
    return service.rollout.state != "done" and any(
        other is None
        or other.intent is not Intent.RUNNING
        or other.rollout.state != "done"
        or other.rollout.failure
        or other.progress.ready < other.progress.wanted
        for other in others
    )


def _shortfalls_of(state, service, spec, tasks):
    holders = [task for task in tasks if task.desired is Desired.RUN]
    wanted = len(state.nodes) if spec.mode.is_global else service.replicas
    if len(holders) != wanted:
        yield f"{service.id} has {len(holders)} of {wanted} slots"
    if waiting := [task for task in holders if not task.node]:
        if room := _room_for(state, service, waiting, tasks):
            yield f"{service.id} waits beside room on {room}: {service.waiting or service.progress}"
        return
    if service.rollout.state != "done":
        yield f"the rollout of {service.id} is {service.rollout.state}: {service.progress}"
    for task in tasks:
        if task.desired is not Desired.RUN or state.spec(task).task != spec.task:
            yield f"{task.id} of {service.id} is left over"
        elif task.status.state in (TaskState.STOPPED, TaskState.SUSPENDED) or (
            not task.finished and not _allows(state, spec, task.node)
        ):
            yield f"{task.id} of {service.id} is {task.status.state} on {task.node}"


def _allows(state, spec, node):
    return not spec.placement.constraints or state.nodes[node].all_labels["zone"] == "x"


def _room_for(state, service, waiting, tasks):
    """The nodes, found by brute force. A gang that has yet to start needs room for all of its tasks."""
    room = [node for node in state.nodes if any(_seats(state, service, task, node) for task in waiting)]
    if state.spec(service).placement.gang and not any(task.replaces in state.tasks for task in waiting):
        return room if sum(_seats(state, service, waiting[0], node) for node in room) >= len(waiting) else []
    return room


def _seats(state, service, task, node):
    spec, resources = state.spec(task), state.nodes[node].facts.resources
    data = {item.name for item in slot_data(service.app, spec, task.slot)}
    pins = {volume.node for volume in state.volumes.values() if volume.pinned and volume.name in data}
    if pins - {node} or task.bound_to not in ("", node) or not _allows(state, spec, node):
        return 0
    if saved := state.tasks.get(task.resumes):
        store = saved.status.saved_in if saved.finished else state.nodes[saved.node].facts.guest_store
        if state.nodes[node].facts.guest_store != store if store else node != saved.node:
            return 0
    # Its own predecessor would make way for it.
    others = [
        other
        for other in state.tasks.values()
        if node in (other.node, other.held_on)
        and not other.finished
        and other.id not in (task.id, task.replaces)
    ]
    alike = sum(other.service == task.service for other in others)
    if (alike and any(port.fixed for port in spec.task.ports)) or alike >= (
        spec.placement.max_per_node or 99
    ):
        return 0
    asked, shares = spec.task.reservations, Counter()
    for other in others:
        shares.update(dict.fromkeys(other.devices, state.spec(other).task.reservations.get("gpu", 0)))
    if "gpu" in asked and all(
        shares[device] + asked["gpu"] > 1 for device in range(int(resources.get("gpu", 0)))
    ):
        return 0
    free = resources["cpu"] - sum(state.spec(other).task.reservations.get("cpu", 0) for other in others)
    return max(0, int(free // asked["cpu"])) if "cpu" in asked else 1


def leftovers(run):
    state = run.leader.state
    for table in (state.apps, state.services, state.revisions, state.tasks, state.hook_runs):
        yield from (f"{record} is left" for record in table.values())
    scaling = state.pools["default"].scaling
    holding = {volume.node for volume in state.volumes.values()}
    if scaling and len(state.nodes) > scaling.min_nodes:
        yield from (f"{name} is kept for nothing" for name in state.machines if name not in holding)
    yield from (f"the lease of {holder} is left" for holder in state.leases if holder not in state.nodes)
