"""Kinds of argument that several commands take."""

import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from orlop.cli.project import ProjectOptions, load
from orlop.model.errors import Invalid
from orlop.model.units import parse_duration, parse_size

_LONGEST_S = 100 * 366 * 86400  # The time-out of a socket overflows at about three times this.


class _Parsed(click.ParamType[float]):
    def __init__(self, name: str, parse: Callable[[str], float]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return self._parse(str(value))
        except Invalid as error:
            self.fail(str(error), param, ctx)


def parse_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)) and number >= 0:
            return number
    except ValueError:
        pass
    raise Invalid(f"{text!r} is not an amount", "It must be a number, finite and not negative.")


def _parse_seconds(text: str) -> float:
    seconds = parse_duration(text) if text[-1:].isalpha() and text[:1].isdigit() else parse_number(text)
    if seconds > _LONGEST_S:
        raise Invalid(f"{text!r} is more than a hundred years")
    return seconds


AMOUNT = _Parsed("number", parse_number)
SECONDS = _Parsed("seconds", _parse_seconds)
SIZE = _Parsed("size", parse_size)

timeout_option = click.option(
    "-t", "--timeout", "timeout_s", type=SECONDS, default=600, show_default=True, help="How long to wait."
)


def pairs(items: Iterable[str]) -> dict[str, str]:
    found = {}
    for item in items:
        key, sign, value = item.partition("=")
        if not (key and sign):
            raise Invalid(f"{item!r} is not KEY=VALUE")
        found[key] = value
    return found


def replica_counts(items: tuple[str, ...]) -> dict[str, int]:
    counts = pairs(items)
    for name, text in counts.items():
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise Invalid(f"{name}={text} does not give a number of replicas")
    return {name: int(text) for name, text in counts.items()}


def resources(items: Iterable[str], **named: float | None) -> dict[str, float]:
    """NAME=AMOUNT flags, together with those resources that have flags of their own."""
    found = {
        name: parse_size(text) if name == "memory" else parse_number(text)
        for name, text in pairs(items).items()
    }
    return found | {name: amount for name, amount in named.items() if amount is not None}


def app_option(
    *, required: bool = True, short_file: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a command `app`: from -p or the files or, if it must have one, from this folder's project."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @click.option(
            "-p", "--project-name", "name", metavar="APP", help="The app. By default, the project's."
        )
        @click.option(
            *(["-f"] if short_file else []),
            "--file",
            "files",
            type=click.Path(path_type=Path),
            multiple=True,
            help="A Compose file to take the app's name from.",
        )
        @functools.wraps(command)
        def run(*args: Any, name: str | None, files: tuple[Path, ...], **flags: Any) -> Any:
            return command(*args, app=name or (project_name(files) if files or required else ""), **flags)

        return run

    return decorate


def project_name(files: tuple[Path, ...] = ()) -> str:
    try:
        return load(ProjectOptions(files), quiet=True).name
    except Invalid as error:
        raise Invalid(f"cannot tell which app is meant, so name it with -p: {error}") from error
