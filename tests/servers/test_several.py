"""Three servers and an agent. Each test leaves them all running."""

import asyncio
import hashlib
import io
import json
import os
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from types import SimpleNamespace

import msgspec
import pytest

from orlop import __version__
from orlop.agent.uplink import Uplink
from orlop.client import Client, Conflict, Unauthorized, Unavailable
from orlop.model import wire
from orlop.model.views import JoinRequest
from orlop.pki.tokens import hash_secret, new_secret, parse_token
from orlop.pki.trust import find_target, trusting_context
from orlop.store.zookeeper import ZooKeeperStore, parse_location
from tests.chaos.work import deployment, idle
from tests.local.harness import is_alive, shell
from tests.server.conftest import FACTS, receive, stream
from tests.servers.conftest import Site, new_store
from tests.support import until

pytestmark = pytest.mark.zookeeper

SECRET = "swordfish-4f1c9a"


@pytest.fixture(scope="module")
def cluster(ensemble):
    with Site() as site:
        store = new_store(ensemble)
        # A long time-out, so that a slow machine causes no failover, and a clean stop is told from a crash.
        servers = [site.server(name, "--store", store, "--session-timeout", "50") for name in "abc"]
        first = servers[0].start()
        alone = first.token("join")
        for server in [server.start("--join", first.token(), wait=False) for server in servers[1:]]:
            server.wait()
        until(lambda: first.token().count(",") == 2, "admin.token to name every server")
        agent = site.agent("node", alone).start()
        yield SimpleNamespace(
            site=site, store=store, servers=servers, agent=agent, client=site.select(first.token())
        )


def roles(cluster):
    """The leader, and then the others."""
    until(lambda: [view.state for view in cluster.client.servers()].count("standby") == 2)
    leader = next(view.address for view in cluster.client.servers() if view.state == "leader")
    return sorted(cluster.servers, key=lambda server: server.address != leader)


@contextmanager
def stopped(*servers):
    for server in servers:
        server.stop()
    try:
        yield
    finally:
        for server in [server.start(wait=False) for server in servers]:
            server.wait()


def upload(client):
    content = os.urandom(700_000)
    digest = hashlib.sha256(content).hexdigest()
    client.put_blob(digest, io.BytesIO(content))
    return digest


def holders(cluster, digest):
    return [server for server in cluster.servers if (server.directory / "blobs" / digest).exists()]


def request(server, method, path, token="", **headers):
    ticket = parse_token(server.token())
    context = trusting_context(find_target(ticket, server.address), 30)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with opener.open(
            urllib.request.Request(f"https://{server.address}{path}", None, headers, method=method)
        ) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def test_everything_works_through_a_standby_and_no_key_reaches_zookeeper(cluster, ensemble):
    site, (leader, standby, _) = cluster.site, roles(cluster)
    via = {"ORLOP_SERVER": standby.address}
    site.write("shop/password", SECRET)
    service = shell("echo started; exec sleep 600", secrets=["password"])
    file = site.file("shop", {"secrets": {"password": {"file": "password"}}}, web=service)
    site.orlop("up", "-f", file, env=via)
    text = "there and back\n" * 100_000
    assert site.orlop("exec", "-T", "-p", "shop", "web", "cat", input=text, env=via).stdout == text
    with site.popen("logs", "--follow", "-p", "shop", env=via) as follower:
        assert "started" in follower.stdout.readline()
        follower.kill()
    assert holders(cluster, upload(Client(standby.address, leader.token()))) == [leader]
    assert request(standby, "GET", "/v1/apps/a%2Fb", standby.token())[1]["message"].count("a/b") == 1
    assert request(standby, "GET", "/v1/tasks")[0] == 401

    keys = {name: (leader.directory / name).read_bytes() for name in ("ca.key", "secrets.key")}
    assert all(
        (s.directory / name).read_bytes() == key for s in cluster.servers for name, key in keys.items()
    )
    with closing(ZooKeeperStore(parse_location(cluster.store), 30)) as store:
        stored = b"".join(value for _, _, value in store.dump())
    stored += b"".join(path.read_bytes() for path in ensemble.members[0].directory.glob("version-2/*"))
    assert b"shop/web" in stored
    for private in (SECRET.encode(), keys["secrets.key"][:32], keys["ca.key"].split(b"\n")[1]):
        assert private not in stored


def test_only_a_server_may_use_the_routes_between_servers(cluster):
    leader, standby, _ = roles(cluster)
    blob = f"/peer/blobs/{'0' * 64}"
    for method, path in (("GET", blob), ("PUT", blob), ("POST", "/peer/blobs/keep")):
        assert [request(standby, method, path, token)[0] for token in ("", leader.token())] == [401, 401]


