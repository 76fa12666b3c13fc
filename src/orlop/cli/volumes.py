"""`orlop volume`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import click

from orlop.cli.output import json_option, say, show_json, show_table
from orlop.client import Client, Invalid
from orlop.model.validation import DRIVERS

_node_option = click.option("--node", default="", help="Which copy, if several nodes have one.")


@click.group()
def volume() -> None:
    """List, move and give up data. `down` never removes any."""


@volume.command()
@json_option
def ls(as_json: bool) -> None:
    """List volumes and written project folders, and the nodes that have them."""
    volumes = Client().volumes()
    if as_json:
        show_json(volumes)
    else:
        show_table(
            ("NAME", "NODE", "STATE", "APP", "USED BY"),
            ((v.name, v.node, v.state, v.app, v.used_by) for v in volumes),
        )


@volume.command()
@click.argument("name")
@_node_option
@click.option("-o", "--output", type=click.Path(path_type=Path, dir_okay=False), help="By default, stdout.")
def export(name: str, node: str, output: Path | None) -> None:
    """Write a volume's files as a tar. Stop its service first, if the files must agree with each other."""
    chunks = Client().export_volume(name, node=node)
    if output is None or str(output) == "-":
        if sys.stdout.isatty():
            raise Invalid("a tar is not for a terminal", "Give --output, or redirect it.")
        sys.stdout.buffer.writelines(chunks)
    elif output.exists() and not output.is_file():  # A pipe or a device is written to, and never replaced.
        with output.open("wb") as file:
            file.writelines(chunks)
    else:
        _save(Path(os.path.realpath(output)), chunks)


def _save(output: Path, chunks: Iterable[bytes]) -> None:
    """A failed export must not take the place of an earlier good one, and the volume may be deleted next."""
    partial = output.with_name(f"{output.name}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


@volume.command("import")
@click.argument("name")
@click.argument("tar", type=click.File("rb"), default="-")
@click.option("--node", required=True, help="The node to make it on.")
@click.option(
    "--driver", type=click.Choice(DRIVERS), help="Whose volume it is. By default docker, if the node has it."
)
def import_volume(name: str, tar: IO[bytes], node: str, driver: str | None) -> None:
    """Make a volume from a tar, or from stdin. One that has files already is never overwritten."""
    client = Client()
    client.import_volume(name, node, iter(lambda: tar.read(2**18), b""), driver=driver or "")
    for other in client.volumes():
        if other.name == name and other.node != node and other.state == "pinned":
            remedy = f"orlop volume forget {name} --node {other.node}"
            say(f"note: tasks use the copy on {other.node} until you run `{remedy}`")


@volume.command()
@click.argument("name")
@_node_option
def forget(name: str, node: str) -> None:
    """Give up a copy without touching it, so that its tasks may start elsewhere, on another copy or empty."""
    Client().forget_volume(name, node=node)


@volume.command()
@click.argument("names", nargs=-1, required=True)
@_node_option
def rm(names: tuple[str, ...], node: str) -> None:
    """Delete volumes and their files for good."""
    for name in names:
        Client().remove_volume(name, node=node)
