"""A real server in this process, over TLS, with a store whose commits can be made to stall or fail."""

import asyncio
import threading
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import pytest

from orlop.agent.uplink import Uplink
from orlop.client import AppSpec, Client, Deployment
from orlop.model import wire
from orlop.model.node import NodeFacts
from orlop.model.views import JoinRequest
from orlop.pki.tokens import hash_secret, new_secret, parse_token
from orlop.pki.trust import SERVER_NAME, find_target, trusting_context
from orlop.server.main import Config, running
from orlop.store.sqlite import SqliteStore

FACTS = NodeFacts("127.0.0.1", resources={"cpu": 8}, drivers=("docker",))


class FaultyStore(SqliteStore):
    def __init__(self, path):
        super().__init__(path)
        self.commits = 0
        self.entered, self.may_go_on = threading.Event(), threading.Event()
        self.may_go_on.set()
        self.fail_before = self.fail_after = None

    def commit(self, term, writes):
        self.entered.set()
        self.may_go_on.wait()
        if self.fail_before:
            raise self.fail_before
        super().commit(term, writes)
        self.commits += 1
        if self.fail_after:
            error, self.fail_after = self.fail_after, None
            raise error


class Server:
    def __init__(self, directory, context, store, session):
        self.directory, self.context, self.store, self._session = directory, context, store, session
        self.token = (directory / "admin.token").read_text().strip()
        self.join_token = (directory / "join.token").read_text().strip()
        self.client = Client(token=self.token)
        self.tls = None

    async def call(self, method, *arguments, **options):
        return await asyncio.to_thread(getattr(self.client, method), *arguments, **options)

    async def deploy(self, app, *specs, **fields):
        return await self.call("deploy", Deployment(AppSpec(app, specs), **fields))

    async def request(self, method, path, token="", **options):
        """The status and the body."""
        headers = options.pop("headers", {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        async with self._session.request(
            method,
            self.client.url + path,
            headers=headers,
            ssl=self.tls,
            server_hostname=SERVER_NAME,
            **options,
        ) as response:
            return response.status, await response.read()

    @asynccontextmanager
    async def node(self, name):
        """Joins, and gives the node's uplink."""
        join = parse_token(self.join_token)
        uplink = Uplink(join._replace(secret=new_secret()))
        try:
            await uplink.join(join, JoinRequest(name, hash_secret(uplink.ticket.secret), FACTS))
            yield uplink
        finally:
            await uplink.close()


@asynccontextmanager
async def stream(uplink, protocol=wire.PROTOCOL):
    async with uplink.socket("stream") as socket:
        await socket.send_bytes(msgspec.msgpack.encode(wire.Hello(protocol, FACTS)))
        yield socket


async def receive(socket):
    return msgspec.msgpack.decode(await socket.receive_bytes(), type=wire.ToAgent)


@pytest.fixture
async def server(tmp_path):
    store = FaultyStore(tmp_path / "store.db")
    async with (
        running(Config(tmp_path, "127.0.0.1:0", tls=True), store) as context,
        aiohttp.ClientSession() as session,
    ):
        found = Server(tmp_path, context, store, session)
        found.tls = await asyncio.to_thread(trusting_context, find_target(parse_token(found.token)), 5)
        try:
            yield found
        finally:
            store.may_go_on.set()
