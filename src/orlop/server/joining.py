"""Makes sure that a server's folder and its store belong together, and gets a new server its keys."""

from pathlib import Path

from orlop.client.transport import Transport, path_of
from orlop.model.errors import Conflict, Invalid
from orlop.model.files import write_private
from orlop.model.servers import Welcome
from orlop.pki import keys
from orlop.pki.tokens import parse_token
from orlop.server.config import Config
from orlop.store.zookeeper import ZooKeeperStore

_ANSWER_S = 30.0
SQLITE_FILE = "store.db"
# Its presence stops a server that was started without --store from beginning a new, empty cluster.
STORE_NOTE = "store.address"


def check_is_alone(directory: Path) -> None:
    note = directory / STORE_NOTE
    if note.exists():
        raise Invalid(
            f"the store of {directory} is {note.read_text().strip()}",
            "Name it with --store, or use another --dir.",
        )


def join(config: Config, store: ZooKeeperStore, address: str) -> None:
    directory, location = config.directory, store.session.location
    if store.is_empty and (directory / SQLITE_FILE).exists() and not (directory / STORE_NOTE).exists():
        raise Conflict(
            f"{directory} holds a cluster in {SQLITE_FILE}, and {location} is empty",
            "Move it there with `orlop backup` and `orlop restore --store`, or use another --dir.",
        )
    had = keys.read_keys(directory)
    token = _join_token(config) if len(had) < len(keys.NAMES) else ""
    if token:
        _fetch_keys(directory, token, address)
    elif len(had) < len(keys.NAMES) and store.claim_keys(None):
        raise _lacks_keys(directory, str(location))
    mark = keys.shared_mark(directory)
    # A token for one cluster and the address of another store must not found a second cluster.
    claimed = store.claim_keys(None if token else mark)
    if claimed != mark:
        for name in {*keys.NAMES, *(() if had else ("admin.token",))} - had.keys():
            (directory / name).unlink(missing_ok=True)
        if not (had or token):
            raise _lacks_keys(directory, str(location))  # Another server has just founded the cluster.
        raise Conflict(
            f"{location} is not the store of the cluster that this server's keys are from",
            "Check --store. To add a server, give it an empty --dir and --join.",
        )
    write_private(directory / STORE_NOTE, f"{location}\n".encode())


def _join_token(config: Config) -> str:
    try:
        return config.join_file.read_text(errors="replace") if config.join_file else config.join
    except OSError as error:
        raise Invalid(f"cannot read {config.join_file}: {error.strerror}") from error


def _fetch_keys(directory: Path, token: str, address: str) -> None:
    welcome = Transport("", token, _ANSWER_S).write("POST", path_of("servers", address, "keys"), Welcome)
    ticket = parse_token(welcome.admin_token)
    write_private(
        directory / "admin.token", f"{ticket._replace(address=f'{address},{ticket.address}')}\n".encode()
    )
    keys.install_keys(directory, welcome.keys)


def _lacks_keys(directory: Path, location: str) -> Invalid:
    return Invalid(
        f"{location} holds a cluster, and {directory} lacks its keys",
        "Pass --join with an admin's token, or copy ca.key and secrets.key from another server's folder.",
    )
