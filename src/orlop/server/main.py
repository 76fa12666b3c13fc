"""Puts a server together, and runs it."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from typing import TypeVar

from orlop.model.files import claim_folder
from orlop.pki import keys
from orlop.pki.authority import Authority
from orlop.pki.sealing import Sealer
from orlop.server import certificates, joining
from orlop.server.config import Config
from orlop.server.context import Context
from orlop.server.door import Door
from orlop.server.mesos.door import listening
from orlop.server.peers import Peers
from orlop.server.site import Site
from orlop.server.succession import Succession
from orlop.server.term import leading
from orlop.store.base import Store
from orlop.store.blobs import Blobs
from orlop.store.sqlite import SqliteStore
from orlop.store.zookeeper import ZooKeeperStore

__all__ = ["Config", "running", "serve", "tune_process"]

S = TypeVar("S", bound=Store)


async def serve(config: Config, on_ready: Callable[[Site], None]) -> None:
    """Runs until it is cancelled, or a part of the server fails."""
    if not (location := config.store):
        async with _prepared(config, lambda _: _open_sqlite(config)) as (site, alone), leading(site, alone):
            on_ready(site)
            await asyncio.Future()
        return

    def open_store(address: str) -> ZooKeeperStore:
        with ExitStack() as stack:
            store = stack.enter_context(closing(ZooKeeperStore(location, config.session_timeout_s)))
            joining.join(config, store, address)
            stack.pop_all()
        return store

    async with _prepared(config, open_store) as (site, store):
        await Succession(site, store, lambda: on_ready(site)).run()


@asynccontextmanager
async def running(config: Config, store: Store | None = None) -> AsyncIterator[Context]:
    """A server that is alone, for as long as the block lasts. If a part of it fails, so does the block."""
    async with (
        _prepared(config, lambda _: store or _open_sqlite(config)) as (site, opened),
        leading(site, opened) as server,
    ):
        yield server


def _open_sqlite(config: Config) -> SqliteStore:
    joining.check_is_alone(config.directory)
    return SqliteStore(config.directory / joining.SQLITE_FILE)


@asynccontextmanager
async def _prepared(config: Config, open_store: Callable[[str], S]) -> AsyncIterator[tuple[Site, S]]:
    async with AsyncExitStack() as stack:
        door = stack.enter_context(closing(Door(config.listen, config.advertise)))
        stack.enter_context(claim_folder(config.directory, "server"))
        thread = ThreadPoolExecutor(1, "store")
        store = await asyncio.get_running_loop().run_in_executor(thread, open_store, door.address)
        stack.callback(store.close)
        stack.callback(thread.shutdown)  # A commit that is under way ends first.
        sealer = Sealer(config.directory / keys.SECRETS)
        authority = Authority(config.directory) if config.tls or not door.is_on_loopback else None
        peers = Peers(door.address, sealer, authority.client_context() if authority else None)
        stack.push_async_callback(peers.close)
        if not config.store:
            peers.note([peers.own])
        blobs = Blobs(config.directory / "blobs")
        site = Site(config, door, peers, sealer, blobs, authority.fingerprint if authority else "", thread)
        if authority:
            certificates.secure(door, authority)
            group = await stack.enter_async_context(asyncio.TaskGroup())
            stack.callback(group.create_task(certificates.keep_renewing(door, authority)).cancel)
        if config.mesos:
            await stack.enter_async_context(listening(site, config.mesos))
        yield site, store


def tune_process() -> None:
    """For a process that is a server and nothing else."""
    import resource

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**20), most_files))
    # Records form no cycles, and the default thresholds would walk all of them again and again.
    gc.set_threshold(50_000, 20, 50)
    gc.freeze()  # Nor need modules be walked, least of all at exit, while a successor needs the CPU.
