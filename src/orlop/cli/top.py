"""`orlop top`."""

import sys

import click

from orlop.cli.options import SECONDS
from orlop.cli.output import json_option, show_json, show_table
from orlop.cli.top_rows import HEADINGS, VIEWS, Sight, cells
from orlop.client import Client, Invalid


@click.command()
@click.argument("view", type=click.Choice(VIEWS), required=False)
@click.option("-p", "--project-name", "app", metavar="APP", default="", help="Only this app.")
@click.option("--node", default="", help="Only this node.")
@click.option("--sort", type=click.Choice(["cpu", "memory"]), default="cpu", show_default=True)
@click.option("--interval", type=SECONDS, default=2, show_default=True, help="Between updates.")
@click.option("--once", is_flag=True, help="Print it once, as it is when the output is not a terminal.")
@json_option
def top(view: str | None, app: str, node: str, sort: str, interval: float, once: bool, as_json: bool) -> None:
    """Watch what nodes, services or tasks use, against what they reserve. The busiest are first.

    Press n, s or t for nodes, services or tasks, c or m to sort by CPU or memory, and q to quit.
    """
    if node and view == "services":
        raise Invalid("--node goes with nodes or tasks")
    view = view or ("tasks" if node else "services" if app else "nodes")
    sight = Sight(Client(), app, node)
    rows = sight.look(view, sort)
    if as_json:
        show_json(rows)
    elif once or not (sys.stdin.isatty() and sys.stdout.isatty()):
        show_table(HEADINGS[view], (cells(view, row) for row in rows))
    else:
        from orlop.cli.top_screen import watch

        watch(sight, view, sort, max(0.2, interval))
