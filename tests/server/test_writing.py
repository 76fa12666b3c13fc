import asyncio
import json

import msgspec
import pytest

from orlop.client import AppSpec, Deployment, Invalid, Mode, Unavailable
from orlop.control import nodes
from orlop.model import wire
from orlop.model.status import TaskState, TaskStatus
from orlop.model.views import PoolChange, RunRequest
from orlop.server import courier, writer
from orlop.store.base import NotCommitted, OutcomeUnknown
from tests.control.harness import service
from tests.server.conftest import FACTS, receive, stream


async def stalled(server, write):
    """Starts a write, and returns it once its commit has begun and is being held up."""
    server.store.entered.clear()
    server.store.may_go_on.clear()
    task = asyncio.ensure_future(write)
    await asyncio.to_thread(server.store.entered.wait)
    return task


def create_pool(server, name):
    return server.context.writer.write(lambda state: nodes.set_pool(state, name, PoolChange(), create=True))


async def test_what_arrives_during_one_commit_forms_the_next(server):
    before = server.store.commits
    first = await stalled(server, create_pool(server, "first"))
    others = [create_pool(server, name) for name in ("a", "b", "first", "c")]
    server.store.may_go_on.set()
    outcomes = await asyncio.gather(first, *others, return_exceptions=True)
    assert [type(outcome).__name__ for outcome in outcomes if outcome] == ["Conflict"]
    assert server.store.commits - before == 2
    assert len(await server.call("pools")) == 5


async def test_nobody_sees_a_change_that_is_never_committed(server):
    async with server.node("a") as uplink, stream(uplink) as socket:
        await receive(socket)
        doomed = await stalled(server, server.deploy("doomed", service("web")))
        reader = asyncio.create_task(server.context.writer.read(lambda state: list(state.apps)))
        await socket.send_bytes(msgspec.msgpack.encode(wire.Heartbeat()))
        assert await receive(socket) == wire.Heartbeat()  # Heartbeats wait for no commit.
        server.store.fail_before = NotCommitted("the disk is full")
        server.store.may_go_on.set()
        with pytest.raises(Unavailable, match="the disk is full, so nothing was changed"):
            await doomed
        assert await reader == []

        server.store.fail_before = None
        await server.deploy("fine", service("web"))
        assert [bundle.app for bundle in (await receive(socket)).bundles.values()] == ["fine"]


async def test_an_unknown_outcome_means_a_reload_and_a_new_epoch(server):
    async with server.node("a") as uplink:
        async with stream(uplink) as socket:
            epoch = (await receive(socket)).fence.epoch
            server.store.fail_after = OutcomeUnknown("the sync failed")
            with pytest.raises(Unavailable, match="may or may not be stored"):
                await server.deploy("shop", service("web"))
        async with stream(uplink) as socket:
            orders = await receive(socket)
    assert (orders.fence.epoch, len(orders.tasks)) == (epoch + 1, 1)
    assert [task.id for task in await server.call("tasks")] == [orders.tasks[0].id]


async def test_a_report_that_could_not_be_stored_is_stored_later(server):
    async with server.node("a") as uplink, stream(uplink) as socket:
        await receive(socket)
        await server.deploy("shop", service("web"))
        (task,) = (await receive(socket)).tasks
        server.store.entered.clear()
        server.store.fail_before = NotCommitted("the disk is full")
        await socket.send_bytes(msgspec.msgpack.encode(wire.Report({task.id: TaskStatus(TaskState.RUNNING)})))
        await asyncio.to_thread(server.store.entered.wait)
        assert (await server.call("task", task.id)).state == "assigned"
        server.store.fail_before = None
        views = server.client.watch("shop", timeout_s=30)
        assert await asyncio.to_thread(lambda: next(v for v in views if v.services[0].running))


async def test_a_repeated_write_is_applied_once(server):
    body = msgspec.json.encode(
        RunRequest(Deployment(AppSpec("shop", (service("job", mode=Mode.REPLICATED_JOB),))), True)
    )
    answers = [
        await server.request(
            "POST", "/v1/apps/shop/runs", server.token, data=body, headers={"Idempotency-Key": key}
        )
        for key in ("one", "one", "two")
    ]
    assert answers[0] == answers[1] != answers[2]
    assert len(await server.call("tasks")) == 2


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (service("web", constraints=("node.labels.a >",)), "node.labels.a >"),
        (service("web", strategy="random"), "random"),
        (service("web", cpu=-1), "-1"),
        (service("web", -1), "-1"),
        (service("we/b"), "we/b"),
        (service("web", image_blob="0" * 64), "blob"),
        (service("web", affinity=("web",)), "web"),
    ],
)
async def test_a_bad_spec_is_refused_by_name_and_changes_nothing(server, spec, named):
    commits = server.store.commits
    with pytest.raises(Invalid, match=named):
        await server.deploy("shop", service("fine"), spec)
    assert server.store.commits == commits


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("PUT", "/v1/apps/shop", b"{", 400),
        ("PUT", "/v1/apps/shop", b"\xff", 400),
        ("PUT", "/v1/apps/shop", b"[" * 100_000, 400),
        ("POST", "/v1/apps/shop/scale", b'{"replicas": {"web": 1}, "extra": 1}', 400),
        ("POST", "/v1/pools/p", b'{"overcommit": {"cpu": 0}}', 400),
        ("GET", "/v1/events?limit=nan", b"", 400),
        ("GET", "/v1/apps/shop/logs", b"", 404),
        ("GET", "/v1/nothing", b"", 404),
        ("DELETE", "/v1/cluster", b"", 405),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_requests_get_a_problem(server, method, path, body, status):
    answer = await server.request(method, path, server.token, data=body)
    assert (answer[0], sorted(json.loads(answer[1]))) == (status, ["code", "hint", "message"])


async def test_an_agent_that_returns_is_assigned_only_after_its_last_reports_are_stored(server):
    async with server.node("a") as uplink, stream(uplink) as socket:
        await receive(socket)
        await server.deploy("shop", service("web"))
        (task,) = (await receive(socket)).tasks
        async with uplink.socket("stream") as second:
            write = await stalled(server, create_pool(server, "slow"))
            report = wire.Report({task.id: TaskStatus(TaskState.RUNNING, serial=7)})
            await socket.send_bytes(msgspec.msgpack.encode(report))
            await socket.send_bytes(msgspec.msgpack.encode(wire.Heartbeat()))
            await receive(socket)  # Its echo shows that the report has been taken.
            await second.send_bytes(msgspec.msgpack.encode(wire.Hello(wire.PROTOCOL, FACTS)))
            await socket.close()
            server.store.may_go_on.set()
            await write
            assert (await receive(second)).tasks[0].status.serial == 7


async def test_a_large_deploy_reaches_every_agent_though_callers_keep_writing(server, monkeypatch):
    monkeypatch.setattr(courier, "_AT_ONCE", 1)
    monkeypatch.setattr(writer, "_FEW_AGENTS", 0)
    monkeypatch.setattr(writer, "_DEFERRAL_EACH_S", 0.05)
    monkeypatch.setattr(writer, "_CALLER_RETURNS_S", 3600)
    async with server.node("a") as a, server.node("b") as b, stream(a) as to_a, stream(b) as to_b:
        assert (await receive(to_a)).whole and (await receive(to_b)).whole
        await server.deploy("shop", service("web", 2))
        assert [len((await receive(socket)).tasks) for socket in (to_a, to_b)] == [1, 1]
