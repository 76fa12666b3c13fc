"""`orlop swarm`."""

import asyncio
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orlop.cli.options import SECONDS
from orlop.cli.output import json_option, say, show, show_json
from orlop.client import Invalid, home

if TYPE_CHECKING:
    from orlop.swarm.settings import Settings


@click.group()
def swarm() -> None:
    """Work beside an existing Docker Swarm, with no Orlop server."""


@swarm.command()
@click.option(
    "-f",
    "--file",
    "-c",
    "path",
    type=click.Path(path_type=Path, readable=False),
    required=True,
    help="A pool's scaling settings, or Galaxy's containers_conf.yml.",
)
@click.option("--swarm", "entry", metavar="NAME", help="Which entry of Galaxy's file, if it has several.")
@click.option(
    "--engine", "engines", metavar="URL", multiple=True, help="A manager's engine. By default, `docker`'s."
)
@click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path, file_okay=False),
    help="Its state. By default, ORLOP_HOME/swarm.",
)
@click.option("--adopt", metavar="PREFIX", help="Also release idle workers whose names begin so.")
@click.option("--interval", type=SECONDS, default=1, show_default=True, help="Between looks at the Swarm.")
@click.option("-d", "--detach", is_flag=True, help="Run in the background, with a log file.")
@click.option("--dry-run", is_flag=True, help="Say what it would do now and why, and change nothing.")
@json_option
def autoscale(
    path: Path,
    entry: str | None,
    engines: tuple[str, ...],
    directory: Path | None,
    adopt: str | None,
    interval: float,
    detach: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Add workers to a Swarm for its pending tasks, and give back idle ones."""
    from orlop.swarm import daemon

    if not interval > 0:
        raise Invalid("--interval must be above 0")
    if (as_json and not dry_run) or (detach and dry_run):
        raise Invalid("--detach does not go with --dry-run" if dry_run else "--json goes only with --dry-run")
    settings = _read(path, entry)
    settings = replace(
        settings,
        engines=engines or settings.engines,
        adopt=adopt,
        terminate_when_idle=settings.terminate_when_idle and detach,
    )
    folder = (directory or home.home() / "swarm").absolute()
    if dry_run:
        report = asyncio.run(daemon.dry_run(settings, folder))
        show_json(report) if as_json else show("\n".join(report.lines()))
        return
    started = _detach(settings.log_file or folder / "autoscaler.log") if detach else lambda: None
    try:
        asyncio.run(daemon.run(settings, folder, interval, started))
    except daemon.AlreadyRunning as error:
        if not detach:
            raise
        say(f"Nothing was started, since {error.message}")


def _read(path: Path, entry: str | None) -> "Settings":
    from orlop.model.settings_file import Document
    from orlop.providers.registry import check_provider
    from orlop.swarm.galaxy import from_galaxy_file, is_galaxys
    from orlop.swarm.settings import from_pool_file

    document = Document.read(path)
    if entry and not (is_galaxys(document) and "containers" in document.data):
        raise Invalid(f"--swarm names an entry under `containers`, which {path} does not have")
    settings = from_galaxy_file(document, entry) if is_galaxys(document) else from_pool_file(document)
    try:
        check_provider(settings.scaling)
    except Invalid as error:
        raise Invalid(f"{path}: {error.message}", error.hint) from None
    for warning in settings.warnings:
        say(f"warning: {path}: {warning}")
    return settings


def _detach(log_file: Path) -> Callable[[], None]:
    """Returns in a child. Until that calls what is returned, its errors and its exit code are the user's."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        if os.read(reader, 1):
            say(f"Running as process {child}, with its log in {log_file}")
            sys.exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(reader)
    os.setsid()

    def started() -> None:
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with open(os.devnull, "rb") as nothing, log_file.open("ab") as log:
            for source, target in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), target)
        os.write(writer, b"!")
        os.close(writer)

    return started
