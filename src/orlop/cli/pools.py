"""`orlop pool`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec import UNSET

from orlop.cli.options import pairs, parse_number, resources
from orlop.cli.output import amounts, json_option, show, show_json, show_table
from orlop.client import Client
from orlop.model.constraints import STRATEGIES
from orlop.model.errors import Invalid, NotFound
from orlop.model.settings_file import as_yaml, read_scaling

_SETTINGS = (
    click.option("--strategy", type=click.Choice(STRATEGIES), help="For services that name none."),
    click.option("--overcommit", metavar="NAME=RATIO", multiple=True, help="Such as cpu=2 or memory=0.9."),
    click.option(
        "--default-reservation",
        metavar="NAME=AMOUNT",
        multiple=True,
        help="For services that reserve nothing, such as memory=128M.",
    ),
    click.option(
        "--ceiling",
        metavar="NAME=AMOUNT",
        multiple=True,
        help="The most cpu or memory that one task may ask for. 0 is no ceiling.",
    ),
    click.option("--exclusive/--shared", default=None, help="Only for services that name the pool."),
    click.option(
        "--allow-privileged/--no-allow-privileged",
        default=None,
        help="Let those who are not admins have what amounts to root on its nodes.",
    ),
    click.option("--rebalance/--no-rebalance", default=None, help="Do as `orlop rebalance` does, unasked."),
    click.option(
        "--scaling",
        type=click.Path(path_type=Path, dir_okay=False),
        help="A YAML file with the pool's provider, machine types and bounds.",
    ),
)


def _with_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_SETTINGS):
        command = option(command)
    return command


def _settings(
    overcommit: tuple[str, ...],
    default_reservation: tuple[str, ...],
    ceiling: tuple[str, ...],
    scaling: Path | None,
    **others: Any,
) -> dict[str, Any]:
    ratios = {name: parse_number(text) for name, text in pairs(overcommit).items()}
    reservation = {name: amount for name, amount in resources(default_reservation).items() if amount}
    return others | {
        "scaling": read_scaling(scaling) if scaling else UNSET,
        "overcommit": ratios or None,
        "default_reservation": reservation if default_reservation else None,
        "ceiling": {name: most for name, most in resources(ceiling).items() if most} if ceiling else None,
    }


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def pool(context: click.Context, as_json: bool) -> None:
    """List and manage pools."""
    if context.invoked_subcommand is None:
        context.invoke(ls, as_json=as_json)


@pool.command()
@json_option
def ls(as_json: bool) -> None:
    """List pools."""
    pools = Client().pools()
    if as_json:
        show_json(pools)
        return
    rows = (
        (
            p.name,
            p.nodes,
            p.strategy,
            p.provider,
            "yes" if p.exclusive else "",
            "allowed" if p.allow_privileged else "",
            ", ".join(f"{name}={ratio:g}" for name, ratio in p.overcommit.items()),
            amounts(p.default_reservation),
            amounts(p.ceiling),
        )
        for p in pools
    )
    show_table(
        (
            "NAME",
            "NODES",
            "STRATEGY",
            "PROVIDER",
            "EXCLUSIVE",
            "PRIVILEGED",
            "OVERCOMMIT",
            "DEFAULT RESERVATION",
            "CEILING",
        ),
        rows,
    )


@pool.command()
@click.argument("name")
@_with_settings
def create(name: str, **flags: Any) -> None:
    """Create a pool. Nodes join it with a token from `orlop node token --pool`."""
    settings = _settings(**flags)
    Client().create_pool(name, **settings)


@pool.command()
@click.argument("name")
@_with_settings
@click.option("--no-scaling", is_flag=True, help="Take its provider away, once that has no machines left.")
def update(name: str, no_scaling: bool, **flags: Any) -> None:
    """Change a pool. Each flag that is given replaces that whole setting."""
    if no_scaling and flags["scaling"]:
        raise Invalid("--scaling and --no-scaling are both given")
    settings = _settings(**flags) | ({"scaling": None} if no_scaling else {})
    Client().change_pool(name, **settings)


@pool.command()
@click.argument("name")
@json_option
def scaling(name: str, as_json: bool) -> None:
    """Print a pool's scaling settings, as a file that --scaling takes."""
    settings = Client().scaling(name)
    if settings is None:
        raise NotFound(f"the pool {name} has no provider", "Give it one with `orlop pool update --scaling`.")
    show_json(settings) if as_json else show(as_yaml(settings).rstrip())


@pool.command()
@click.argument("name")
def rm(name: str) -> None:
    """Remove a pool that has no nodes."""
    Client().remove_pool(name)
