"""Why a service, task or node is as it is. A wait is explained by trying again now, so it is never stale."""

from datetime import UTC, datetime

from orlop.control import hook_runs, network, replica_scaling, seating, views
from orlop.control.scaling import explain
from orlop.control.state import State
from orlop.control.tasks import label, may_be_running
from orlop.model.records import Intent, Node, Service, Task
from orlop.model.units import format_amount, format_duration, plural
from orlop.model.views import Placed, Why

_MOST_TASKS = 100


def why_service(state: State, service: Service) -> Why:
    view = views.service_view(state, service)
    summary = f"{view.state}: {view.ready} of {plural(view.replicas, 'replica')} ready"
    if view.completed:
        summary += f", {view.completed} completed"
    if service.intent is not Intent.RUNNING:
        summary = view.state
    if view.message:
        summary += f"; {view.message}"
    tasks = sorted(
        state.tasks_of[service.id], key=lambda task: (not task.status.failures, task.slot, task.id)
    )
    details = hook_runs.explain(state, service.id) + replica_scaling.details(state, service)
    if service.next_run_at:
        details.append(f"next run: {datetime.fromtimestamp(service.next_run_at, UTC):%Y-%m-%d %H:%M:%S} UTC")
    if view.last_output:
        details += ["its last output:", *(f"  {line}" for line in view.last_output.splitlines())]
    if len(tasks) > _MOST_TASKS:
        details.append(f"{_MOST_TASKS} of its {len(tasks):,} tasks are shown")
    placed = [_placed(state, task) for task in tasks[:_MOST_TASKS] if task.node]
    return _with_wait(
        state, service, [t for t in tasks if not t.node], Why(service.id, summary, details, placed)
    )


def why_task(state: State, task: Task) -> Why:
    view = views.task_view(state, task)
    summary = f"{view.state} for {format_duration(max(0, state.now - task.since))}"
    if view.message:
        summary += f"; {view.message}"
    details = []
    if task.status.failure and task.status.last_output:
        details = ["its last output:", *(f"  {line}" for line in task.status.last_output.splitlines())]
    why = Why(f"{label(task)} ({task.id})", summary, details, [_placed(state, task)] if task.node else [])
    return why if task.node else _with_wait(state, state.services[task.service], [task], why)


def _placed(state: State, task: Task) -> Placed:
    return Placed(views.task_view(state, task), task.reason)


def _with_wait(state: State, service: Service, pending: list[Task], why: Why) -> Why:
    queued = {task.id for task in state.agenda.queue.get(service.id, ())}
    tasks = [task for task in pending if task.id in queued]
    if not tasks:
        return why
    with state.occupancy.without(task.id for task in tasks):
        refusals = (seating.choose(state, party)[1] for party in seating.parties(state, service, tasks))
        refusal = next(filter(None, refusals), None)
    waited = format_duration(max(0, state.now - tasks[0].created_at))
    details = [f"{plural(len(tasks), 'task')} waiting, for {waited}"]
    explanation = refusal.explanation if refusal else None
    if refusal and refusal.note:
        details.append(refusal.note)
    if explanation:
        details += [line.strip() for line in str(explanation).splitlines()[1:]]
    details += _holds(state.holds_on.all())
    return Why(
        why.subject,
        why.summary,
        details + why.details,
        why.tasks,
        explanation.to_dict() if explanation else None,
    )


def _holds(tasks: list[Task]) -> list[str]:
    pairs = dict.fromkeys((task.held_on, task.service) for task in tasks)
    return [f"room on {node} is held for {service}" for node, service in list(pairs)[:10]]


def why_node(state: State, node: Node) -> Why:
    view = views.node_view(state, node)
    is_open = node.condition == "ready"
    summary = "ready, and takes new work" if is_open else f"takes no new work, because it is {node.condition}"
    pool = state.pools[node.pool]
    details = [f"pool: {pool.id}{', only for services that name it' if pool.exclusive else ''}"]
    for name, total in view.resources.items():
        ratio = pool.overcommit.get(name, 1)
        used = format_amount(name, view.reserved.get(name, 0))
        line = f"{name}: {used} of {format_amount(name, total * ratio)} reserved"
        details.append(line if ratio == 1 else f"{line} (overcommit ratio {ratio:g})")
    if node.reserved_for:
        details.append(f"reserved for {', '.join(node.reserved_for)}")
    details += [f"no {driver} driver: {cause}" for driver, cause in node.facts.missing_drivers.items()]
    details += network.describe(view.network)
    details += node.facts.warnings
    details += explain.node_details(state, node)
    details += _holds(list(state.holds_on[node.id]))
    details += [f"holds the data {volume.name}" for volume in state.volumes_on[node.id] if volume.pinned]
    details += [f"runs {s.app}/{s.service} ({s.id}), which this store does not know" for s in node.strangers]
    details += _turned_away(state, node)
    tasks = [task for task in state.tasks_on[node.id] if may_be_running(task)]
    return Why(f"node {node.id}", summary, details, [_placed(state, task) for task in tasks[:_MOST_TASKS]])


def _turned_away(state: State, node: Node) -> list[str]:
    lines = []
    for service_id, tasks in list(state.agenda.queue.items())[:10]:
        with state.occupancy.without([tasks[0].id]):
            party = next(seating.parties(state, state.services[service_id], tasks[:1]))
            results = [state.occupancy.engine.choose_each(request, [node.id]) for request in party.requests]
        if results and not any(result.nodes for result in results):
            explanation = results[0].explanation
            lines.append(
                f"{service_id} waits, and cannot run here: {explanation.nearest or explanation.summary}"
            )
    return lines
