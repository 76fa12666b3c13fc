import asyncio
import hashlib
import io
import json
import re
import ssl
import urllib.request

import msgspec
import pytest
from msgspec.structs import replace

from orlop.client import Client, File, Invalid, RegistryLogin, Unauthorized
from orlop.model import wire
from orlop.model.errors import Forbidden, Unavailable
from orlop.model.records import Token
from orlop.model.status import TaskState, TaskStatus
from orlop.model.users import ROLES
from orlop.pki.authority import Authority
from orlop.pki.sealing import Sealer
from orlop.pki.tokens import parse_token
from orlop.server.api import ROUTES
from orlop.server.term import leaders_app
from orlop.server.tokens import issue
from tests.control.harness import service
from tests.server.conftest import FACTS, receive, stream
from tests.support import until


def path_for(route):
    return re.sub(r"\{\w+(?::(\w+)[^}]*)?\}", lambda match: match[1] or "x", route.path)


async def test_every_route_refuses_no_token_a_wrong_one_and_one_of_another_role(server):
    async with server.node("a") as uplink:
        tokens = {"node": str(uplink.ticket)}
        for kind in {route.role for route in ROUTES} - {"node", *ROLES}:
            tokens[kind] = await issue(server.context, Token("", kind))
        for role in ROLES:
            await server.call("create_user", f"a-{role}", role=role)
            tokens[role] = await server.call("create_token", f"a-{role}")
        expired = await issue(server.context, Token("", "user", "a-admin", expires_at=1))
        for route in ROUTES:
            allowed = ROLES[ROLES.index(route.role) :] if route.role in ROLES else (route.role,)
            refused = {"": 401, "nonsense": 401, "orlop-" + "0" * 40: 401, expired: 401}
            refused |= {token: 403 for role, token in tokens.items() if role not in allowed}
            for token, status in refused.items():
                assert (await server.request(route.method, path_for(route), token))[0] == status, route


async def test_only_the_dashboards_files_and_the_probes_need_no_token(server):
    table = {re.sub(r":[^}]*", "", route.path): path_for(route) for route in ROUTES}
    served = set()
    for route in leaders_app(server.context).router.routes():
        path = route.resource.canonical
        filled = table.get(path) or path.replace("{file}", "main.js")
        if (await server.request(route.method, filled))[0] != 401:
            served.add((route.method.replace("HEAD", "GET"), path))
    assert served == {("GET", path) for path in ("/", "/ui/{file}", "/healthz", "/readyz")}


def test_a_viewer_changes_nothing_but_its_own_tokens():
    writes = [
        (route.method, route.path) for route in ROUTES if route.role == "viewer" and route.method != "GET"
    ]
    assert writes == [("DELETE", "/v1/tokens/{token}"), ("POST", "/v1/sign-ins")]


async def test_every_route_of_a_deployer_refuses_another_owners_app(server):
    await server.deploy("x", service("x"))
    (task,) = await server.call("tasks")
    await server.call("create_user", "bob", role="deployer")
    token = await server.call("create_token", "bob")
    routes = [route for route in ROUTES if route.role == "deployer"]
    # A blob is known by its content, and a session only to the token that opened it.
    others = {route.path for route in routes if "{app}" not in route.path and "{task}" not in route.path}
    assert others == {"/v1/blobs/{digest}", "/v1/sessions/{session}/input"}
    for route in [route for route in routes if route.path not in others]:
        path = path_for(route).replace("/tasks/x", f"/tasks/{task.id}")
        status, body = await server.request(route.method, path, token)
        assert (status, json.loads(body)["message"]) == (403, "the app x belongs to admin"), route


async def test_no_route_of_a_node_takes_another_nodes_identity(server):
    """A node is known by its token alone. What a path can name, the next lines try as the wrong node."""
    assert {route.path for route in ROUTES if route.role == "node"} == {
        "/v1/agent/stream",
        "/v1/agent/channels/{channel}",
        "/v1/agent/blobs/{digest}",
    }
    blob = hashlib.sha256(b"image").hexdigest()
    async with server.node("a") as a, server.node("b") as b, stream(a) as to_a, stream(b) as to_b:
        assert (await receive(to_a)).whole and (await receive(to_b)).whole
        await server.call("put_blob", blob, io.BytesIO(b"image"))
        await server.deploy("shop", service("api", image_blob=blob, target="a"))
        (assignment,) = (await receive(to_a)).tasks
        assert (await server.request("GET", f"/v1/agent/blobs/{blob}", str(b.ticket)))[0] == 403

        errand = asyncio.create_task(server.context.channels.ask("a", wire.ListVolumes()))
        channel = (await receive(to_a)).id
        assert (await server.request("GET", f"/v1/agent/channels/{channel}", str(b.ticket)))[0] == 404
        errand.cancel()

        lie = wire.Report(
            {assignment.id: TaskStatus(TaskState.FAILED)}, facts=replace(FACTS, hostname="heard")
        )
        await to_b.send_bytes(msgspec.msgpack.encode(lie))
        state = server.context.writer.control.state
        await asyncio.to_thread(until, lambda: state.nodes["b"].facts.hostname == "heard")
        assert (await server.call("task", assignment.id)).state == "assigned"


