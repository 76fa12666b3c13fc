"""One spell as leader. All of it is made anew each time, so nothing from an earlier term can linger."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from aiohttp import web

from orlop import __version__
from orlop.pki.keys import secrets_mark
from orlop.server import copies, membership
from orlop.server.agents import Agents
from orlop.server.api import ROUTES
from orlop.server.channels import Channels
from orlop.server.context import Context
from orlop.server.dashboard import add_dashboard
from orlop.server.duties import DUTIES
from orlop.server.monitoring import Leading, add_monitoring
from orlop.server.routing import build_app
from orlop.server.site import Site
from orlop.server.tokens import write_token_files
from orlop.server.watch import Watch
from orlop.server.writer import Writer
from orlop.store import backup, base, migrations
from orlop.store.base import Store, Term

log = structlog.get_logger()


@asynccontextmanager
async def leading(site: Site, store: Store) -> AsyncIterator[Context]:
    """Leads for as long as the block lasts. If a part of the server fails, the block fails with it."""
    if store.format < base.FORMAT:
        await asyncio.get_running_loop().run_in_executor(site.store_thread, _migrate, site, store)
    writer = Writer(store, site.config.settings, site.store_thread)
    await writer.open()
    server = _assemble(site, writer)
    async with asyncio.TaskGroup() as group:
        jobs = (writer.run(), server.copies.keep_spread(), membership.keep_current(server))
        work = [group.create_task(job) for job in (*jobs, *(duty(server) for duty in DUTIES))]

        def stop() -> None:
            for task in work:
                task.cancel()
            server.copies.stop()
            for link in list(server.agents.links.values()):
                link.close()

        try:
            await membership.enrol(server)
            if not site.has_led:
                await write_token_files(server, site.config.directory)
                site.has_led = True
            async with site.door.serving(leaders_app(server)):
                try:
                    yield server
                finally:
                    stop()  # Before the door closes, so that requests in hand are told why they failed.
        finally:
            stop()


def leaders_app(server: Context) -> web.Application:
    app = build_app(server, ROUTES)
    add_monitoring(app, Leading(server))
    add_dashboard(app)
    return app


def _assemble(site: Site, writer: Writer) -> Context:
    for content in list(writer.control.state.contents.values())[:1]:
        site.sealer.open(content)  # With the wrong key, refuse to start, rather than fail each task in turn.
    agents = Agents(writer, site.sealer)
    return Context(
        writer,
        agents,
        Channels(agents),
        Watch(writer),
        site.sealer,
        site.blobs,
        copies.Copies(site.blobs, site.peers, writer),
        site.peers,
        site.config,
        site.config.local,
        site.fingerprint,
        site.door.address,
        site.mesos_door,
    )


def _migrate(site: Site, store: Store) -> None:
    term = store.lead()
    found, before = store.format, store.dump()
    if found == base.FORMAT:
        return  # Another server has done it.
    directory = site.config.directory
    # Blobs and keys are left out: they are in this folder, and a migration changes neither.
    path = directory / f"before-format-{base.FORMAT}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.tar"
    manifest = backup.Manifest(found, __version__, time.time(), secrets_mark(directory))
    backup.save(path, backup.pack(manifest, before, {}, site.blobs))
    changes = migrations.difference(before, migrations.migrated(before, found))
    store.convert(Term(term.epoch, term.sequence + 1), changes, base.FORMAT)
    log.info("the store was migrated", old_format=found, new_format=base.FORMAT, backup=str(path))
