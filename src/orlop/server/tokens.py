"""Making tokens. Only a hash is stored, so each is shown once."""

import time
from pathlib import Path

from msgspec.structs import replace

from orlop.model.errors import Invalid
from orlop.model.files import write_private
from orlop.model.records import Token
from orlop.pki.tokens import Ticket, hash_secret, new_secret, parse_token
from orlop.server.context import Context

_FIRST_JOIN_TOKEN_S = 86_400


async def issue(server: Context, token: Token) -> str:
    secret = new_secret()
    await server.writer.write(lambda state: state.put(replace(token, id=hash_secret(secret))))
    return str(Ticket(secret, server.fingerprint, server.address))


async def write_token_files(server: Context, directory: Path) -> None:
    """Whoever can read the server's folder owns the cluster anyway, so a lost admin token is made anew."""
    await _keep_current(server, directory / "admin.token", Token("", "admin", "admin"))
    await _keep_current(
        server, directory / "join.token", Token("", "join", "", time.time() + _FIRST_JOIN_TOKEN_S)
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
