"""Which hook calls each task is due. These are intents: the server makes a call only once it is committed.

A run is stored in the commit that gives a task its node, and outlives the task until every hook whose create
call may have been made has had its destroy call. A hook counts as owed before it is called, so a crash can
repeat a call, or bring a destroy call with no create before it, but can never lose one.
"""

from typing import NamedTuple

from msgspec.structs import replace

from orlop.control.network import address_of, allot
from orlop.control.state import State
from orlop.control.tasks import is_lost, is_never_twice, port_addresses
from orlop.model.hooks import HookEvent, HookTask
from orlop.model.records import HookRun, Task, TaskHook
from orlop.model.status import TaskState
from orlop.model.units import plural

_MOST_EXPLAINED = 10


class Step(NamedTuple):
    """One call, however often it must be tried."""

    run: str
    hook: str
    event: HookEvent
    starts: int

    @property
    def key(self) -> str:
        return f"{self.run}.{self.hook}.{self.event}{self.starts if self.event == 'start' else ''}"


def next_step(run: HookRun) -> Step | None:
    return Step(run.id, run.ahead[0], run.event, run.starts) if run.ahead else None


def in_order(state: State) -> list[TaskHook]:
    return sorted(state.hooks.values(), key=lambda hook: (hook.spec.order, hook.id))


def run_of(state: State, task_id: str) -> HookRun | None:
    return next(iter(state.hook_run_of[task_id]), None)


def is_held(state: State, task: Task) -> bool:
    """Its agent must not hear of it yet."""
    return holds(state.hook_runs.get(task.id)) and not task.leaving


def holds(run: HookRun | None) -> bool:
    return run is not None and run.event == "create" and bool(run.ahead)


def begin(state: State, task: Task) -> None:
    """For a task that has just been given its node."""
    if task.resumes:
        return  # The guest has been created, and its run passes to this task once that has it running.
    if task.id in state.addresses.guests:
        allot(state)  # So that the create call has its address.
    seen = _describe(state, task)
    names = tuple(hook.id for hook in in_order(state) if _applies(hook, seen))
    if names:
        state.put(HookRun(task.id, task.service, seen, ahead=names, owed=names[:1]))


def _applies(hook: TaskHook, task: HookTask) -> bool:
    filters = ((hook.spec.apps, task.app), (hook.spec.pools, task.pool), (hook.spec.drivers, task.driver))
    return not hook.removed and all(not wanted or value in wanted for wanted, value in filters)


def _describe(state: State, task: Task) -> HookTask:
    service, spec, node = state.services[task.service], state.spec(task), state.nodes[task.node]
    return HookTask(
        task.id,
        service.app,
        service.name,
        task.slot,
        spec.task.driver,
        spec.task.image,
        service.owner,
        spec.labels | spec.task.labels,
        node.pool,
        node.id,
        node.facts.address,
        address_of(state, task),
        tuple(port_addresses(state, task)),
    )


def follow(state: State, service_id: str) -> None:
    """Makes the calls due that the service's tasks have earned by starting or ending."""
    for run in [run for run in state.hook_runs_of[service_id] if run.event != "destroy"]:
        task = state.tasks.get(run.task.id)
        if heir := _heir(state, run, task):
            task, run = heir, replace(run, task=replace(run.task, id=heir.id))
            state.put(run)
        if task is None or _is_over(state, task):
            go_on(state, replace(_afresh(run), event="destroy"), run.owed[::-1])
        elif task.status.state is TaskState.RUNNING and not holds(run) and _has_news(state, run, task):
            told = tuple(name for name in run.owed if _wants_starts(state.hooks[name]))
            run = replace(_afresh(run), event="start", starts=run.starts + 1, task=_describe(state, task))
            go_on(state, run, told)


