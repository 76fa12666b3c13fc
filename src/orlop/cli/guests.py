"""Uploads what a project's guests boot from its own files. What they boot from a URL, nodes fetch."""

import hashlib
from pathlib import Path

from msgspec.structs import replace

from orlop.cli.shipping import upload
from orlop.client import Client
from orlop.model.errors import Invalid
from orlop.model.guest import Asset
from orlop.model.limits import MAX_BLOB_BYTES
from orlop.model.spec import ServiceSpec
from orlop.model.units import format_size


def with_uploaded_assets(
    client: Client | None, specs: tuple[ServiceSpec, ...], directory: Path
) -> tuple[ServiceSpec, ...]:
    done: dict[Asset, Asset] = {}

    def uploaded(asset: Asset) -> Asset:
        if not asset.is_url and asset not in done:
            done[asset] = replace(asset, checksum=f"sha256:{_upload(client, asset, directory)}")
        return done.get(asset, asset)

    def completed(spec: ServiceSpec) -> ServiceSpec:
        if (guest := spec.task.guest) is None:
            return spec
        guest = replace(guest, **{role: uploaded(asset) for role, asset in guest.assets.items()})
        return replace(spec, task=replace(spec.task, guest=guest))

    return tuple(map(completed, specs))


def _upload(client: Client | None, asset: Asset, directory: Path) -> str:
    path = directory / asset.source
    try:
        if path.stat().st_size > MAX_BLOB_BYTES:
            raise Invalid(
                f"{asset.source} has more than {format_size(MAX_BLOB_BYTES)}",
                "A qcow2 file leaves out what is empty: make one with `qemu-img convert -O qcow2`.",
            )
        with path.open("rb") as file:
            if algorithm := asset.checksum.partition(":")[0]:
                found = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
                if found != asset.checksum:
                    raise Invalid(f"{asset.source} has the checksum {found}, and not {asset.checksum}")
            return upload(client, file, asset.source)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from error
