"""`orlop node`."""

import time
from typing import Literal

import click

from orlop.cli.listing import task_name
from orlop.cli.options import SECONDS, pairs, timeout_option
from orlop.cli.output import json_option, say, show, show_json, show_table
from orlop.client import Client, Conflict, Invalid, TimedOut
from orlop.model.units import format_amount, plural
from orlop.model.views import DrainView, NodeNetwork, NodeView, TaskView


@click.group()
def node() -> None:
    """List and manage nodes."""


@node.command()
@json_option
def ls(as_json: bool) -> None:
    """List nodes, with what is reserved of each resource."""
    nodes = Client().nodes()
    if as_json:
        show_json(nodes)
        return
    rows = (
        (
            n.name,
            ", ".join(
                filter(None, (n.state, "" if n.availability == "active" else n.availability, n.problem))
            ),
            n.pool,
            n.role,
            n.address,
            _network(n.network),
            n.tasks,
            *(_use(n, resource) for resource in ("cpu", "memory", "gpu")),
            ",".join(n.drivers),
            " ".join(f"{key}={value}" for key, value in n.labels.items()),
            ",".join(n.reserved_for),
        )
        for n in nodes
    )
    show_table(
        (
            "NAME",
            "STATE",
            "POOL",
            "ROLE",
            "ADDRESS",
            "NETWORK",
            "TASKS",
            "CPU",
            "MEMORY",
            "GPU",
            "DRIVERS",
            "LABELS",
            "FOR",
        ),
        rows,
    )
    for found in (found for found in nodes if found.network.state == "off"):
        say(f"warning: {found.name} is off the cluster's network: {found.network.problem}")
    for found in (found for found in nodes if found.strangers):
        say(
            f"warning: {found.name} runs {plural(len(found.strangers), 'task')} unknown to this store; "
            f"`orlop why {found.name}` lists them, and `orlop node prune {found.name}` removes them"
        )


def _network(network: NodeNetwork) -> str:
    if network.state == "joined":
        return f"{network.mode}, {'encrypted' if network.encrypted else 'not encrypted'}"
    return "" if network.state == "unused" else network.state


def _use(found: NodeView, name: str) -> str:
    if not found.resources.get(name):
        return ""
    return f"{format_amount(name, found.reserved.get(name, 0))}/{format_amount(name, found.resources[name])}"


@node.command()
@click.option("--pool", default="default", show_default=True, help="The pool that its nodes join.")
@click.option("--role", type=click.Choice(["manager", "worker"]), help="Their node.role.")
@click.option(
    "--ttl", type=SECONDS, default="24h", show_default=True, help="How long it works. 0 is for ever."
)
def token(pool: str, role: Literal["manager", "worker"] | None, ttl: float) -> None:
    """Print a new token for `orlop agent --join`."""
    show(Client().join_token(pool, role or "", ttl))


@node.command()
@click.argument("names", nargs=-1, required=True)
def cordon(names: tuple[str, ...]) -> None:
    """Give these nodes no new tasks. Those that they have stay."""
    for name in names:
        Client().change_node(name, availability="cordoned")


@node.command()
@click.argument("names", nargs=-1, required=True)
def uncordon(names: tuple[str, ...]) -> None:
    """Let these nodes take tasks again, after a cordon or a drain."""
    for name in names:
        Client().change_node(name, availability="active")


@node.command()
@click.argument("name")
@click.option(
    "--stop-pinned", is_flag=True, help="Also stop tasks whose data is here, until the node is back."
)
@click.option("--no-wait", is_flag=True, help="Return as soon as the drain has begun.")
@timeout_option
def drain(name: str, stop_pinned: bool, no_wait: bool, timeout_s: float) -> None:
    """Move a node's tasks away, each after its successor is ready, and wait for its jobs to finish."""
    client = Client()
    client.change_node(name, availability="draining", stop_pinned=stop_pinned)
    deadline, said = time.monotonic() + timeout_s, ""
    while not no_wait:
        view = client.drain_status(name)
        if not (view.moving or view.jobs or (view.pinned and stop_pinned)):
            if view.pinned:
                raise Conflict(
                    f"{name} is drained, but for tasks whose data is there: {_names(view.pinned)}",
                    "Stop those too with --stop-pinned. They then wait for the node to be uncordoned.",
                )
            say(f"{name} is drained")
            return
        if said != (said := _progress(view)):
            say(said)
        if time.monotonic() > deadline:
            raise TimedOut(f"timed out after {timeout_s:g} s: {said}", "The drain carries on.")
        time.sleep(0.2)


def _names(tasks: list[TaskView]) -> str:
    return ", ".join(f"{task.app}/{task_name(task)}" for task in tasks[:10]) + (", ..." if tasks[10:] else "")


def _progress(view: DrainView) -> str:
    parts = [f"{plural(len(view.moving), 'task')} still to leave"] if view.moving else []
    parts += [f"waiting for the jobs {_names(view.jobs)}"] if view.jobs else []
    parts += [f"pinned by their data: {_names(view.pinned)}"] if view.pinned else []
    return "; ".join(parts + [f"{service}: {cause}" for service, cause in view.stuck.items()])


@node.command()
@click.argument("name")
@click.argument("labels", metavar="KEY=VALUE...", nargs=-1)
@click.option("--rm", "removed", metavar="KEY", multiple=True, help="A label to take off.")
def label(name: str, labels: tuple[str, ...], removed: tuple[str, ...]) -> None:
    """Set a node's labels. Tasks whose constraints it then breaks are moved."""
    if not (labels or removed):
        raise Invalid("no label was given", "Give KEY=VALUE, or --rm KEY.")
    Client().change_node(name, labels=pairs(labels) | dict.fromkeys(removed))


@node.command()
@click.argument("name")
@click.argument("users", nargs=-1)
@click.option("--clear", is_flag=True, help="Open it to all again.")
def reserve(name: str, users: tuple[str, ...], clear: bool) -> None:
    """Keep the new tasks of all but USERS off a node."""
    if bool(users) == clear:
        raise Invalid("give either the users or --clear")
    Client().change_node(name, reserved_for=users)


@node.command()
@click.argument("name")
@click.argument("pool")
def move(name: str, pool: str) -> None:
    """Put a node in another pool. Tasks that may not use that pool are moved."""
    Client().change_node(name, pool=pool)


@node.command()
@click.argument("name")
def prune(name: str) -> None:
    """Remove the tasks on a node that this store does not know, as after the store was lost."""
    Client().remove_strangers(name)


@node.command()
@click.argument("names", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove nodes that are drained or lost, and hold no data.

    For a lost node this is your word that it is off: tasks that must never run twice are then replaced.
    """
    for name in names:
        Client().remove_node(name)
