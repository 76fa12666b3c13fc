"""Commands that show how things are."""

import re
from collections.abc import Iterable

import click
import msgspec

from orlop.cli.options import app_option, project_name
from orlop.cli.output import age, json_option, show, show_json, show_table
from orlop.client import Client, Invalid, NotFound
from orlop.model.views import TaskView, Why


def is_task_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{16}", text) is not None


def task_name(task: TaskView) -> str:
    return f"{task.service}.{task.slot or task.node or ''}".rstrip(".")


@click.command()
@app_option(required=False)
@json_option
def ls(app: str, as_json: bool) -> None:
    """List the services of one app, or of all."""
    services = Client().services(app)
    if as_json:
        show_json(services)
        return
    rows = (
        (
            s.app,
            s.name,
            s.mode,
            s.state,
            f"{s.ready + s.completed}/{s.replicas}",
            s.revision,
            s.image,
            ", ".join(s.ports),
            s.message,
        )
        for s in services
    )
    show_table(("APP", "SERVICE", "MODE", "STATE", "READY", "REVISION", "IMAGE", "PORTS", "NOTE"), rows)


@click.command()
@app_option(required=False)
@click.argument("services", nargs=-1)
@click.option("--node", default="", help="Only the tasks on this node.")
@click.option(
    "-a", "--all", "past", is_flag=True, help="Also jobs' earlier runs, and tasks left on lost nodes."
)
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@json_option
def ps(app: str, services: tuple[str, ...], node: str, past: bool, quiet: bool, as_json: bool) -> None:
    """List the tasks of one app, or of all."""
    tasks = Client().tasks(app or (project_name() if services else ""), services, node=node, past=past)
    if as_json:
        show_json(tasks)
    elif quiet:
        for task in tasks:
            show(task.id)
    else:
        show_tasks(tasks)


def show_tasks(tasks: Iterable[TaskView]) -> None:
    rows = (
        (
            t.id,
            t.app,
            task_name(t),
            t.node,
            _state(t),
            age(t.since),
            t.attempt or "",
            " ".join(a.address for a in t.addresses),
            t.message,
        )
        for t in tasks
    )
    show_table(("ID", "APP", "TASK", "NODE", "STATE", "FOR", "RESTARTS", "ADDRESS", "NOTE"), rows)


def _state(task: TaskView) -> str:
    return f"{task.state} ({task.health})" if task.health else task.state


@click.command()
@app_option()
@click.argument("service")
@json_option
def inspect(app: str, service: str, as_json: bool) -> None:
    """Show a service's spec, its revisions and its tasks. Secrets appear by name only."""
    detail = Client().service(app, service)
    if as_json:
        show_json(detail)
        return
    show(msgspec.json.format(msgspec.json.encode(detail.spec)).decode() + "\n")
    rows = (
        (f"{r.number}{' *' if r.current else ''}", f"{age(r.created_at)} ago", r.author, r.image, r.note)
        for r in detail.revisions
    )
    show_table(("REVISION", "MADE", "BY", "IMAGE", "NOTE"), rows)
    show("")
    show_tasks(detail.tasks)


@click.command()
@app_option(required=False)
@click.argument("subject", metavar="SERVICE|TASK|NODE|POOL")
@click.option("--node", "is_node", is_flag=True, help="It is a node, though a service has that name too.")
@click.option(
    "--pool", "is_pool", is_flag=True, help="It is a pool, though something else has that name too."
)
@json_option
def why(app: str, subject: str, is_node: bool, is_pool: bool, as_json: bool) -> None:
    """Explain why something waits or is where it is, or why a pool does or does not grow or shrink."""
    client = Client()
    if is_node or is_pool:
        answer = client.why_pool(subject) if is_pool else client.why_node(subject)
    else:
        answer = _find(client, app, subject)
    if as_json:
        show_json(answer)
        return
    show(f"{answer.subject}: {answer.summary}")
    for line in answer.details:
        show(f"  {line}")
    for placed in answer.tasks:
        task = placed.task
        show(f"  {task_name(task)} is {_state(task)} on {task.node}: {placed.reason}")
        if task.message:
            show(f"    {task.message}")


def _find(client: Client, app: str, subject: str) -> Why:
    if is_task_id(subject):
        return client.why_task(subject)
    if "/" in subject:
        app, _, subject = subject.partition("/")
    if app:
        return client.why_service(app, subject)
    apps = [service.app for service in client.services() if service.name == subject]
    if len(apps) > 1:
        raise Invalid(f"the apps {', '.join(apps)} each have a service {subject}", "Choose one with -p.")
    try:
        return client.why_service(apps[0], subject) if apps else client.why_node(subject)
    except NotFound:
        if any(pool.name == subject for pool in client.pools()):
            return client.why_pool(subject)
        raise NotFound(
            f"there is no service, task, node or pool {subject}", "See `orlop ls` and `orlop node ls`."
        ) from None
