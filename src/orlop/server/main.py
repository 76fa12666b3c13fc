"""Puts a server together, and runs it."""

import asyncio
import asyncio.sslproto
import errno
import gc
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import psutil
import structlog
from aiohttp import web

from orlop.control.pruning import needed_blobs
from orlop.model.errors import Conflict, Invalid, Unavailable
from orlop.model.files import claim_folder
from orlop.pki.authority import Authority
from orlop.pki.sealing import Sealer
from orlop.pki.trust import is_loopback, join_address, split_address
from orlop.server.agents import Agents
from orlop.server.api import ROUTES
from orlop.server.channels import Channels
from orlop.server.config import Config
from orlop.server.context import Context
from orlop.server.duties import DUTIES
from orlop.server.routing import build_app
from orlop.server.tokens import write_token_files
from orlop.server.watch import Watch
from orlop.server.writer import Writer
from orlop.store.base import Store
from orlop.store.blobs import Blobs
from orlop.store.sqlite import SqliteStore

__all__ = ["Config", "running", "tune_process"]

_CHORES_INTERVAL_S = 600
_UNCLAIMED_BLOB_S = 3600  # How long an upload may wait for its deploy.
_RENEW_AFTER_S = 30 * 86400
_TLS_RECORD_BYTES = 17 * 1024

log = structlog.get_logger()


@asynccontextmanager
async def running(config: Config, store: Store | None = None) -> AsyncIterator[Context]:
    """Serves for as long as the block lasts. If a part of the server fails, the block fails with it."""
    host, port = split_address(config.listen)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        stack.enter_context(claim_folder(config.directory, "server"))
        writer = Writer(store or SqliteStore(config.directory / "store.db"), config.settings)
        stack.callback(writer.close)
        await writer.open()
        server = _assemble(config, writer)
        public_host, public_port = _public_address(config, host, listener.getsockname()[1])
        server.address = join_address(public_host, public_port)
        authority = tls = None
        hosts = [public_host, socket.gethostname(), "localhost", "127.0.0.1"]
        if config.tls or not (is_loopback(host) and is_loopback(public_host)):
            authority = Authority(config.directory)
            server.fingerprint, tls = authority.fingerprint, authority.server_context(hosts)
            _shrink_tls_buffers()
        async with asyncio.TaskGroup() as group:
            work = [
                group.create_task(writer.run()),
                group.create_task(_do_chores(server, authority, tls, hosts)),
                *(group.create_task(duty(server)) for duty in DUTIES),
            ]
            try:
                await write_token_files(server, config.directory)
                async with _serving(server, listener, tls):
                    yield server
            finally:
                for task in work:
                    task.cancel()


def _assemble(config: Config, writer: Writer) -> Context:
    sealer = Sealer(config.directory / "secrets.key")
    for content in list(writer.control.state.contents.values())[:1]:
        sealer.open(content)  # With the wrong key, refuse to start, rather than fail each task in turn.
    agents = Agents(writer, sealer)
    blobs = Blobs(config.directory / "blobs")
    return Context(writer, agents, Channels(agents), Watch(writer), sealer, blobs, config, config.local)


@asynccontextmanager
async def _serving(
    server: Context, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        build_app(server, ROUTES), access_log=None, handler_cancellation=True, shutdown_timeout=0.1
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls, backlog=4096).start()
        yield
    finally:
        for link in list(server.agents.links.values()):
            link.close()
        await runner.cleanup()


def _listen(host: str, port: int) -> socket.socket:
    """Bound before anything is written, and listening only once requests can be answered."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
    except OSError as error:
        raise Invalid(f"cannot listen on {join_address(host, port)}: {error.strerror}") from error
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        problem = Conflict if error.errno == errno.EADDRINUSE else Invalid
        raise problem(
            f"cannot listen on {join_address(host, port)}: {error.strerror}",
            "Choose another address with --listen.",
        ) from error
    return listener


def _public_address(config: Config, host: str, port: int) -> tuple[str, int]:
    if config.advertise:
        public_host, public_port = split_address(config.advertise)
        has_port = config.advertise.endswith(f":{public_port}")
        return public_host, public_port if has_port else port
    return (_own_address() if host in ("0.0.0.0", "::") else host), port


def _own_address() -> str:
    """The address on this machine's default route, or else its first that is not loopback."""
    try:
        with open("/proc/net/route") as table:
            default = [line.split()[0] for line in table if line.split()[1] == "00000000"]
    except OSError:
        default = []
    interfaces = psutil.net_if_addrs()
    for name in [*default, *interfaces]:
        for address in interfaces.get(name, ()):
            if address.family == socket.AF_INET and not is_loopback(address.address):
                return address.address
    return "127.0.0.1"


def _shrink_tls_buffers() -> None:
    """asyncio gives every TLS connection a 256 KiB buffer, which is over a gigabyte for 5,000 agents."""
    asyncio.sslproto.SSLProtocol.max_size = _TLS_RECORD_BYTES


def tune_process() -> None:
    """For a process that is a server and nothing else."""
    import resource

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**20), most_files))
    # Records form no cycles, and the default thresholds would walk all of them again and again.
    gc.set_threshold(50_000, 20, 50)


async def _do_chores(
    server: Context, authority: Authority | None, tls: ssl.SSLContext | None, hosts: list[str]
) -> None:
    renewed_at = time.time()
    while True:
        await asyncio.sleep(_CHORES_INTERVAL_S)
        try:
            needed = await server.writer.read(needed_blobs)
            await asyncio.to_thread(server.blobs.collect, needed, time.time() - _UNCLAIMED_BLOB_S)
            if authority and tls and abs(time.time() - renewed_at) > _RENEW_AFTER_S:
                authority.renew(tls, hosts)
                renewed_at = time.time()
        except (OSError, Unavailable) as error:
            log.warning("a chore failed, and will be tried again", cause=str(error))