def _heir(state: State, run: HookRun, task: Task | None) -> Task | None:
    """The task that has taken over a suspended guest. One that fails to resume it leaves it where it was."""
    if run.task.driver != "vm" or (task and task.status.state is not TaskState.SUSPENDED):
        return None
    for other in state.tasks_of[run.service]:
        if other.resumes == run.task.id and not _is_over(state, other):
            has_run = other.status.state in (TaskState.RUNNING, TaskState.SUSPENDED)
            return other if has_run or task is None or task.leaving else None
    return None


def _is_over(state: State, task: Task) -> bool:
    """On a lost node, that is when the cluster no longer waits to hear that it has stopped."""
    if task.status.state is TaskState.SUSPENDED:
        return task.leaving
    return task.finished or (
        task.leaving and is_lost(state, task) and not is_never_twice(state, task.service, state.spec(task))
    )


def _has_news(state: State, run: HookRun, task: Task) -> bool:
    told, node = run.task, state.nodes[task.node]
    # This is asked of every task at every reconcile, and judging an address is dear.
    ip = told.ip if told.ip and task.status.ip == told.ip else address_of(state, task)
    whereabouts = node.id, node.facts.address, ip, tuple(port_addresses(state, task))
    return not run.starts or whereabouts != (told.node, told.node_ip, told.ip, told.ports)


def _wants_starts(hook: TaskHook) -> bool:
    return hook.spec.after_start and not hook.removed


def _afresh(run: HookRun) -> HookRun:
    return replace(run, failures=0, error="")


def go_on(state: State, run: HookRun, ahead: tuple[str, ...]) -> None:
    """Stores the run with these calls ahead of it."""
    if ahead[:1] != run.ahead[:1]:
        run = _afresh(run)
    owed = run.owed
    if run.event == "create" and ahead and ahead[0] not in owed:
        owed += ahead[:1]
    if owed:
        state.put(replace(run, ahead=ahead, owed=owed))
    else:
        state.delete(run)


def pass_call(state: State, run: HookRun) -> None:
    go_on(state, replace(run, owed=run.owed[:-1]) if run.event == "destroy" else run, run.ahead[1:])
    drop_unused_hooks(state)


def drop_unused_hooks(state: State) -> None:
    for hook in [hook for hook in state.hooks.values() if hook.removed and not state.hook_debts[hook.id]]:
        state.delete(hook)


def note_outcome(state: State, step: Step, error: str) -> None:
    """The outcome of a call that is no longer wanted, or that is already stored, changes nothing."""
    run = state.hook_runs.get(step.run)
    if run is None or next_step(run) != step:
        return
    if not error:
        pass_call(state, run)
        return
    run = replace(run, failures=run.failures + 1, error=error)
    state.put(run)
    if run.failures == 1:
        state.record("hook-failed", describe(run), run.service, run.task.id, run.task.node)


def describe(run: HookRun) -> str:
    call = f"the {run.event} call of the hook {run.ahead[0]}"
    whose = f"{run.task.service}.{run.task.slot or run.task.node}"
    if not run.failures:
        return f"{whose} waits for {call}"
    times = f" {plural(run.failures, 'time')}" if run.failures > 1 else ""
    return f"{call} has failed{times} for {whose}: {run.error}"


def hold_up(state: State, service_id: str, event: HookEvent) -> str:
    runs = state.hook_runs_of[service_id]
    return next((describe(run) for run in runs if run.failures and run.event == event), "")


def explain(state: State, service_id: str) -> list[str]:
    """For `why`."""
    due = sorted((run for run in state.hook_runs_of[service_id] if run.ahead), key=lambda r: not r.failures)
    lines = [f"task {run.task.id}: {describe(run)}" for run in due[:_MOST_EXPLAINED]]
    if len(due) > _MOST_EXPLAINED:
        lines.append(f"hooks are due for {len(due) - _MOST_EXPLAINED:,} more tasks")
    if due and due[0].failures:
        lines.append("a failed call is tried again; an admin can mend the hook, or `orlop hook skip TASK`")
    return lines
