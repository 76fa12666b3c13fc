"""Images, kernels and initrds. Each is fetched once for the node, and kept under its checksum."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Collection
from pathlib import Path

import aiohttp

from orlop.agent.drivers.base import Site
from orlop.agent.drivers.concurrency import Shared
from orlop.model.errors import CouldNotStart, Invalid
from orlop.model.guest import Asset, check_checksum
from orlop.model.limits import MAX_BLOB_BYTES
from orlop.model.units import format_size

_UNUSED_FOR_S = 7 * 86400
_SILENCE_S = 60


class Cache:
    def __init__(self, directory: Path, site: Site) -> None:
        self._directory = directory
        self._fetch_blob = site.fetch_blob
        self._fetches = Shared[None]()

    def open(self) -> None:
        self._directory.mkdir(0o711, exist_ok=True)
        for unfinished in self._directory.glob(".*"):
            unfinished.unlink()

    def path(self, checksum: str) -> Path:
        try:
            check_checksum(checksum)
        except Invalid as error:
            raise CouldNotStart(error.message, error.hint) from error
        return self._directory / checksum.replace(":", "-")

    async def get(self, asset: Asset) -> None:
        path = self.path(asset.checksum)
        if not path.exists():
            await self._fetches.run(asset, lambda: self._fetch(asset, path))
        os.utime(path)

    def prune(self, checksums_in_use: Collection[str]) -> None:
        in_use = set(map(self.path, checksums_in_use))
        for path in self._directory.glob("sha*"):
            if path in in_use:
                os.utime(path)
            elif path.stat().st_mtime < time.time() - _UNUSED_FOR_S:
                path.unlink()

    async def _fetch(self, asset: Asset, path: Path) -> None:
        digest = hashlib.new(asset.checksum.partition(":")[0])
        with tempfile.NamedTemporaryFile(dir=self._directory, prefix=".") as file:

            def take(chunk: bytes) -> None:
                digest.update(chunk)
                file.write(chunk)

            async for chunk in _download(asset) if asset.is_url else self._fetch_blob(asset.blob):
                await asyncio.to_thread(take, chunk)
                if file.tell() > MAX_BLOB_BYTES:
                    raise CouldNotStart(f"{asset.shown} has more than {format_size(MAX_BLOB_BYTES)}")
            if (found := f"{digest.name}:{digest.hexdigest()}") != asset.checksum:
                raise CouldNotStart(
                    f"{asset.shown} has the checksum {found}, and not {asset.checksum}",
                    "If the file was meant to change, put the new checksum in the Compose file.",
                )
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
            if not path.exists():  # The same content may have come from another source meanwhile.
                os.link(file.name, path)


async def _download(asset: Asset) -> AsyncIterator[bytes]:
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, auto_decompress=False, trust_env=True) as session,
            session.get(asset.source, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if response.status != 200:
                raise CouldNotStart(f"{asset.shown} gives {response.status} {response.reason}")
            async for chunk in response.content.iter_chunked(2**20):
                yield chunk
    except (aiohttp.ClientError, TimeoutError) as error:
        # Other errors quote the URL, which may hold a password.
        cause = str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
        raise CouldNotStart(f"{asset.shown} cannot be fetched: {cause}") from error
