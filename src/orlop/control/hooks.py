"""What admins ask of hooks."""

from msgspec.structs import replace

from orlop.control import hook_runs
from orlop.control.nodes import find_pool
from orlop.control.state import State
from orlop.model.errors import Conflict, Invalid, NotFound
from orlop.model.hooks import MAX_HOOKS, HookFailure, HookView
from orlop.model.records import TaskHook
from orlop.model.validation import suggestion

_MOST_SHOWN = 100


def set_hook(state: State, hook: TaskHook) -> None:
    """A changed hook also serves the calls that are still owed, which is how a broken one is mended."""
    is_new = hook.id not in state.hooks
    if is_new and len(state.hooks) >= MAX_HOOKS:
        raise Invalid(f"a cluster may have {MAX_HOOKS} hooks", "Remove one with `orlop hook rm`.")
    for pool in hook.spec.pools:
        find_pool(state, pool)
    state.put(hook)
    state.record("hook", f"the hook {hook.id} was {'added' if is_new else 'changed'}")


def remove_hook(state: State, name: str, *, force: bool = False) -> int:
    """Unless forced, it lingers for the destroy calls that it is owed. Returns how many those are."""
    if name not in state.hooks:
        raise NotFound(f"there is no hook {name}", suggestion(name, state.hooks) or "See `orlop hook ls`.")
    state.put(replace(state.hooks[name], removed=True))
    for run in list(state.hook_runs.values()):
        owed = _without(run.owed, name) if force else run.owed
        ahead = _without(run.ahead, name) if force or run.event != "destroy" else run.ahead
        if (owed, ahead) != (run.owed, run.ahead):
            hook_runs.go_on(state, replace(run, owed=owed), ahead)
    hook_runs.drop_unused_hooks(state)
    state.record("hook", f"the hook {name} was removed{', with the calls it was owed' if force else ''}")
    return state.hook_debts[name]


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)


def skip_call(state: State, task_id: str) -> None:
    """The operator's word that a failing call need not succeed."""
    run = hook_runs.run_of(state, task_id)
    if run is None:
        raise NotFound(f"no hook is to be called for task {task_id}", "See `orlop hook ls`.")
    if not run.failures:
        raise Conflict(f"no hook is failing for task {task_id}")
    message = f"the {run.event} call of the hook {run.ahead[0]} was skipped"
    state.record("hook", message, run.service, task_id, run.task.node)
    hook_runs.pass_call(state, run)


def hook_views(state: State) -> list[HookView]:
    failing: dict[str, list[HookFailure]] = {name: [] for name in state.hooks}
    for run in state.hook_runs.values():
        if run.failures and len(shown := failing[run.ahead[0]]) < _MOST_SHOWN:
            task = run.task
            shown.append(HookFailure(task.id, task.app, task.service, run.event, run.failures, run.error))
    return [
        HookView(
            hook.id,
            list(hook.spec.command),
            hook.spec.url,
            hook.spec.python,
            hook.spec.order,
            hook.spec.timeout_s,
            hook.spec.after_start,
            list(hook.spec.apps),
            list(hook.spec.pools),
            list(hook.spec.drivers),
            list(hook.spec.settings),
            list(hook.spec.headers),
            hook.removed,
            state.hook_debts[hook.id],
            failing[hook.id],
        )
        for hook in hook_runs.in_order(state)
    ]
