"""`orlop pool`."""

from collections.abc import Callable
from typing import Any

import click

from orlop.cli.options import pairs, parse_number, resources
from orlop.cli.output import amounts, json_option, show_json, show_table
from orlop.client import Client
from orlop.model.constraints import STRATEGIES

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
)


def _with_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_SETTINGS):
        command = option(command)
    return command


def _settings(
    overcommit: tuple[str, ...], default_reservation: tuple[str, ...], ceiling: tuple[str, ...], **others: Any
) -> dict[str, Any]:
    ratios = {name: parse_number(text) for name, text in pairs(overcommit).items()}
    reservation = {name: amount for name, amount in resources(default_reservation).items() if amount}
    return others | {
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
    Client().create_pool(name, **_settings(**flags))


@pool.command()
@click.argument("name")
@_with_settings
def update(name: str, **flags: Any) -> None:
    """Change a pool. Each flag that is given replaces that whole setting."""
    Client().change_pool(name, **_settings(**flags))


@pool.command()
@click.argument("name")
def rm(name: str) -> None:
    """Remove a pool that has no nodes."""
    Client().remove_pool(name)
