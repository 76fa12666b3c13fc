"""Commands that change a deployed app, and wait for the outcome."""

import click

from orlop.cli.options import app_option, replica_counts, timeout_option
from orlop.cli.output import say
from orlop.cli.progress import follow
from orlop.client import Client, NotFound


@click.command()
@app_option()
@click.argument("services", nargs=-1)
@timeout_option
@click.option("--remove-orphans", "habit", is_flag=True, help="Accepted, and always so.")
def down(app: str, services: tuple[str, ...], timeout_s: float, habit: bool) -> None:
    """Remove an app, or just SERVICES. Volumes stay: `orlop volume rm` deletes those."""
    client = Client()
    try:
        changes = client.remove(app, services)
    except NotFound as error:
        if services:
            raise
        say(f"warning: nothing to remove: {error}")
        return
    follow(client, changes, timeout_s)
    say(f"Removed {', '.join(services) or app}")


@click.command()
@app_option()
@click.argument("counts", metavar="SERVICE=N...", nargs=-1, required=True)
@timeout_option
def scale(app: str, counts: tuple[str, ...], timeout_s: float) -> None:
    """Set the number of replicas. The next `up` goes back to the file's."""
    replicas = replica_counts(counts)
    client = Client()
    follow(client, client.scale(app, replicas), timeout_s)


@click.command()
@app_option()
@click.argument("services", nargs=-1)
@timeout_option
def restart(app: str, services: tuple[str, ...], timeout_s: float) -> None:
    """Replace tasks as in a rolling update. A job runs again, and a scheduled one runs now."""
    client = Client()
    follow(client, client.restart(app, services), timeout_s)


@click.command()
@app_option()
@click.argument("services", nargs=-1)
@timeout_option
def stop(app: str, services: tuple[str, ...], timeout_s: float) -> None:
    """Stop services, and keep their specs, revisions and logs."""
    client = Client()
    follow(client, client.stop(app, services), timeout_s)


@click.command()
@app_option()
@click.argument("services", nargs=-1)
@timeout_option
def start(app: str, services: tuple[str, ...], timeout_s: float) -> None:
    """Start services that were stopped."""
    client = Client()
    follow(client, client.start(app, services), timeout_s)


@click.command()
@app_option()
@click.argument("service")
@click.option("--to", "revision", type=int, help="A revision's number. By default, the last that rolled out.")
@timeout_option
def rollback(app: str, service: str, revision: int | None, timeout_s: float) -> None:
    """Return a service to an earlier revision, at the pace of its rollback_config."""
    client = Client()
    follow(client, client.rollback(app, service, revision), timeout_s)
