"""`orlop hook`."""

import codecs
import shlex
from pathlib import Path
from typing import Any

import click

from orlop.cli.options import SECONDS, pairs
from orlop.cli.output import json_option, say, show_json, show_table
from orlop.client import Client
from orlop.model.errors import Invalid
from orlop.model.hooks import MAX_HOOK_BYTES, HookView
from orlop.model.units import format_duration, plural
from orlop.model.validation import DRIVERS


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def hook(context: click.Context, as_json: bool) -> None:
    """List and manage the hooks that the server calls before a task is created and after it is destroyed."""
    if context.invoked_subcommand is None:
        context.invoke(ls, as_json=as_json)


@hook.command()
@json_option
def ls(as_json: bool) -> None:
    """List hooks in the order of their create calls, and the calls that are failing."""
    hooks = Client().hooks()
    if as_json:
        show_json(hooks)
        return
    show_table(("NAME", "ORDER", "CALLS", "TIME-OUT", "ONLY FOR", "TASKS", "NOTE"), map(_row, hooks))
    for view in hooks:
        for call in view.failing:
            whose = f"task {call.task} of {call.app}/{call.service}"
            say(f"warning: the {call.event} call of {view.name} is failing for {whose}: {call.error}")


def _row(view: HookView) -> tuple[object, ...]:
    filters = (("app", view.apps), ("pool", view.pools), ("driver", view.drivers))
    return (
        view.name,
        view.order,
        view.url or shlex.join(view.command) or f"python {view.python}",
        format_duration(view.timeout_s),
        "; ".join(f"{kind} {', '.join(names)}" for kind, names in filters if names),
        view.tasks,
        "being removed" if view.removing else "",
    )


@hook.command("set")
@click.argument("name")
@click.argument("command", nargs=-1)
@click.option("--url", default="", help="A webhook, to which each call is posted.")
@click.option("--python", default="", metavar="NAME", help="An orlop.hooks entry point, or MODULE:FUNCTION.")
@click.option("--order", default=100, show_default=True, help="Lower is created first, and destroyed last.")
@click.option("--timeout", "timeout_s", type=SECONDS, default=10, show_default=True, help="For each call.")
@click.option("--after-start", is_flag=True, help="Also call it once a task runs and has its addresses.")
@click.option("--app", "apps", metavar="APP", multiple=True, help="Only for the tasks of these apps.")
@click.option("--pool", "pools", metavar="POOL", multiple=True, help="Only for tasks in these pools.")
@click.option("--driver", "drivers", type=click.Choice(DRIVERS), multiple=True, help="Only for their tasks.")
@click.option("--setting", metavar="KEY=VALUE", multiple=True, help="Handed to each call. Stored encrypted.")
@click.option("--setting-from", metavar="KEY=FILE", multiple=True, help="The same, read from a file here.")
@click.option("--header", metavar="NAME=VALUE", multiple=True, help="For a webhook. Stored encrypted.")
@click.option("--header-from", metavar="NAME=FILE", multiple=True, help="The same, read from a file here.")
def set_hook(
    name: str,
    setting: tuple[str, ...],
    setting_from: tuple[str, ...],
    header: tuple[str, ...],
    header_from: tuple[str, ...],
    **flags: Any,
) -> None:
    """Add a hook, or replace it whole: a COMMAND on the server (after --), a --url or a --python function.

    It applies to tasks that are placed from now on.
    """
    settings, headers = _values(setting, setting_from), _values(header, header_from)
    Client().set_hook(name, settings=settings, headers=headers, **flags)


def _values(given: tuple[str, ...], from_files: tuple[str, ...]) -> dict[str, str]:
    return pairs(given) | {key: _read_value(Path(path)) for key, path in pairs(from_files).items()}


def _read_value(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_HOOK_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_HOOK_BYTES:
        raise Invalid(f"{path} has more than the {MAX_HOOK_BYTES >> 10} KiB that a hook may have")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not text", "Save it as UTF-8.") from None
    if not (value := text.replace("\r\n", "\n").replace("\r", "\n").strip()):
        raise Invalid(f"{path} is empty")
    return value


@hook.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Also give up the destroy calls that it is owed.")
def rm(name: str, force: bool) -> None:
    """Remove a hook. Tasks that it was called for still get their destroy calls."""
    if owed := Client().remove_hook(name, force=force):
        say(f"note: {name} stays listed until it has had the destroy calls of {plural(owed, 'task')}")


@hook.command()
@click.argument("task")
def skip(task: str) -> None:
    """Count the call that is failing for TASK as made."""
    Client().skip_hook(task)
