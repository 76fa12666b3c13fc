import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from orlop.model.servers import Member
from orlop.pki.authority import Authority
from orlop.server import monitoring, writer
from orlop.server.peers import Peers
from orlop.server.relay import Relay
from orlop.server.standby import build_standby
from orlop.store.base import NotCommitted
from tests.conftest import ROOT
from tests.control.harness import service


def parse(text):
    """Each sample's value, by its name and its labels' values."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}


async def scrape(server):
    status, body = await server.request("GET", "/metrics", server.token)
    assert status == 200
    return parse(body.decode())


async def test_the_metrics_follow_the_cluster(server):
    before = await scrape(server)
    async with server.node("a"), server.node("b"):
        await server.deploy("shop", service("web", 5, cpu=3))
        await server.call("change_node", "b", availability="cordoned")
        await server.request("GET", "/made/up")
        found = await scrape(server)
    assert found["orlop_leader",] == found["orlop_ready",] == 1
    assert [found["orlop_nodes", how, "default", "ready"] for how in ("active", "cordoned", "draining")] == [
        1,
        1,
        0,
    ]
    assert (
        found["orlop_pool_capacity", "default", "cpu"],
        found["orlop_pool_reserved", "default", "cpu"],
    ) == (16, 12)
    assert (found["orlop_pool_tasks", "default"], found["orlop_tasks_pending",]) == (4, 1)
    assert found["orlop_service_replicas", "shop", "web"] == 5
    assert found["orlop_service_state", "shop", "web", "waiting"] == found["orlop_services", "waiting"] == 1
    for key, more in (
        (("orlop_events_total", "joined"), 2),
        (("orlop_http_requests_total", "PATCH", "/v1/nodes/{node}", "200"), 1),
        (("orlop_http_requests_total", "", "other", "404"), 1),
    ):
        assert found[key] == before.get(key, 0) + more
    assert found["orlop_commit_seconds_count",] >= before["orlop_commit_seconds_count",] + 4


async def test_the_manual_lists_every_metric(server):
    _, body = await server.request("GET", "/metrics", server.token)
    served = set(re.findall(r"^# TYPE (orlop_\w+)", body.decode(), re.M))
    rows = re.findall(r"^\| (`orlop_.*?) \|", (ROOT / "docs/monitoring.md").read_text(), re.M)
    assert served == set(re.findall(r"orlop_\w+", " ".join(rows)))


async def test_a_server_whose_commits_fail_is_alive_but_not_ready(server):
    assert await server.request("GET", "/readyz") == (200, b'{"role":"leader"}')
    server.store.fail_before = NotCommitted("/srv/secret-place is full")
    assert (await server.request("POST", "/v1/pools/x", server.token))[0] == 503
    status, body = await server.request("GET", "/readyz")
    assert status == 503 and b"commit failed" in body and b"secret-place" not in body
    assert (await server.request("GET", "/healthz"))[0] == 200

    server.store.fail_before = None
    await server.call("create_pool", "x")
    assert (await server.request("GET", "/readyz"))[0] == 200


async def test_a_stuck_commit_shows_and_holds_up_no_scrape(server, monkeypatch):
    await server.deploy("shop", service("web"))
    await scrape(server)
    await server.call("scale", "shop", {"web": 2})
    monkeypatch.setattr(writer, "_TROUBLED_S", 0)
    monkeypatch.setattr(monitoring, "_PATIENCE_S", 0.05)
    server.store.entered.clear()
    server.store.may_go_on.clear()
    stuck = asyncio.create_task(server.call("scale", "shop", {"web": 3}))
    await asyncio.to_thread(server.store.entered.wait)

    found = await scrape(server)
    assert (found["orlop_ready",], found["orlop_service_replicas", "shop", "web"]) == (0, 1)
    assert b"stuck" in (await server.request("GET", "/readyz"))[1]
    server.store.may_go_on.set()
    await stuck
    monkeypatch.undo()
    assert (await scrape(server))["orlop_service_replicas", "shop", "web"] == 3


@pytest.fixture
async def standby(server):
    """A standby's real routes and relay, told of its leader by the test in place of ZooKeeper."""
    peers = Peers("127.0.0.1:1", server.context.sealer, Authority(server.directory).client_context())
    peers.note([Member(server.context.address, ""), peers.own])
    site = SimpleNamespace(peers=peers, blobs=server.context.blobs)
    async with TestClient(TestServer(build_standby(site, Relay(peers, "", 0, lambda: None)))) as client:

        async def get(path, token=""):
            async with client.get(
                path, headers={"Authorization": f"Bearer {token}"} if token else {}
            ) as answer:
                return answer.status, await answer.text()

        yield SimpleNamespace(get=get, peers=peers)
    await peers.close()


async def test_a_standby_answers_for_itself_and_passes_on_the_rest(server, standby):
    assert await standby.get("/readyz") == (200, '{"role":"standby"}')
    assert json.loads((await standby.get("/v1/me", server.token))[1])["name"] == "admin"
    for token in ("", server.join_token, "orlop-" + "0" * 40):
        assert (await standby.get("/metrics", token))[0] == 401
    found = parse((await standby.get("/metrics", server.token))[1])
    assert found["orlop_leader",] == 0 and ("orlop_tasks_pending",) not in found


async def test_with_no_leader_a_standby_takes_the_tokens_that_the_leader_last_took(server, standby):
    unseen, revoked = [await server.call("create_token", "admin", note=note) for note in ("", "old")]
    for token in (server.token, revoked):
        assert (await standby.get("/metrics", token))[0] == 200
    await server.call("revoke_token", next(t.id for t in await server.call("tokens") if t.note == "old"))
    assert (await standby.get("/metrics", revoked))[0] == 401

    standby.peers.note([])
    assert [(await standby.get(path))[0] for path in ("/", "/healthz", "/readyz")] == [200, 200, 503]
    assert parse((await standby.get("/metrics", server.token))[1])["orlop_ready",] == 0
    assert [(await standby.get("/metrics", token))[0] for token in (unseen, revoked)] == [503, 503]
