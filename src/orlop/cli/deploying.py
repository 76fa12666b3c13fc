"""`orlop up` and `orlop plan`."""

import dataclasses
import time

import click
from msgspec.structs import replace

from orlop.cli import progress
from orlop.cli.local import client_for_deploy
from orlop.cli.options import replica_counts, timeout_option
from orlop.cli.output import json_option, say, show, show_json, show_table
from orlop.cli.preparing import complete, narrowed
from orlop.cli.project import ProjectOptions, load, print_warnings, project_options
from orlop.client import Client, home
from orlop.compose import Translation, translate
from orlop.model.errors import Invalid, TimedOut
from orlop.model.spec import AppSpec, Deployment, Port, ServiceSpec
from orlop.model.validation import check_deployment

_WEB_PORTS = (80, 3000, 5000, 8000, 8080)
_MOST_ADDRESSES = 10

_scale_option = click.option(
    "--scale", metavar="SERVICE=N", multiple=True, help="Replicas, in place of the file's."
)
_orphans_option = click.option(
    "--remove-orphans", is_flag=True, help="Remove services that the file no longer has."
)


@click.command()
@project_options
@click.argument("services", nargs=-1)
@timeout_option
@_scale_option
@_orphans_option
@click.option("--no-wait", is_flag=True, help="Return as soon as the deploy is stored.")
@click.option("-d", "--detach", "--wait", "--build", "habit", is_flag=True, help="Accepted, and always so.")
def up(
    project: ProjectOptions,
    services: tuple[str, ...],
    timeout_s: float,
    scale: tuple[str, ...],
    remove_orphans: bool,
    no_wait: bool,
    habit: bool,
) -> None:
    """Deploy a Compose project, or just SERVICES and what they depend on, and wait until all is healthy.

    A deploy that cannot start, as with a missing image or a taken port, is refused and changes nothing.
    """
    translation = _translate(project, services, scale)
    client = client_for_deploy()
    deployment = complete(client, translation, upload=True)
    check_deployment(deployment)
    deadline = time.monotonic() + timeout_s
    say(f"Deploying {deployment.app.name}")
    try:
        changes = client.deploy(
            deployment, remove_orphans=remove_orphans, check=True, timeout_s=max(timeout_s, 10)
        )
    except TimedOut as error:
        raise TimedOut(
            f"{error.message}, perhaps because an image is slow to pull", "Raise --timeout."
        ) from error
    if no_wait:
        for note in changes.notes:
            say(f"note: {note}")
        return
    progress.follow(client, changes, max(0, round(deadline - time.monotonic())))
    _show_addresses(client, deployment)


@click.command()
@project_options
@click.argument("services", nargs=-1)
@_scale_option
@_orphans_option
@json_option
def plan(
    project: ProjectOptions,
    services: tuple[str, ...],
    scale: tuple[str, ...],
    remove_orphans: bool,
    as_json: bool,
) -> None:
    """Show what `up` would start, stop and move, and where. Nothing in the cluster changes."""
    translation = _translate(project, services, scale)
    client = Client()
    changes = client.plan(complete(client, translation, upload=False), remove_orphans=remove_orphans)
    if as_json:
        show_json(changes)
        return
    for note in changes.notes:
        say(f"note: {note}")
    for name, outcome in changes.services.items():
        show(f"{name}: {outcome if outcome == 'unchanged' else f'would be {outcome}'}")
    if changes.steps:
        show("")
        rows = (
            (
                s.action,
                s.service if s.app == changes.app else f"{s.app}/{s.service}",
                s.slot or "",
                s.from_node,
                s.node,
                s.reason,
            )
            for s in changes.steps
        )
        show_table(("ACTION", "SERVICE", "SLOT", "FROM", "TO", "REASON"), rows)


def _translate(project: ProjectOptions, services: tuple[str, ...], scale: tuple[str, ...]) -> Translation:
    """The file is read before any cluster is started or asked, so that a bad one changes nothing."""
    loaded = load(project, services)
    translation = translate(loaded, local=home.is_local_meant() or Client().cluster().local)
    print_warnings(translation.warnings)
    if services:
        translation = narrowed(translation, services, with_dependencies=True)
    return _scaled(translation, replica_counts(scale)) if scale else translation


def _scaled(translation: Translation, counts: dict[str, int]) -> Translation:
    app = translation.deployment.app
    if unknown := counts.keys() - {spec.name for spec in app.services}:
        raise Invalid(f"there is no service {min(unknown)} to scale")
    specs = tuple(replace(spec, replicas=counts.get(spec.name, spec.replicas)) for spec in app.services)
    deployment = replace(translation.deployment, app=AppSpec(app.name, specs))
    return dataclasses.replace(translation, deployment=deployment)


def _show_addresses(client: Client, deployment: Deployment) -> None:
    specs = [spec for spec in deployment.app.services if spec.task.ports]
    tasks = client.tasks(deployment.app.name, [spec.name for spec in specs]) if specs else []
    for spec in specs:
        found: dict[str, None] = {}
        for task in (task for task in tasks if task.service == spec.name):
            for port, reported in zip(spec.task.ports, task.addresses, strict=False):
                address = (
                    f"{reported.address.rpartition(':')[0]}:{port.published}"
                    if port.balanced
                    else reported.address
                )
                found[_link(spec, port, address)] = None
        for link in list(found)[:_MOST_ADDRESSES]:
            show(f"{spec.name}  {link}")
        if len(found) > _MOST_ADDRESSES:
            say(f"{spec.name} has {len(found) - _MOST_ADDRESSES} more; see `orlop ps`")


def _link(spec: ServiceSpec, port: Port, address: str) -> str:
    if port.protocol != "tcp":
        return f"{address}/{port.protocol}"
    health = spec.task.health
    is_probed = health.kind == "http" and (health.port or spec.task.ports[0].target) == port.target
    return f"http://{address}" if is_probed or port.target in _WEB_PORTS else address
