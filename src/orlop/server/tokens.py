"""Making tokens. Only a hash is stored, so each is shown once."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orlop.control import users
from orlop.control.state import State
from orlop.model.errors import Invalid
from orlop.model.files import write_private
from orlop.model.records import Token, User
from orlop.model.users import FIRST_ADMIN
from orlop.model.views import NewToken
from orlop.pki.tokens import Ticket, hash_secret, new_secret, parse_token
from orlop.server.context import Context
from orlop.server.routing import Call

_FIRST_JOIN_TOKEN_S = 86_400


def expiry(ttl_s: float) -> float:
    if not 0 <= ttl_s < 2**32:
        raise Invalid(f"a token cannot live for {ttl_s} seconds")
    return time.time() + ttl_s if ttl_s else 0


async def issue(server: Context, token: Token, author: str = "") -> str:
    secret = new_secret()
    await server.writer.write(
        lambda state: users.add_token(state, replace(token, id=hash_secret(secret))), author
    )
    return str(Ticket(secret, server.fingerprint, server.addresses))


async def issue_once(call: Call, token: Token) -> NewToken:
    """A request that is repeated gets the same token. Its receipt holds a seed, and never the secret."""

    def secret_of(seed: str) -> str:
        return call.server.sealer.derive(f"token {seed}")[: len(seed)]

    def add(state: State) -> NewToken:
        seed = new_secret()
        users.add_token(state, replace(token, id=hash_secret(secret_of(seed))))
        return NewToken(seed, token.expires_at)

    made = msgspec.json.decode(await call.write(add), type=NewToken)
    ticket = Ticket(secret_of(made.token), call.server.fingerprint, call.server.addresses)
    return replace(made, token=str(ticket))


def readdress_token_files(directory: Path, addresses: str) -> None:
    for path in (directory / "admin.token", directory / "join.token"):
        with suppress(OSError, UnicodeDecodeError, Invalid):
            if (ticket := parse_token(path.read_text())).address != addresses:
                write_private(path, f"{ticket._replace(address=addresses)}\n".encode())


async def write_token_files(server: Context, directory: Path) -> None:
    """Whoever can read the server's folder owns the cluster anyway, so a lost admin token is made anew."""
    await server.writer.write(lambda state: state.put(User(FIRST_ADMIN, "admin")))
    await _keep_current(server, directory / "admin.token", Token("", "user", FIRST_ADMIN, note="admin.token"))
    await _keep_current(
        server,
        directory / "join.token",
        Token("", "join", "", expiry(_FIRST_JOIN_TOKEN_S), note="join.token"),
    )


async def _keep_current(server: Context, path: Path, wanted: Token) -> None:
    try:
        secret = parse_token(path.read_text()).secret
    except (OSError, UnicodeDecodeError, Invalid):
        secret = ""
    known = await server.writer.read(lambda state: state.tokens.get(hash_secret(secret)))
    if known and known.role == wanted.role and not 0 < known.expires_at < time.time():
        text = str(Ticket(secret, server.fingerprint, server.addresses))  # The address may have changed.
    else:
        text = await issue(server, wanted)
    write_private(path, f"{text}\n".encode())
