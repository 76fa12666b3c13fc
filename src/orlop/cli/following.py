"""`orlop logs` and `orlop events`."""

import sys
import time
import zlib
from datetime import datetime

import click
import msgspec

from orlop.cli.listing import is_task_id
from orlop.cli.options import app_option, project_name
from orlop.cli.output import json_option, say, show, show_json
from orlop.client import Client, Invalid, Unavailable
from orlop.model.units import parse_duration
from orlop.model.views import EventView, LogLine

_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "bright_cyan", "bright_green", "bright_magenta")


@click.command()
@app_option(required=False, short_file=False)
@click.argument("services", metavar="[SERVICE...|TASK]", nargs=-1)
@click.option("-f", "--follow", is_flag=True, help="Keep printing, through restarts and updates.")
@click.option("-n", "--tail", default="all", metavar="N", help="Only so many of each task's last lines.")
@click.option(
    "--since", metavar="TIME", help="Only from this long ago, such as 10m, or from an ISO 8601 time."
)
@click.option("-t", "--timestamps", is_flag=True, help="Put the time before each line.")
@click.option("--no-log-prefix", is_flag=True, help="Leave out the task's name.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
def logs(
    app: str,
    services: tuple[str, ...],
    follow: bool,
    tail: str,
    since: str | None,
    timestamps: bool,
    no_log_prefix: bool,
    as_json: bool,
) -> None:
    """Print the output of an app's tasks, from whichever nodes they are on."""
    if tail != "all" and not (tail.isascii() and tail.isdigit()):
        raise Invalid(f"--tail takes a number or `all`, not {tail!r}")
    client, task = Client(), ""
    if len(services) == 1 and is_task_id(services[0]):
        app, task, services = client.task(services[0]).app, services[0], ()
    count, is_whole = None if tail == "all" else int(tail), True
    for line in client.logs(
        app or project_name(), services, task=task, follow=follow, tail=count, since=_moment(since)
    ):
        if line.stream == "notice":
            say(f"warning: {line.text.rstrip()}")
            is_whole = False
        elif as_json:
            click.echo(msgspec.json.encode(line))
        else:
            click.echo(
                _prefix(line, timestamps, not no_log_prefix) + line.text, nl=not line.text.endswith("\n")
            )
    sys.exit(0 if is_whole or follow else 1)


def _moment(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return max(0, time.time() - parse_duration(text))


def _stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")


def _prefix(line: LogLine, timestamps: bool, named: bool) -> str:
    name = f"{line.service}.{line.slot or line.node}"
    prefix = click.style(f"{name} | ", _COLOURS[zlib.crc32(name.encode()) % len(_COLOURS)]) if named else ""
    return f"{prefix}{_stamp(line.time)} " if timestamps else prefix


@click.command()
@app_option(required=False, short_file=False)
@click.argument("service", default="")
@click.option("--node", default="", help="Only this node's.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing. With --json, each event is then one line.")
@click.option("-n", "--tail", type=click.IntRange(min=0), default=100, show_default=True, help="How many.")
@json_option
def events(app: str, service: str, node: str, follow: bool, tail: int, as_json: bool) -> None:
    """Print what has happened, in one app or in the whole cluster."""
    client = Client()
    found = client.events(app, service=service, node=node, limit=max(tail, 1))
    after = found[-1].id if found else ""
    found = found if tail else []
    if as_json and not follow:
        show_json(found)
        return
    while True:
        for event in found:
            show(msgspec.json.encode(event).decode() if as_json else _event_line(event))
            after = event.id
        if not follow:
            return
        try:
            found = client.events(app, service=service, node=node, after=after, wait_s=30)
        except Unavailable:
            found = []
            time.sleep(1)


def _event_line(event: EventView) -> str:
    subject = f"{event.app}/{event.service}" if event.service else event.node or "cluster"
    return (
        f"{_stamp(event.time)}  {subject}: {event.message}{f' (by {event.author})' if event.author else ''}"
    )
