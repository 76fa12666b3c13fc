"""Results go to stdout, and all else to stderr."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec

from orlop.model.units import format_amount, format_duration

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    """Names and messages come from other people, and must not be able to drive this terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def show(text: str) -> None:
    click.echo(printable(text))


def show_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[" ".join(printable(str("" if cell is None else cell)).split()) for cell in row] for row in rows]
    # A column that has nothing to say is left out.
    columns = [index for index in range(len(headings)) if not cells or any(row[index] for row in cells)]
    table = [[row[index] for index in columns] for row in [list(headings), *cells]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = (
        indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        for row in table
    )
    click.echo("\n".join(line.rstrip() for line in lines))


def age(since: float) -> str:
    return format_duration(max(0, round(time.time() - since)))


def amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={format_amount(name, amount)}" for name, amount in resources.items())
