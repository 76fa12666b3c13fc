"""The servers themselves, and backups."""

import asyncio
import time
from typing import Annotated

import msgspec
import structlog
from aiohttp import web

from orlop import __version__
from orlop.control.pruning import needed_blobs
from orlop.model.errors import Conflict
from orlop.model.records import Token
from orlop.model.servers import ServerView, Welcome
from orlop.model.users import FIRST_ADMIN
from orlop.pki import keys
from orlop.pki.trust import join_address, split_address
from orlop.server import membership
from orlop.server.routing import Call, Routes, Streams
from orlop.server.tokens import issue_once
from orlop.store import backup, base

routes = Routes()

log = structlog.get_logger()


@routes.add("GET", "/servers", role="viewer")
async def servers(call: Call) -> list[ServerView]:
    """List servers."""
    return await call.read(lambda state: membership.views(state, call.server.peers))


@routes.add("DELETE", "/servers/{address}")
async def remove(call: Call) -> msgspec.Raw:
    """Forget a server that is down."""
    address = join_address(*split_address(call.path("address")))
    return await call.write(lambda state: membership.remove(state, call.server.peers, address))


@routes.add("POST", "/servers/{address}/keys")
async def welcome(call: Call) -> Welcome:
    """Get what a new server needs."""
    server, address = call.server, join_address(*split_address(call.path("address")))
    if not server.config.store:
        raise Conflict(
            "this cluster keeps its state in SQLite, which has room for one server",
            "Move it to ZooKeeper with `orlop backup` and `orlop restore --store`.",
        )
    made = await issue_once(call, Token("", "user", FIRST_ADMIN, note=f"admin.token of {address}"))
    log.info("the keys were given to a new server", address=address, user=call.token.name)
    return Welcome(keys.read_keys(server.config.directory), made.token)


@routes.add("GET", "/backup")
async def take_backup(call: Call) -> Annotated[web.StreamResponse, Streams("application/x-tar")]:
    """Take a backup.

    It writes nothing, so it works when the disk is full.
    """
    server, with_keys = call.server, not call.flag("no_keys")
    records, needed = await server.writer.dump(needed_blobs)
    found = [digest for digest in sorted(needed) if await server.copies.find(digest)]
    held = keys.read_keys(server.config.directory)
    manifest = backup.Manifest(
        base.FORMAT,
        __version__,
        time.time(),
        keys.secrets_mark(server.config.directory),
        has_ca=keys.CA in held,
        blobs=tuple(found),
        lost_blobs=tuple(sorted(needed.difference(found))),
    )
    log.info("a backup is being taken", user=call.token.name, with_keys=with_keys)
    chunks = backup.pack(manifest, records, held if with_keys else {}, server.blobs)
    response = await call.stream("application/x-tar")
    while chunk := await asyncio.to_thread(next, chunks, b""):
        await response.write(chunk)
    return response