async def test_an_agent_goes_to_the_leader_or_else_is_passed_on(cluster):
    leader, standby, _ = await asyncio.to_thread(roles, cluster)
    join = parse_token(cluster.client.join_token())._replace(address=standby.address)
    uplink = Uplink(join._replace(secret=new_secret()))
    try:
        with pytest.raises(Unauthorized):
            async with stream(uplink):
                pass
        await uplink.join(join, JoinRequest("guest", hash_secret(uplink.ticket.secret), FACTS))
        async with stream(uplink) as socket:
            assert (await receive(socket)).whole and uplink.target.address == standby.address
            assert {*(await receive(socket)).addresses} == {server.address for server in cluster.servers}
            await socket.send_bytes(msgspec.msgpack.encode(wire.Heartbeat()))
            assert await receive(socket) == wire.Heartbeat()
        async with uplink.stream():
            assert uplink.target.address == leader.address
    finally:
        await uplink.close()
        cluster.client.remove_node("guest")


def test_a_failover_restarts_no_task_applies_no_retry_twice_and_loses_no_blob(cluster):
    site, client, (leader, *others) = cluster.site, cluster.client, roles(cluster)
    site.up("steady", sleep=shell("exec sleep 600"))
    pids, connections = site.pids("steady"), cluster.agent.log.read_text().count("] connected")
    digest = upload(client)
    client.deploy(deployment("built", idle("idle", image_blob=digest)))
    assert len(holders(cluster, digest)) >= 2
    until(lambda: len(holders(cluster, digest)) == 3)
    writes = [("POST", "/v1/apps/built/restart"), ("POST", "/v1/users/admin/tokens")]

    def send(server):
        return [request(server, *write, leader.token(), **{"Idempotency-Key": "once"}) for write in writes]

    restarted, (_, made) = send(leader)
    with stopped(leader):
        (leader.directory / "blobs" / digest).unlink()
        again, (_, made_again) = send(others[0])
        assert again == restarted and client.service("built", "idle").service.revision == 2
        assert parse_token(made_again["token"]).secret == parse_token(made["token"]).secret
        assert Client(token=made["token"]).me().name == "admin"
        # Its token named the first server alone.
        until(lambda: cluster.agent.log.read_text().count("] connected") > connections)
        assert site.pids("steady") == pids
    until(lambda: leader in holders(cluster, digest), "the blob to be put back")


def test_a_new_blob_needs_a_majority_of_the_servers_that_have_not_been_removed(cluster):
    client, (leader, second, third) = cluster.client, roles(cluster)
    old = deployment("old", idle("idle", image_blob=upload(client)))
    client.deploy(old)
    with pytest.raises(Conflict, match="is running"):
        client.remove_server(second.address)
    with stopped(second, third):
        until(lambda: [view.state for view in client.servers()].count("down") == 2)
        new = deployment("new", idle("idle", image_blob=upload(client)))
        with pytest.raises(Unavailable, match=f"majority.*{second.address} is down.*orlop server rm"):
            client.deploy(new)
        assert not client.services("new")
        client.deploy(old)
        cluster.site.orlop("server", "rm", second.address)
        client.remove_server(third.address)
        assert cluster.site.json("server", "ls") == [
            {"address": leader.address, "state": "leader", "version": __version__}
        ]
        client.deploy(new)
    until(lambda: len(holders(cluster, new.app.services[0].task.image_blob)) == 3)


def test_a_server_that_does_not_belong_is_refused_and_told_what_to_do(cluster, ensemble):
    site, leader = cluster.site, roles(cluster)[0]

    def refusal(name, *flags):
        result = site.orlop(
            "server", "--dir", site.folder / name, "--listen", "127.0.0.1:0", *flags, check=None
        )
        assert result.returncode in (1, 2)
        return result.stderr

    assert "Pass --join" in refusal("d", "--store", cluster.store)
    assert "is not the store of" in refusal("d", "--store", new_store(ensemble), "--join", leader.token())
    assert not list((site.folder / "d").glob("*.key"))
    assert "only one uses TLS" in refusal("d", "--store", cluster.store, "--join", leader.token())
    assert "Name it with --store" in refusal("d")
    (site.folder / "d" / "secrets.key").write_bytes(os.urandom(64))
    assert "is not the store of" in refusal("d", "--store", cluster.store)
    assert len(cluster.client.servers()) == 3


def test_with_no_quorum_tasks_run_on_and_a_write_fails_with_the_cause(cluster, ensemble):
    site, (member,) = cluster.site, ensemble.members
    site.up("steady", sleep=shell("exec sleep 600"))
    pids = site.pids("steady")
    member.kill()
    try:
        refusal = site.orlop("scale", "-p", "steady", "sleep=2", check=1).stderr
        assert f"ZooKeeper at {cluster.store} has no quorum" in refusal and "Tasks keep running" in refusal
        status, problem = request(cluster.servers[0], "GET", "/v1/tasks", cluster.servers[0].token())
        assert (status, problem["code"]) == (503, "no_quorum") and all(map(is_alive, pids.values()))
    finally:
        member.start()
    until(lambda: site.orlop("server", "ls", check=None).returncode == 0, "a server to lead again")
    assert site.pids("steady") == pids
