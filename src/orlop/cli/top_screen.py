"""`orlop top` in a terminal."""

import os
import select
import sys
import termios
import tty
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orlop.cli.output import printable
from orlop.cli.top_rows import HEADINGS, VIEWS, Row, Sight, amount, cells
from orlop.client import TimedOut, Unavailable
from orlop.model.units import plural

_VIEW_KEYS = {view[0]: view for view in VIEWS}
_SORT_KEYS = {"c": "cpu", "m": "memory"}
_BAR_WIDTH = 30
_WELL = ("ready", "completed", "scheduled", "stopped")


def watch(sight: Sight, view: str, sort: str, interval_s: float) -> None:
    console = Console()
    with (
        suppress(KeyboardInterrupt),
        _single_keys(),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            try:
                rows, trouble = sight.look(view, sort), ""
            except (Unavailable, TimedOut) as error:
                rows, trouble = [], error.message
            head = [*_totals(sight), Text(printable(trouble), "red", no_wrap=True)]
            table = _table(view, sort, rows[: max(0, console.height - len(head) - 2)])
            live.update(Group(_keys(view), *head, table), refresh=True)
            key = _next_key(interval_s)
            if key in ("q", "\x04"):
                return
            view, sort = _VIEW_KEYS.get(key, view), _SORT_KEYS.get(key, sort)


@contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _next_key(timeout_s: float) -> str:
    if not select.select([sys.stdin], [], [], timeout_s)[0]:
        return ""
    return os.read(sys.stdin.fileno(), 1).decode(errors="ignore") or "q"  # The terminal may have gone.


def _keys(view: str) -> Text:
    line = Text(no_wrap=True)
    for name in VIEWS:
        line.append(f" {name[0]}: {name} ", "reverse" if name == view else "")
    return line.append("   c, m: sort by CPU or memory   q: quit", "dim")


def _totals(sight: Sight) -> Iterator[Text]:
    nodes = [load.node for load in sight.nodes.values()]
    unwell = Counter(node.state for node in nodes if node.state != "ready")
    unwell["pending"] = sum(service.pending for service in sight.services.values())
    counts = f"{plural(len(nodes), 'node')}, {plural(sum(node.tasks for node in nodes), 'task')}"
    yield Text.assemble(
        counts, *((f", {count:,} {what}", "yellow") for what, count in unwell.items() if count)
    )
    present = [node for node in nodes if node.state != "lost"]
    for resource, title in (("cpu", "CPU"), ("memory", "Memory")):
        total = sum(node.resources.get(resource, 0) for node in present)
        reserved = sum(node.reserved.get(resource, 0) for node in present)
        used = sum(getattr(use, resource) for use in sight.usage.nodes.values())
        full, held = (
            min(_BAR_WIDTH, round(_BAR_WIDTH * part / (total or 1))) for part in (used, max(used, reserved))
        )
        bar = [("█" * full, "blue"), ("▒" * (held - full), "blue"), ("·" * (_BAR_WIDTH - held), "dim")]
        figures = " {} used, {} reserved, of {}".format(
            *(amount(resource, n) for n in (used, reserved, total))
        )
        yield Text.assemble(title.ljust(7), *bar, figures, no_wrap=True)


def _table(view: str, sort: str, rows: list[Row]) -> Table:
    lines = [cells(view, row) for row in rows]
    shown = [index for index in range(len(HEADINGS[view])) if any(line[index] for line in lines)]
    table = Table(box=None, pad_edge=False)
    for index in shown:
        heading = HEADINGS[view][index]
        style = "bold underline" if heading == f"{sort.upper()} USED" else "bold"
        table.add_column(heading, header_style=style, justify="left" if index < 2 else "right", no_wrap=True)
    for row, line in zip(rows, lines, strict=True):
        # As `Text`, so that brackets in a name are not taken for markup.
        table.add_row(
            *(Text(printable(line[index])) for index in shown),
            style="yellow" if row.state not in ("", *_WELL) else "",
        )
    return table
