import asyncio
import gzip
import json

import msgspec

from orlop.control import overview
from orlop.model import wire
from orlop.model.node import Usage
from orlop.model.overview import Share, Use
from orlop.server import survey
from orlop.store.base import NotCommitted
from tests.control.harness import Cluster, service
from tests.server.conftest import receive, stream
from tests.support import until


async def test_a_cursor_gets_only_what_has_changed_or_gone(server):
    async with server.node("a"), server.node("b"):
        await server.deploy("shop", service("web", 2, cpu=1.5, target="a"), service("idle", 0))
        first = await server.call("overview")
        assert first.whole and (set(first.nodes), set(first.services)) == (
            {"a", "b"},
            {"shop/web", "shop/idle"},
        )
        assert first.nodes["a"].shares == [Share("shop/web", 2, 0, 3, 0, 0)]

        quiet = await server.call("overview", first.cursor)
        assert (quiet.whole, quiet.pools, quiet.nodes, quiet.services) == (False, {}, {}, {})

        await server.call("scale", "shop", {"web": 3})
        await server.call("remove", "shop", ["idle"])
        news = await server.call("overview", quiet.cursor)
        assert list(news.nodes) == ["a"] and news.nodes["a"].node.reserved == {"cpu": 4.5}
        assert (news.services["shop/web"].replicas, news.services["shop/idle"]) == (3, None)
        for cursor in ("", "nonsense", "0000.1", f"{news.cursor}{'9' * 5000}"):
            again = await server.call("overview", cursor)
            assert again.whole and list(again.services) == ["shop/web"]


async def test_it_shows_who_is_connected_which_no_commit_says(server):
    async def is_connected():
        return (await server.call("overview")).nodes["a"].node.connected

    async with server.node("a") as uplink:
        assert not await is_connected()
        async with stream(uplink) as socket:
            await receive(socket)
            assert await is_connected()
        await asyncio.to_thread(until, lambda: not server.context.agents.links)
        assert not await is_connected()


async def test_a_failed_commit_leaves_no_trace(server):
    await server.deploy("shop", service("web"))
    cursor = (await server.call("overview")).cursor
    server.store.fail_before = NotCommitted("the disk is full")
    status, _ = await server.request(
        "POST", "/v1/apps/shop/scale", server.token, json={"replicas": {"web": 9}}
    )
    assert status == 503 and not (await server.call("overview", cursor)).services


async def test_what_has_gone_is_not_remembered_for_ever(server, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_GONE", 2)
    await server.deploy("shop", *(service(name, 0) for name in "abcd"))
    cursor = (await server.call("overview")).cursor
    await server.call("remove", "shop", ["a", "b", "c"])
    news = await server.call("overview", cursor)
    assert news.whole and list(news.services) == ["shop/d"]


async def test_a_large_answer_is_compressed(server):
    await server.deploy("shop", *(service(f"s{number}", 0) for number in range(100)))
    _, body = await server.request("GET", "/v1/overview", server.token, auto_decompress=False)
    assert len(json.loads(gzip.decompress(body))["services"]) == 100


def test_the_rows_that_a_commit_touches_are_all_that_it_changes():
    cluster = Cluster(3)
    rows = {key: overview.row(cluster.state, key) for key in overview.all_keys(cluster.state)}

    def follow(plan):
        state = cluster.state
        rows.update((key, overview.row(state, key)) for key in overview.touched(state, plan.changes))
        fresh = {key: overview.row(state, key) for key in overview.all_keys(state)}
        assert {key: row for key, row in rows.items() if row} == {
            key: row for key, row in fresh.items() if row
        }

    cluster.on_commit.append(follow)
    cluster.add_node("g", {"cpu": 8, "gpu": 2})
    cluster.up(service("web", 5, cpu=1), service("model", 3, reservations={"gpu": 0.5}))
    assert sorted(rows["nodes", "g"].gpus) == [0.5, 1]
    cluster.up(service("web", 4, cpu=2, image="v2"))
    cluster.change_node("a", availability="draining")
    cluster.until(lambda: rows["nodes", "a"].shares == [])
    assert cluster.up(service("web", 4, image="crash")) == rows["services", "app/web"]


async def test_usage_is_summed_and_an_agent_speaks_only_for_its_own_tasks(server):
    async with server.node("a") as a, server.node("b") as b, stream(a) as to_a, stream(b) as to_b:
        await receive(to_a), await receive(to_b)
        await server.deploy("shop", service("web", 2, cpu=1, target="a"), service("db", 2, target="b"))
        one, two = (task.id for task in (await receive(to_a)).tasks)
        three, four = (task.id for task in (await receive(to_b)).tasks)
        for socket, measured in (
            (to_a, {one: Usage(0.5, 100), two: Usage(0.25, 900)}),
            (to_b, {three: Usage(2, 5), four: Usage(float("nan"), 1), one: Usage(99, 99)}),
        ):
            await socket.send_bytes(msgspec.msgpack.encode(wire.Report(measured=measured)))
        await asyncio.to_thread(until, lambda: len(server.client.task_usage()) == 3)

        usage = await server.call("usage")
        assert usage.nodes == {"a": Use(0.75, 1000), "b": Use(2, 5)}
        assert usage.services == {"shop/web": Use(0.75, 1000), "shop/db": Use(2, 5)}
        for options, wanted in (
            ({}, [three, one, two]),
            ({"sort": "memory", "limit": 2}, [two, one]),
            ({"app": "shop", "service": "db"}, [three]),
            ({"node": "a", "limit": 1}, [one]),
            ({"limit": 0}, []),
        ):
            assert [task.id for task in await server.call("task_usage", **options)] == wanted


async def test_a_list_of_tasks_can_be_cut_short(server):
    async with server.node("a"), server.node("b"):
        await server.deploy("shop", service("web", 6))
        on_b = [task for task in await server.call("tasks") if task.node == "b"]
        assert len(on_b) == 3 and await server.call("tasks", node="b", limit=2) == on_b[:2]
