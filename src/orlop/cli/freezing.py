"""`orlop pause`, `orlop unpause` and `orlop vm`."""

from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import replace

from orlop.cli.listing import task_name
from orlop.cli.options import app_option, timeout_option
from orlop.cli.output import say
from orlop.client import Client, OrlopError, TimedOut, Unavailable
from orlop.model.views import TaskView

_ON_THE_WAY = ("pausing", "unpausing", "suspending", "pending", "resuming")


def _on_tasks(command: Callable[..., Any]) -> Callable[..., Any]:
    names = click.argument("names", metavar="[SERVICE[.SLOT]]...", nargs=-1)
    return app_option()(names(timeout_option(command)))


@click.command()
@_on_tasks
def pause(app: str, names: tuple[str, ...], timeout_s: float) -> None:
    """Freeze running tasks where they are. They keep their memory and their room, and get no traffic."""
    client = Client()
    _see_through(client, app, client.pause(app, names), "paused", timeout_s)


@click.command()
@_on_tasks
def unpause(app: str, names: tuple[str, ...], timeout_s: float) -> None:
    """Let paused tasks carry on."""
    client = Client()
    _see_through(client, app, client.unpause(app, names), "running", timeout_s)


@click.group()
def vm() -> None:
    """What only guests can do."""


@vm.command()
@_on_tasks
def suspend(app: str, names: tuple[str, ...], timeout_s: float) -> None:
    """Save running guests' memory to disk, and free their room. One that cannot be saved runs on."""
    client = Client()
    _see_through(client, app, client.suspend(app, names), "suspended", timeout_s)


@vm.command()
@_on_tasks
def resume(app: str, names: tuple[str, ...], timeout_s: float) -> None:
    """Place suspended guests anew, with their memory and address. One that fails stays suspended."""
    client = Client()
    _see_through(client, app, client.resume(app, names), "running", timeout_s)


def _see_through(client: Client, app: str, begun: list[TaskView], goal: str, timeout_s: float) -> None:
    awaited, failures = {task.id: task for task in begun}, []
    try:
        for _ in client.watch(app, timeout_s=timeout_s):
            try:
                present = client.tasks(app)
            except Unavailable:
                continue
            for task in _ended(awaited, present):
                if task.state == goal:
                    say(f"{task_name(task)} is {goal}{'' if goal == 'suspended' else f' on {task.node}'}")
                else:
                    failures.append(_standing(task))
            if not awaited:
                break
    except TimedOut as error:
        late = "; ".join([*map(_standing, list(awaited.values())[:5]), *failures])
        raise TimedOut(f"{error.message}: {late}", "The cluster carries on with it.") from None
    if failures:
        raise OrlopError("\n       ".join(failures))


def _ended(awaited: dict[str, TaskView], present: list[TaskView]) -> list[TaskView]:
    """Takes out of `awaited` those that have got somewhere, and brings the others up to date."""
    by_id = {task.id: task for task in present}
    # A task that failed to resume goes, and its slot is the suspended one's again.
    suspended = {task_name(task): task for task in present if task.state == "suspended"}
    ended = []
    for task_id, last in list(awaited.items()):
        task = by_id.get(task_id)
        if task and task.state in _ON_THE_WAY:
            awaited[task_id] = task
            continue
        del awaited[task_id]
        gone = replace(last, state="gone", message="it was removed or replaced meanwhile")
        ended.append(suspended.get(task_name(task or last)) or task or gone)
    return ended


def _standing(task: TaskView) -> str:
    return f"{task_name(task)} is {task.state}{f': {task.message}' if task.message else ''}"
