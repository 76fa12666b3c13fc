"""Making tokens. Only a hash is stored, so each is shown once."""

import time
from pathlib import Path

from msgspec.structs import replace

from orlop.control import users
from orlop.model.errors import Invalid
from orlop.model.files import write_private
from orlop.model.records import Token, User
from orlop.model.users import FIRST_ADMIN
from orlop.pki.tokens import Ticket, hash_secret, new_secret, parse_token
from orlop.server.context import Context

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
    return str(Ticket(secret, server.fingerprint, server.address))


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
        text = str(Ticket(secret, server.fingerprint, server.address))  # The address may have changed.
    else:
        text = await issue(server, wanted)
    write_private(path, f"{text}\n".encode())
