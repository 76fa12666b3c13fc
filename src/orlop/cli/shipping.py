"""Packs the parts of a project that its services mount, for nodes that cannot see the project's folder."""

import hashlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from orlop.cli.output import say
from orlop.client import Client
from orlop.model.errors import Invalid
from orlop.model.limits import MAX_SHIPPED_BYTES
from orlop.model.spec import Deployment, Mount, ServiceSpec
from orlop.model.units import format_size

_ENTRY_BYTES = 512


def with_shipped_files(
    client: Client | None, deployment: Deployment, directory: Path
) -> tuple[ServiceSpec, ...]:
    specs = deployment.app.services
    secrets = {
        deployment.contents[file.content]: file.name
        for spec in specs
        for file in spec.task.files
        if file.secret
    }
    blobs: dict[str, str] = {}

    def shipped(mount: Mount) -> Mount:
        if mount.kind != "project" or mount.local_path:
            return mount
        if mount.source not in blobs:
            blobs[mount.source] = _ship(client, directory / mount.source, mount.source, secrets)
        return replace(mount, blob=blobs[mount.source])

    return tuple(
        replace(spec, task=replace(spec.task, mounts=tuple(map(shipped, spec.task.mounts)))) for spec in specs
    )


def upload(client: Client | None, file: IO[bytes], what: str) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while data := file.read(2**20):
        digest.update(data)
    if client and not client.has_blob(digest.hexdigest()):
        say(f"Uploading {what} ({format_size(file.tell())})")
        client.put_blob(digest.hexdigest(), file)
    return digest.hexdigest()


def _ship(client: Client | None, path: Path, source: str, secrets: Mapping[bytes, str]) -> str:
    with tempfile.TemporaryFile() as file:
        try:
            root = Path(os.path.realpath(path))  # `resolve` raises RuntimeError on a loop of links.
            paths = _list(root, source)
            _warn_of_secrets(paths, secrets)
            _pack(root, paths, file)
        except OSError as error:
            raise Invalid(
                f"cannot ship {source}: {error.filename or path}: {error.strerror}",
                "If it holds a task's data, use a named volume instead.",
            ) from error
        return upload(client, file, source)


def _warn_of_secrets(paths: list[Path], secrets: Mapping[bytes, str]) -> None:
    """A mount of the whole project takes a secret's own file along."""
    sizes = {len(content) for content in secrets if content}
    for path in paths if sizes else ():
        status = path.lstat()
        if (
            stat.S_ISREG(status.st_mode)
            and status.st_size in sizes
            and (name := secrets.get(path.read_bytes()))
        ):
            say(
                f"warning: {path} holds the secret {name}, and mounted project files are stored unencrypted. "
                "Move it out of the mounted folder."
            )


def _pack(root: Path, paths: list[Path], file: IO[bytes]) -> None:
    """Equal content gives an equal tar, or every deploy from a fresh clone would restart the service."""
    with tarfile.open(fileobj=file, mode="w") as tar:
        if not paths:  # As under Compose, what is missing becomes an empty folder.
            entry = tarfile.TarInfo("root")
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry)
        for path in paths:
            entry = tar.gettarinfo(path, str("root" / path.relative_to(root)))
            entry.mtime, entry.uname, entry.gname = 0, "", ""
            if entry.isreg():
                with path.open("rb") as content:
                    tar.addfile(entry, content)
            else:
                tar.addfile(entry)


def _list(root: Path, source: str) -> list[Path]:
    paths, size = [], 0
    for path, status in _walk(root) if root.exists() else ():
        paths.append(path)
        size += _ENTRY_BYTES + (status.st_size if stat.S_ISREG(status.st_mode) else 0)
        if size > MAX_SHIPPED_BYTES:
            raise Invalid(
                f"{source} has more than {format_size(MAX_SHIPPED_BYTES)}, the most that a mount may ship",
                "Build it into the image, or put it in a volume with `orlop volume import`.",
            )
    return paths


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        yield path, status
    if stat.S_ISDIR(status.st_mode):
        for child in sorted(path.iterdir()):
            yield from _walk(child)
