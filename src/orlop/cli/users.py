"""`orlop user` and `orlop token`."""

import time
from collections.abc import Callable
from typing import Any

import click

from orlop.cli.options import SECONDS, resources
from orlop.cli.output import amounts, json_option, say, show, show_json, show_table
from orlop.client import Client
from orlop.model.errors import Forbidden, Invalid
from orlop.model.units import format_amount
from orlop.model.users import ROLES, Role, UserView

_LIMITS = (
    click.option("--pool", "pools", metavar="POOL", multiple=True, help="Confine the user's apps to these."),
    click.option(
        "--quota", metavar="NAME=AMOUNT", multiple=True, help="Such as cpu=16, memory=64G or tasks=50."
    ),
)
_ttl_option = click.option(
    "--ttl", "ttl_s", type=SECONDS, default="90d", show_default=True, help="The token's life. 0 is for ever."
)


def _with_limits(command: Callable[..., Any]) -> Callable[..., Any]:
    return _LIMITS[0](_LIMITS[1](command))


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def user(context: click.Context, as_json: bool) -> None:
    """List and manage users."""
    if context.invoked_subcommand is None:
        context.invoke(list_users, as_json=as_json)


@user.command("ls")
@json_option
def list_users(as_json: bool) -> None:
    """List users, with what they use. Those who are not admins see only themselves."""
    client = Client()
    try:
        users = client.users()
    except Forbidden:
        users = [client.me()]
    if as_json:
        show_json(users)
        return
    rows = ((u.name, u.role, ", ".join(u.pools), _usage(u), ", ".join(u.apps)) for u in users)
    show_table(("NAME", "ROLE", "POOLS", "RESERVED", "APPS"), rows)


def _usage(found: UserView) -> str:
    limited = [
        f"{name}={format_amount(name, found.used.get(name, 0))}/{format_amount(name, allowed)}"
        for name, allowed in found.quota.items()
    ]
    rest = amounts({name: amount for name, amount in found.used.items() if name not in found.quota})
    return ", ".join(filter(None, [*limited, rest]))


@user.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), default="deployer", show_default=True)
@_with_limits
@_ttl_option
def add(name: str, role: Role, pools: tuple[str, ...], quota: tuple[str, ...], ttl_s: float) -> None:
    """Add a user, and print their first token."""
    client = Client()
    client.create_user(name, role=role, pools=pools, quota=resources(quota))
    _show_token(client, name, ttl_s, "")


@user.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES))
@_with_limits
@click.option("--any-pool", is_flag=True, help="Lift the confinement to pools.")
@click.option("--no-quota", is_flag=True, help="Lift the quota.")
def update(
    name: str,
    role: Role | None,
    pools: tuple[str, ...],
    quota: tuple[str, ...],
    any_pool: bool,
    no_quota: bool,
) -> None:
    """Change a user. Each flag that is given replaces that whole setting."""
    if (any_pool and pools) or (no_quota and quota):
        raise Invalid("a limit cannot be both set and lifted")
    notes = Client().change_user(
        name,
        role=role,
        pools=pools if pools or any_pool else None,
        quota=resources(quota) if quota or no_quota else None,
    )
    _warn(notes)


@user.command()
@click.argument("name")
def rm(name: str) -> None:
    """Remove a user who owns nothing, and revoke their tokens."""
    Client().remove_user(name)


@user.command()
@click.argument("name")
@click.argument("app")
def give(name: str, app: str) -> None:
    """Make the user NAME the owner of APP and its data."""
    _warn(Client().give_app(app, name))


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def token(context: click.Context, as_json: bool) -> None:
    """List, make and revoke tokens."""
    if context.invoked_subcommand is None:
        context.invoke(list_tokens, as_json=as_json)


@token.command("ls")
@json_option
def list_tokens(as_json: bool) -> None:
    """List tokens: everyone's for an admin, and otherwise your own."""
    tokens = Client().tokens()
    if as_json:
        show_json(tokens)
        return
    rows = ((t.id, t.kind, t.user, _day(t.created_at), _day(t.expires_at) or "never", t.note) for t in tokens)
    show_table(("ID", "KIND", "USER", "MADE", "EXPIRES", "NOTE"), rows)


@token.command()
@click.argument("name", metavar="USER")
@_ttl_option
@click.option("--note", default="", help="What it is for.")
def create(name: str, ttl_s: float, note: str) -> None:
    """Print a new token for a user."""
    _show_token(Client(), name, ttl_s, note)


@token.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def revoke(ids: tuple[str, ...]) -> None:
    """End tokens, and any stream that was opened with one."""
    client = Client()
    for token_id in ids:
        client.revoke_token(token_id)


def _show_token(client: Client, name: str, ttl_s: float, note: str) -> None:
    show(client.create_token(name, ttl_s=ttl_s, note=note))
    say(f"This is shown only once. {name} gives it to `orlop login`.")


def _day(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else ""


def _warn(notes: list[str]) -> None:
    for note in notes:
        say(f"warning: {note}")