async def test_a_client_sends_nothing_to_a_server_with_another_ca(server, tmp_path_factory):
    stranger = Authority(tmp_path_factory.mktemp("other")).fingerprint
    client = Client(token=str(parse_token(server.token)._replace(fingerprint=stranger)))
    with pytest.raises(Unauthorized, match="does not have the CA"):
        await asyncio.to_thread(client.cluster)


async def test_showing_the_right_ca_is_not_enough_without_a_certificate_from_it(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    context = Authority(folder).server_context([])
    own = (folder / "server.pem").read_text().removesuffix((folder / "ca.crt").read_text())
    (folder / "server.pem").write_text(own + (server.directory / "ca.crt").read_text())
    context.load_cert_chain(folder / "server.pem")
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), "127.0.0.1", ssl=context
    ) as other:
        client = Client(f"127.0.0.1:{other.sockets[0].getsockname()[1]}", server.token)
        with pytest.raises(Unavailable, match="certificate verify failed"):
            await asyncio.to_thread(client.cluster)


def test_a_token_with_no_ca_is_never_sent_off_loopback():
    with pytest.raises(Invalid, match="not loopback"):
        Client("server.invalid", "orlop-" + "0" * 40)


async def test_ordinary_tools_can_use_the_ca_file(server):
    context = ssl.create_default_context(cafile=server.directory / "ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    request = urllib.request.Request(
        f"{server.client.url}/v1/nodes", headers={"Authorization": f"Bearer {server.token}"}
    )
    with await asyncio.to_thread(opener.open, request) as answer:
        assert json.load(answer) == []


async def test_an_agent_gets_its_own_tasks_secrets_and_blobs_and_no_others(server):
    blob = hashlib.sha256(b"image").hexdigest()
    async with server.node("a") as a, server.node("b") as b, stream(a) as to_a, stream(b) as to_b:
        assert (await receive(to_a)).whole and (await receive(to_b)).whole
        await server.call("put_blob", blob, io.BytesIO(b"image"))
        secret = (File("key", "/key", "key", secret=True),)
        await server.deploy(
            "shop",
            service("api", files=secret, image_blob=blob, target="a"),
            service("cache", image="public", target="b"),
            contents={"key": b"s3cret"},
            logins={"v1": RegistryLogin("me", "passw0rd")},
        )
        (ours,), (theirs,) = (await receive(to_a)).bundles.values(), (await receive(to_b)).bundles.values()
        assert (list(ours.contents.values()), ours.login.password) == ([b"s3cret"], "passw0rd")
        assert (theirs.spec.name, theirs.contents, theirs.login) == ("cache", {}, None)
        assert [chunk async for chunk in a.fetch_blob(blob)] == [b"image"]
        with pytest.raises(Forbidden):
            await anext(b.fetch_blob(blob))
    stored = b"".join(path.read_bytes() for path in server.directory.glob("store.db*"))
    assert b"cache" in stored
    for hidden in ("s3cret", "passw0rd", parse_token(server.token).secret, a.ticket.secret):
        assert hidden.encode() not in stored


async def test_a_token_fixes_the_pool_and_the_role(server):
    await server.call("create_pool", "edge")
    async with server.node("beside"):
        server.join_token = await server.call("join_token", "edge", "worker")
        async with server.node("apart"):
            found = [(node.name, node.pool, node.role) for node in await server.call("nodes")]
    assert found == [("apart", "edge", "worker"), ("beside", "default", "manager")]


async def test_a_removed_node_is_told_and_cannot_come_back(server):
    async with server.node("a") as uplink:
        async with stream(uplink) as socket:
            await receive(socket)
            await server.call("remove_node", "a")
            assert "removed" in (await receive(socket)).message
        with pytest.raises(Unauthorized):
            async with stream(uplink):
                pass


async def test_an_agent_of_another_protocol_is_told_what_to_upgrade(server):
    async with server.node("a") as uplink, stream(uplink, wire.PROTOCOL + 1) as socket:
        assert "servers first" in (await receive(socket)).hint


def test_sealed_content_opens_only_with_its_own_key(tmp_path):
    sealer = Sealer(tmp_path / "key")
    content = sealer.seal("shop", b"s3cret")
    assert Sealer(tmp_path / "key").open(content) == b"s3cret"
    assert sealer.seal("shop", b"s3cret").id == content.id != sealer.seal("shop", b"other").id
    with pytest.raises(Unavailable, match="not the key"):
        Sealer(tmp_path / "other").open(content)
