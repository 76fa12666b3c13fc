"""`orlop rebalance`."""

import time

import click

from orlop.cli.options import pairs, timeout_option
from orlop.cli.output import json_option, say, show_json, show_table
from orlop.client import Client
from orlop.model.errors import OrlopError, TimedOut
from orlop.model.units import plural
from orlop.model.views import MoveView

_POLL_S = 0.5


@click.command()
@click.option("--pool", default="", help="Only within this pool.")
@click.option("-p", "--project-name", "app", default="", help="Only this app's tasks.")
@click.option("--label", metavar="KEY=VALUE", multiple=True, help="Only tasks on nodes that have it.")
@click.option("--dry-run", is_flag=True, help="Print the moves, and make none.")
@click.option("--no-wait", is_flag=True, help="Return as soon as the moves are stored.")
@timeout_option
@json_option
def rebalance(
    pool: str, app: str, label: tuple[str, ...], dry_run: bool, no_wait: bool, timeout_s: float, as_json: bool
) -> None:
    """Make the fewest moves that restore the spread, or that make room for a waiting task.

    Each move starts the new task first. Jobs, VMs and tasks with data are never moved.
    """
    client = Client()
    moves = client.rebalance(pool=pool, app=app, labels=pairs(label), dry_run=dry_run)
    if as_json:
        show_json(moves)
    elif moves:
        rows = ((f"{m.app}/{m.service}", m.slot, m.from_node, m.node, m.reason) for m in moves)
        show_table(("SERVICE", "SLOT", "FROM", "TO", "REASON"), rows)
    if not moves:
        say("No move would improve anything")
    elif not (dry_run or no_wait):
        _wait(client, moves, time.monotonic() + timeout_s)
        say(f"Moved {plural(len(moves), 'task')}")


def _wait(client: Client, moves: list[MoveView], deadline: float) -> None:
    while True:
        tasks = {task.id: task for app in {move.app for move in moves} for task in client.tasks(app)}
        left = [tasks[move.task] for move in moves if move.task in tasks]
        if not any(task.moving_to or task.state == "stopping" for task in left):
            break
        if time.monotonic() >= deadline:
            raise TimedOut(
                f"timed out with {plural(len(left), 'move')} to go", "The cluster carries on with them."
            )
        time.sleep(_POLL_S)
    if left:
        raise OrlopError(f"{plural(len(left), 'move')} had to be called off", "See `orlop events`.")
