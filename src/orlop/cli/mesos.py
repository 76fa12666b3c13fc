"""`orlop mesos`."""

import click

from orlop.cli.options import SECONDS
from orlop.cli.output import amounts, json_option, say, show, show_json, show_table
from orlop.client import Client


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def mesos(context: click.Context, as_json: bool) -> None:
    """List and manage Mesos frameworks. A server takes them with --mesos-listen."""
    if context.invoked_subcommand is None:
        context.invoke(list_frameworks, as_json=as_json)


@mesos.command("ls")
@json_option
def list_frameworks(as_json: bool) -> None:
    """List frameworks, each with the app that has its tasks."""
    frameworks = Client().frameworks()
    if as_json:
        show_json(frameworks)
        return
    rows = (
        (f.id, f.name, f.owner, "subscribed" if f.subscribed else "away", f.app, f.tasks, amounts(f.reserved))
        for f in frameworks
    )
    show_table(("ID", "NAME", "OWNER", "STATE", "APP", "TASKS", "RESERVED"), rows)


@mesos.command()
@click.argument("framework_id", metavar="ID")
def rm(framework_id: str) -> None:
    """Remove a framework, and stop its tasks."""
    Client().remove_framework(framework_id)


@mesos.command()
@click.argument("user")
@click.option("--ttl", "ttl_s", type=SECONDS, default="0", help="The token's life. By default, for ever.")
def token(user: str, ttl_s: float) -> None:
    """Print a new token with which frameworks run tasks as USER. It is good for nothing else."""
    show(Client().framework_token(user, ttl_s=ttl_s))
    say(f"This is shown only once. A framework gives {user} as its principal, and this as its secret.")
