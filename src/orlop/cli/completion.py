"""Shell completion. Click completes commands and flags, and this adds the names that the cluster knows."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import click
from click.shell_completion import CompletionItem, get_completion_class

from orlop.client import Client, OrlopError, contexts
from orlop.client.home import home

_PATIENCE_S = 2.0
_MOST_TASKS = 1_000
_PLAIN = re.compile(r"[\w./=@:-]+")  # The shell puts a completion on the command line unquoted.

# Each takes the app that -p has named, if any.
_NAMES: dict[str, Callable[[str], Iterable[str]]] = {
    "app": lambda _: (service.app for service in Client().services()),
    "service": lambda app: (service.name for service in Client().services(app)),
    "service=": lambda app: (f"{service.name}=" for service in Client().services(app)),
    "task": lambda app: (task.id for task in Client().tasks(app, limit=_MOST_TASKS)),
    "node": lambda _: (node.name for node in Client().nodes()),
    "pool": lambda _: (pool.name for pool in Client().pools()),
    "volume": lambda _: (volume.name for volume in Client().volumes()),
    "user": lambda _: (user.name for user in Client().users()),
    "hook": lambda _: (hook.name for hook in Client().hooks()),
    "context": lambda _: (contexts.LOCAL, *contexts.load(home()).logins),
}
_FLAGS = {"--project-name": "app", "--app": "app", "--node": "node", "--pool": "pool"}


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(invocation: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags, and the names of apps, services and nodes.

    \b
    In ~/.bashrc:                   eval "$(orlop completion bash)"
    In ~/.zshrc, after compinit:    eval "$(orlop completion zsh)"
    In ~/.config/fish/config.fish:  orlop completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(invocation.find_root().command, {}, "orlop", "_ORLOP_COMPLETE").source())


def teach(command: click.Command, group: str = "") -> None:
    """What an argument stands for is told by its name, so commands need no word of this."""
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            teach(inner, command.name or "")
    for param in command.params:
        if param.type is click.STRING and (kinds := _kinds(param, command.name or "", group)):
            param.shell_complete = partial(_complete, kinds)  # type: ignore[method-assign]


def _kinds(param: click.Parameter, command: str, group: str) -> list[str]:
    if isinstance(param, click.Option):
        return [kind for flag, kind in _FLAGS.items() if flag in param.opts]
    word = (param.metavar or param.name or "").lower()
    if word in ("name", "names"):
        kind = "context" if command == "logout" else group
        return [kind] if kind in _NAMES and command not in ("add", "create") else []
    return ["service="] if word.startswith("service=") else [kind for kind in _NAMES if kind in word]


def _complete(kinds: list[str], invocation: click.Context, typed: str) -> list[CompletionItem]:
    """A cluster that is away or slow must neither print errors nor hang the shell."""
    found: set[str] = set()

    def look_up() -> None:
        with suppress(OrlopError):
            for kind in kinds:
                if kind != "task" or typed or kinds == ["task"]:  # Ids would crowd out the names.
                    found.update(_NAMES[kind](invocation.params.get("name") or ""))

    looking = threading.Thread(target=look_up, daemon=True)
    looking.start()
    looking.join(_PATIENCE_S)
    return [
        CompletionItem(name) for name in sorted(found) if name.startswith(typed) and _PLAIN.fullmatch(name)
    ]
