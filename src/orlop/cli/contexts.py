"""`orlop login`, `logout` and `context`."""

import os
import sys

import click

from orlop.cli.output import json_option, say, show_json, show_table
from orlop.client import Client, contexts
from orlop.client.home import home
from orlop.model.errors import Invalid
from orlop.model.validation import check_name
from orlop.pki.tokens import parse_token

_LONGEST_TOKEN = 4096


@click.command()
@click.argument("server", required=False, default="")
@click.option("--name", default="default", show_default=True, help="What to call this context.")
def login(server: str, name: str) -> None:
    """Keep a token for a cluster, and make that the one that commands use.

    The token is asked for, or read from standard input. SERVER is needed only if the cluster is not at the
    address that the token carries.
    """
    check_name("a context", name)
    if name == contexts.LOCAL:
        raise Invalid(f"the name {name} stands for the cluster on this machine", "Choose another --name.")
    if server.startswith("orlop-") and "@" in server:
        raise Invalid("a token does not go on the command line, where others can see it", "Pipe it in.")
    known = contexts.load(home())
    token = str(parse_token(_read_token()))
    client = Client(server, token)
    user = client.me()
    earlier = known.logins.get(name)
    if earlier and parse_token(earlier.token).fingerprint != parse_token(token).fingerprint:
        raise Invalid(
            f"the context {name} is for another cluster",
            f"Choose another --name, or first run `orlop logout {name}`.",
        )
    known.logins[name] = contexts.Login(user.name, token, server)
    known.current = name
    contexts.save(home(), known)
    say(f"Logged in to {client.url} as {user.name} ({user.role}). The context {name} is now in use.")
    _warn_if_overridden()


@click.command()
@click.argument("name", required=False)
def logout(name: str | None) -> None:
    """Forget a context's token. It stays valid until it expires, or `orlop token revoke` ends it."""
    known = contexts.load(home())
    name = name or known.selected
    if known.find(name) is None:
        raise Invalid("the cluster on this machine needs no login", "Name a context.")
    del known.logins[name]
    if known.current == name:
        known.current = contexts.LOCAL
        say("Commands now use the cluster on this machine.")
    contexts.save(home(), known)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def context(invocation: click.Context, as_json: bool) -> None:
    """List the clusters that you have logged in to, and choose one."""
    if invocation.invoked_subcommand is None:
        invocation.invoke(ls, as_json=as_json)


@context.command()
@json_option
def ls(as_json: bool) -> None:
    """List contexts."""
    known = contexts.load(home())
    rows = [(contexts.LOCAL, "", "")] + [
        (name, found.user, found.server or parse_token(found.token).address)
        for name, found in known.logins.items()
    ]
    if as_json:
        show_json([{"name": n, "user": u, "server": s, "current": n == known.selected} for n, u, s in rows])
    else:
        show_table(
            ("NAME", "USER", "SERVER", "CURRENT"), ((*r, "*" * (r[0] == known.selected)) for r in rows)
        )


@context.command()
@click.argument("name")
def use(name: str) -> None:
    """Choose the cluster that commands use. `local` is the one on this machine."""
    known = contexts.load(home())
    known.find(name)
    known.current = name
    contexts.save(home(), known)
    _warn_if_overridden()


def _read_token() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True))
    data = sys.stdin.buffer.read(_LONGEST_TOKEN)
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")


def _warn_if_overridden() -> None:
    if names := [name for name in ("ORLOP_SERVER", "ORLOP_TOKEN", "ORLOP_CONTEXT") if os.environ.get(name)]:
        say(f"warning: {names[0]} is set, and goes before the context in use")
