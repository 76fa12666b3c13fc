"""Where local state lives, and which cluster is meant when none is named."""

import os
from pathlib import Path

from orlop.client import contexts
from orlop.model.errors import Invalid, Unavailable


def home() -> Path:
    return Path(os.environ.get("ORLOP_HOME") or "~/.orlop").expanduser().absolute()


def server_directory() -> Path:
    return home() / "server"


def local_directory() -> Path:
    return home() / "local"


def is_local_meant() -> bool:
    is_named = os.environ.get("ORLOP_SERVER") or os.environ.get("ORLOP_TOKEN")
    return not (is_named or _login() or os.path.exists(server_directory() / "admin.token"))


def default_cluster() -> tuple[str, str]:
    """A server, which may be empty, and a token: the environment's, or else the context's, or else those of a
    server on this machine, or else the local cluster's."""
    if token := os.environ.get("ORLOP_TOKEN"):
        return os.environ.get("ORLOP_SERVER", ""), token
    if os.environ.get("ORLOP_SERVER"):
        raise Invalid(
            "ORLOP_SERVER is set, and ORLOP_TOKEN is not", "The server keeps a token in admin.token."
        )
    if login := _login():
        return login.server, login.token
    return "", read_token(local_directory() / "server" if is_local_meant() else server_directory())


def _login() -> contexts.Login | None:
    known = contexts.load(home())
    return known.find(known.selected)


def read_token(directory: Path) -> str:
    path = directory / "admin.token"
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        raise Unavailable(
            "no cluster is selected",
            "Start one here with `orlop local start`, run `orlop login`, or set ORLOP_TOKEN.",
        ) from None
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from error
