"""Keeps blobs on every server, and on a majority before a deploy that needs them is acknowledged."""

import asyncio
import os
import time
from collections.abc import AsyncIterable, Callable, Collection, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
import msgspec
import structlog
from aiohttp import web

from orlop.control.pruning import needed_blobs
from orlop.model.errors import Invalid, OrlopError, Unavailable
from orlop.model.files import disk_error
from orlop.model.servers import PEER_PATH
from orlop.model.views import Problem
from orlop.server.peers import CONNECT_S, Peers
from orlop.server.writer import Writer
from orlop.store.blobs import Blobs

_UNCLAIMED_S = 3600  # How long an upload may wait for its deploy.
_REVIEW_S = 600.0
_RETRY_S = 10.0
_ASK_S = 10.0
_SLOWEST_BYTES_PER_S = 2**19
_CHUNK_BYTES = 2**18

log = structlog.get_logger()


class Copies:
    def __init__(self, blobs: Blobs, peers: Peers, writer: Writer) -> None:
        self._blobs = blobs
        self._peers = peers
        self._writer = writer
        # They outlast the request that began them, so that one which is repeated finds the work done.
        self._transfers: dict[tuple[str, str], asyncio.Task[None]] = {}

    async def find(self, digest: str) -> bool:
        """Whether it is here, once the other servers have been asked. A new leader may have missed it."""
        if not self._blobs.touch(digest):
            await asyncio.shield(self._transfer("", digest, lambda: self._fetch(digest)))
        return self._blobs.touch(digest)

    async def spread(self, digest: str) -> None:
        """Returns once a majority of the servers have it. The copying to the rest carries on."""
        servers = await self._writer.read(lambda state: state.cluster.servers)
        others = [address for address in servers if address != self._peers.own.address]
        lacking = (len(others) + 1) // 2
        causes = [f"{address} is down" for address in others if address not in self._peers.others]
        pending = {self._push(address, digest) for address in others if address in self._peers.others}
        while 0 < lacking <= len(pending):
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            failures = [error for task in done if (error := task.exception())]
            causes += [error.message if isinstance(error, OrlopError) else repr(error) for error in failures]
            lacking -= len(done) - len(failures)
        if lacking > 0:
            raise Unavailable(
                f"an image or shipped folder cannot be put on a majority of the servers: {'; '.join(causes)}",
                "Bring a server back, or remove one that is gone for good with `orlop server rm`.",
            )

    async def keep_spread(self) -> None:
        while True:
            running, wait_s = self._peers.running, _REVIEW_S
            try:
                await self._review(await self._writer.read(needed_blobs))
            except (OSError, Unavailable) as error:
                log.warning("blobs were not all copied, which will be tried again", cause=str(error))
                wait_s = _RETRY_S
            if self._peers.running is running:
                await self._peers.changed(wait_s)

    async def _review(self, needed: Collection[str]) -> None:
        """Gives each running server what it lacks, and lets it collect what is no longer needed."""
        for digest in await asyncio.to_thread(keep, self._blobs, needed):
            await self.find(digest)
        outcomes = await asyncio.gather(
            *(self._supply(address, needed) for address in self._peers.others), return_exceptions=True
        )
        for outcome in outcomes:
            if outcome:
                raise outcome

    def stop(self) -> None:
        for task in self._transfers.values():
            task.cancel()

    async def _supply(self, address: str, needed: Collection[str]) -> None:
        for digest in await self._ask(address, "keep", needed):
            if self._blobs.touch(digest):
                await asyncio.shield(self._transfer(address, digest, partial(self._send, address, digest)))

    def _push(self, address: str, digest: str) -> "asyncio.Task[None]":
        return self._transfer(address, digest, partial(self._offer, address, digest))

    def _transfer(
        self, address: str, digest: str, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> "asyncio.Task[None]":
        def forget(task: "asyncio.Task[None]") -> None:
            del self._transfers[address, digest]
            if not task.cancelled():
                task.exception()  # Nobody need be waiting for it any more.

        if (address, digest) not in self._transfers:
            self._transfers[address, digest] = asyncio.create_task(work())
            self._transfers[address, digest].add_done_callback(forget)
        return self._transfers[address, digest]

    async def _offer(self, address: str, digest: str) -> None:
        if await self._ask(address, "lacking", [digest]):
            await self._send(address, digest)

    async def _send(self, address: str, digest: str) -> None:
        path = self._blobs.path(digest)
        with _calling(address), path.open("rb") as file:
            async with (
                asyncio.timeout(3 * _ASK_S + path.stat().st_size / _SLOWEST_BYTES_PER_S),
                self._call("PUT", address, digest, data=file) as response,
            ):
                await _check(address, response)

    async def _fetch(self, digest: str) -> None:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S, sock_read=_ASK_S)
        for address in self._peers.others:
            with suppress(Unavailable, Invalid), _calling(address):
                async with self._call("GET", address, digest, timeout=timeout) as response:
                    await _check(address, response)
                    await receive(self._blobs, digest, response.content.iter_chunked(_CHUNK_BYTES))
                return

    async def _ask(self, address: str, question: str, digests: Collection[str]) -> list[str]:
        with _calling(address):
            async with (
                asyncio.timeout(_ASK_S),
                self._call("POST", address, question, data=msgspec.json.encode(digests)) as response,
            ):
                await _check(address, response)
                return msgspec.json.decode(await response.read(), type=list[str])

    def _call(self, method: str, address: str, name: str, **options: Any) -> Any:
        path = f"{PEER_PATH}/blobs/{name}"
        return self._peers.request(method, address, path, headers=self._peers.credentials, **options)


def keep(blobs: Blobs, needed: Collection[str]) -> list[str]:
    """Collects the others, and gives those that are not here."""
    blobs.collect(set(needed), time.time() - _UNCLAIMED_S)
    return lacking(blobs, needed)


def lacking(blobs: Blobs, digests: Collection[str]) -> list[str]:
    return [digest for digest in digests if not blobs.touch(digest)]


async def receive(blobs: Blobs, digest: str, chunks: AsyncIterable[bytes]) -> None:
    try:
        with closing(blobs.upload(digest)) as upload:
            async for chunk in chunks:
                await asyncio.to_thread(upload.write, chunk)
            await asyncio.to_thread(upload.finish)
    except (ConnectionError, TimeoutError):
        raise
    except OSError as error:
        raise disk_error(blobs.path(digest), error) from error


async def send(blobs: Blobs, digest: str, request: web.Request) -> web.StreamResponse:
    """Not a `FileResponse`, which asyncio cannot wind up when a TLS connection breaks under it."""
    with blobs.path(digest).open("rb") as file:
        response = web.StreamResponse()
        response.content_length = os.fstat(file.fileno()).st_size
        await response.prepare(request)
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            await response.write(chunk)
    return response


async def _check(address: str, response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise Unavailable(f"{address}: {msgspec.json.decode(await response.read(), type=Problem).message}")


@contextmanager
def _calling(address: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
        raise Unavailable(f"{address} does not answer") from error
