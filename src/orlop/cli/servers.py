"""`orlop server ls` and `rm`, `orlop backup` and `orlop restore`."""

import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import click

from orlop.cli.output import json_option, say, show_json, show_table
from orlop.client import Client, Invalid, home
from orlop.model.units import plural
from orlop.store.backup import Backup, Manifest, save

store_option = click.option(
    "--store",
    default="",
    metavar="URL",
    envvar="ORLOP_STORE",
    help="ZooKeeper, as zk://HOST1,HOST2,HOST3/PATH. By default, SQLite in the server's folder.",
)


@click.command("ls")
@json_option
def list_servers(as_json: bool) -> None:
    """List the cluster's servers."""
    servers = Client().servers()
    if as_json:
        show_json(servers)
    else:
        show_table(("ADDRESS", "STATE", "VERSION"), ((s.address, s.state, s.version) for s in servers))


@click.command("rm")
@click.argument("address")
def remove_server(address: str) -> None:
    """Forget a server that is gone for good, so that it no longer counts towards a majority."""
    Client().remove_server(address)
    say(f"The server {address} was removed. Its folder still holds the cluster's keys: wipe it.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.option("--no-keys", is_flag=True, help="Leave out the CA and the secrets key.")
def backup(file: Path, no_keys: bool) -> None:
    """Write the cluster's state, built images, shipped files and keys to FILE. Volumes are not in it."""
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise Invalid(
            f"{file} is not a plain file", "A backup is read back before it is trusted, so it needs one."
        )
    with closing(Client().backup(keys=not no_keys)) as chunks:
        manifest = save(file.resolve(), chunks)
    with closing(Backup(file)) as written:
        say(f"Wrote {file}: {_contents(written)}.")
    what = "the CA and the secrets key" if manifest.has_ca else "the secrets key"
    if no_keys:
        files = "ca.key and secrets.key" if manifest.has_ca else "secrets.key"
        say(f"It cannot be restored without {what}. Keep a copy of {files} from a server's folder.")
    else:
        say(f"It holds {what}, unencrypted, so whoever has it can read every secret. See --no-keys.")
    say("Volumes are not in it: copy them with `orlop volume export`.")
    _warn_of_losses(manifest)


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path, file_okay=False),
    help="The server's folder. By default, ORLOP_HOME/server.",
)
@store_option
def restore(file: Path, directory: Path | None, store: str) -> None:
    """Fill an empty store from a backup. Run it on a server's machine, with every server stopped."""
    from orlop.server import restoring
    from orlop.store.zookeeper import parse_location

    location, folder = parse_location(store) if store else None, directory or home.server_directory()
    with closing(Backup(file)) as source:
        restoring.restore(source, folder, location)
    taken = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(source.manifest.time))
    say(f"Restored {_contents(source)}, as of {taken}, into {location or folder}.")
    say(f"Start `orlop server` with the same {'--dir and --store' if location else '--dir'}.")
    say("Tasks that the backup does not know keep running, and `orlop node ls` reports them.")
    _warn_of_losses(source.manifest)


def _contents(source: Backup) -> str:
    counts = Counter(kind for kind, _, _ in source.records) + Counter(blob=len(source.manifest.blobs))
    return ", ".join(plural(counts[kind], kind) for kind in ("app", "task", "node", "blob"))


def _warn_of_losses(manifest: Manifest) -> None:
    if lost := manifest.lost_blobs:
        say(
            f"warning: it lacks {plural(len(lost), 'blob')} that no running server had. "
            "An app that needs one must be deployed again."
        )
