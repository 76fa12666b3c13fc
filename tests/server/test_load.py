"""Callers that are slow, greedy or no longer welcome."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from structlog.testing import capture_logs

from orlop.client import Client, Unauthorized
from orlop.model.errors import NoLeader
from orlop.pki.tokens import parse_token
from orlop.pki.trust import SERVER_NAME, split_address
from orlop.server import load
from tests.control.harness import service
from tests.server.conftest import receive, stream


@pytest.fixture
async def ann(server):
    await server.call("create_user", "ann", role="deployer")
    return await server.call("create_token", "ann")


@asynccontextmanager
async def connection(server, request="", token="", headers="", body=b""):
    host, port = split_address(parse_token(server.token).address)
    reader, writer = await asyncio.open_connection(host, port, ssl=server.tls, server_hostname=SERVER_NAME)
    if request:
        head = f"{request} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n{headers}\r\n"
        writer.write(head.encode() + body)
    try:
        yield reader
    finally:
        writer.transport.abort()


def stalled(server, token, sent):
    return connection(server, "PUT /v1/apps/x", token, "Content-Length: 5000\r\n", b" " * sent)


async def until_status(server, token, wanted, request="GET /v1/cluster", **options):
    async with asyncio.timeout(60):
        while (answer := await server.request(*request.split(), token, **options))[0] != wanted:
            await asyncio.sleep(0.01)
    return json.loads(answer[1])


async def test_a_user_with_too_many_requests_gets_429_and_holds_up_nobody_else(server, ann, monkeypatch):
    async with stalled(server, ann, 1), stalled(server, ann, 1):
        await until_status(server, ann, 200)
        monkeypatch.setattr(load, "MOST_REQUESTS_EACH", 2)
        assert (await until_status(server, ann, 429))["code"] == "overloaded"
        async with connection(server, "GET /v1/cluster", ann) as reader:
            assert b"Retry-After: 1" in await reader.readuntil(b"\r\n\r\n")
        await server.deploy("shop", service("web"))
    await until_status(server, ann, 200)


async def test_a_full_server_says_503_and_still_hears_its_agents(server, ann, monkeypatch):
    async with server.node("a") as uplink, stalled(server, ann, 1):
        await until_status(server, ann, 200)
        monkeypatch.setattr(load, "MOST_REQUESTS", 1)
        await until_status(server, server.token, 503)
        async with stream(uplink) as socket:
            assert (await receive(socket)).whole


async def test_bodies_are_bounded_for_each_user_and_in_all(server, ann, monkeypatch):
    monkeypatch.setattr(load, "MOST_BYTES_EACH", 3000)
    monkeypatch.setattr(load, "MOST_BYTES", 4000)
    attempt = {"request": "POST /v1/apps/x/stop", "data": b" " * 1500 + b"{}"}
    async with stalled(server, ann, 2000):
        await until_status(server, ann, 429, **attempt)
        await until_status(server, server.token, 404, **attempt)
        await until_status(server, server.token, 503, attempt["request"], data=b" " * 2500 + b"{}")
    await until_status(server, ann, 404, **attempt)


async def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    async with connection(server, "PUT /v1/apps/x", server.token, f"Content-Length: {2**30}\r\n") as reader:
        assert b"more than 64 MiB" in await reader.readuntil(b"}")


async def test_a_body_that_stops_coming_is_given_up(server, monkeypatch):
    monkeypatch.setattr(load, "IDLE_S", 0.05)
    async with stalled(server, server.token, 1) as reader:
        assert b" 408 " in await reader.readline()


@pytest.mark.parametrize("path", ["apps/x", f"blobs/{'0' * 64}"])
async def test_a_body_that_cannot_be_decoded_is_refused(server, path):
    options = {"headers": {"Content-Encoding": "gzip"}, "data": b"this is not gzip"}
    assert (await server.request("PUT", f"/v1/{path}", server.token, **options))[0] == 400


async def test_an_import_whose_body_cannot_be_decoded_ends(server):
    async with server.node("a") as uplink, stream(uplink) as socket:
        await receive(socket)
        options = {"headers": {"Content-Encoding": "gzip"}, "data": b"this is not gzip"}
        answer = asyncio.create_task(
            server.request("PUT", "/v1/volumes/v/data?node=a", server.token, **options)
        )
        async with uplink.socket(f"channels/{(await receive(socket)).id}"):
            assert (await asyncio.wait_for(answer, 10))[0] == 400


async def test_logs_that_end_with_the_term_are_not_taken_for_a_bug(server, monkeypatch):
    async def deposed(*_):
        raise NoLeader("the server has stopped leading")

    await server.deploy("shop", service("web"))
    monkeypatch.setattr(server.context.watch, "changed", deposed)
    with capture_logs() as said:
        async with connection(server, "GET /v1/apps/shop/logs?follow=true", server.token) as reader:
            await reader.read()
    assert not [entry for entry in said if entry["log_level"] == "error"]


async def test_revoking_a_token_ends_its_streams(server, ann):
    await server.deploy("shop", service("web"))
    async with connection(server, "GET /v1/apps/shop/logs?follow=true", ann) as reader:
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        client = Client(token=ann)
        (token,) = await asyncio.to_thread(client.tokens)
        await asyncio.to_thread(client.revoke_token, token.id)
        assert await reader.read() == b""
    with pytest.raises(Unauthorized):
        await asyncio.to_thread(client.me)


async def test_a_user_cannot_revoke_anothers_token(server, ann):
    theirs = next(token for token in await server.call("tokens") if token.user == "admin")
    assert (await server.request("DELETE", f"/v1/tokens/{theirs.id}", ann))[0] == 404
    assert (await server.call("me")).name == "admin"


async def test_a_stream_that_was_closed_twice_still_frees_its_node(server):
    async with server.node("a") as uplink, stream(uplink) as socket:
        await receive(socket)
        await socket.close()
        async with asyncio.timeout(60):
            while server.context.agents.links:
                await asyncio.sleep(0.01)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(load, "IDLE_S", 0.5)


async def test_a_connection_that_asks_nothing_is_closed(impatient, server):
    async with connection(server) as reader:
        assert await reader.read() == b""
