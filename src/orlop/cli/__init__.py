"""Arguments in, text out. A command's module is imported only when that command is run."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

from orlop import __version__
from orlop.model.errors import Invalid, OrlopError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each command's module and its line in --help.
_SECTIONS = {
    "Apps": {
        "up": ("deploying", "Deploy a Compose project, and wait until it is healthy"),
        "plan": ("deploying", "Show what `up` would start, stop and move"),
        "simulate": ("simulate", "Compare strategies on a fake clock, with faults"),
        "size": ("size", "Print the cheapest set of machines that holds an app"),
        "down": ("lifecycle", "Remove an app, and keep its volumes"),
        "scale": ("lifecycle", "Set the number of a service's replicas"),
        "restart": ("lifecycle", "Replace tasks, as in a rolling update"),
        "stop": ("lifecycle", "Stop services, and keep them on record"),
        "start": ("lifecycle", "Start services that were stopped"),
        "pause": ("freezing", "Freeze running tasks where they are"),
        "unpause": ("freezing", "Let paused tasks carry on"),
        "vm": ("freezing", "Suspend and resume guests"),
        "rollback": ("lifecycle", "Return a service to an earlier revision"),
        "config": ("config", "Print the resolved Compose file"),
    },
    "Looking": {
        "ls": ("listing", "List services"),
        "ps": ("listing", "List tasks"),
        "inspect": ("listing", "Show a service's spec, revisions and tasks"),
        "why": ("listing", "Explain a service, task, node or pool"),
        "logs": ("following", "Print tasks' output"),
        "events": ("following", "Print what has happened"),
        "top": ("top", "Watch what nodes, services and tasks use"),
        "ui": ("ui", "Open the dashboard in a browser"),
    },
    "Single tasks": {
        "run": ("running", "Run one task, from a service or an image"),
        "wait": ("running", "Wait for a task or job, and pass on its exit code"),
        "exec": ("executing", "Run a command inside a task"),
    },
    "The cluster": {
        "local": ("local", "A cluster on this machine"),
        "server": ("daemons", "Run a server, or list the cluster's"),
        "backup": ("servers", "Write the cluster's state to a file"),
        "restore": ("servers", "Fill an empty store from a backup"),
        "agent": ("daemons", "Run an agent, which makes this machine a node"),
        "systemd": ("systemd", "Print a systemd unit for a server or an agent"),
        "node": ("nodes", "List and manage nodes"),
        "pool": ("pools", "List and manage pools"),
        "hook": ("hooks", "List and manage hooks, which are called as tasks come and go"),
        "network": ("network", "Show and change the network that joins the nodes"),
        "doctor": ("doctor", "Check the nodes, and say how to mend each fault"),
        "rebalance": ("rebalance", "Move tasks to restore the spread, or to make room"),
        "volume": ("volumes", "List, move and give up data"),
        "swarm": ("swarm", "Autoscale an existing Docker Swarm"),
    },
    "Access": {
        "login": ("contexts", "Keep a token for a cluster, and use that cluster"),
        "logout": ("contexts", "Forget a cluster's token"),
        "context": ("contexts", "List the clusters that you have logged in to, and choose one"),
        "user": ("users", "List and manage users"),
        "token": ("users", "List, make and revoke tokens"),
        "mesos": ("mesos", "List and manage Mesos frameworks"),
    },
    "The shell": {
        "completion": ("completion", "Print the script for tab completion"),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, (module, _) in section.items()}
_PROJECT_FLAGS = ("-f", "--file", "-p", "--project-name", "--profile", "--env-file", "--project-directory")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        commands = vars(import_module(f"orlop.cli.{_MODULES[cmd_name]}")).values()
        found = next(item for item in commands if isinstance(item, click.Command) and item.name == cmd_name)
        if ctx.resilient_parsing:  # A shell is asking for completions.
            import_module("orlop.cli.completion").teach(found)
        return found

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Click's own would import every command."""
        from click.shell_completion import CompletionItem

        lines = {name: line for section in _SECTIONS.values() for name, (_, line) in section.items()}
        commands = [CompletionItem(name, help=lines[name]) for name in lines if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), line) for name, (_, line) in section.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`docker compose -p shop ps` has these flags before the command, so they are taken there too."""
        moved = []
        while args and args[0].partition("=")[0] in _PROJECT_FLAGS:
            count = 1 if "=" in args[0] else 2
            moved += ["--file" if args[0] == "-f" else args[0], *args[1:count]]
            args = args[count:]
        return super().parse_args(ctx, args[:1] + moved + args[1:])


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="orlop")
def orlop() -> None:
    """Orlop runs your Compose files across your machines.

    `orlop login` selects a cluster, and so do ORLOP_SERVER and ORLOP_TOKEN. Otherwise commands use the one on
    this machine, whose state is in ORLOP_HOME (~/.orlop).
    """


def main() -> None:
    try:
        orlop(prog_name="orlop")
    except OrlopError as error:
        _complain(str(error))
        sys.exit(2 if isinstance(error, Invalid) else 1)
    except UnicodeEncodeError as error:  # Its own text is left out, since the value may be a secret.
        _complain(f"an argument, a variable or a file's name is not valid {error.encoding.upper()}")
        sys.exit(2)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        _complain(f"{where}{error.strerror or error}")
        # What could not be written would otherwise fail again, with a traceback, as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _complain(text: str) -> None:
    from orlop.cli.output import say

    say(f"error: {text}")
