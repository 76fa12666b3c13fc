"""An answer that nobody foresaw ends neither the agent nor its care of a task."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from structlog.testing import capture_logs

from orlop.agent.drivers.docker.watcher import Watcher
from orlop.agent.drivers.process import ProcessDriver
from orlop.agent.faults import surviving
from orlop.agent.network import joining, tools
from orlop.agent.publishing import Publisher
from orlop.model.spec import Hook
from tests.agent.test_actions import ONCE, assign, failure_of, node_in, wait_for


def odd():
    return Mock(side_effect=KeyError("odd"))


def test_a_bug_that_comes_in_every_round_is_logged_once(tmp_path):
    with capture_logs() as logs:
        for _ in range(3):
            with surviving("it failed"):
                raise KeyError(tmp_path)
    assert [entry["event"] for entry in logs] == ["a bug was met; please report it", "it failed"]


@pytest.mark.parametrize(("kind", "call"), [(ProcessDriver, "logs"), (Publisher, "publish")])
async def test_an_exit_is_still_noticed(tmp_path, monkeypatch, kind, call):
    monkeypatch.setattr(kind, call, odd())
    async with node_in(tmp_path) as node:
        assign(node, "exit 3", restart=ONCE)
        assert (await failure_of(node)).exit_code == 3


async def test_a_task_is_stopped_though_its_hook_cannot_be_run(tmp_path, monkeypatch):
    monkeypatch.setattr(ProcessDriver, "execute", execute := odd())
    async with node_in(tmp_path) as node:
        assign(node, "exec sleep 600", pre_stop=(Hook(("true",)),))
        await wait_for(lambda: node.supervisor.tasks["t1"].status.state == "running")
    execute.assert_called_once()


async def test_a_driver_whose_answers_make_no_sense_counts_as_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(ProcessDriver, "volumes", odd())
    monkeypatch.setattr(ProcessDriver, "survey", odd())
    async with node_in(tmp_path) as node:
        assert node.facts().missing_drivers["process"] == "the agent met a bug (KeyError: 'odd')"


async def test_it_becomes_the_reason_why_the_node_is_off_the_network(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "find_underlay", odd())
    async with node_in(tmp_path) as node:
        node._network._takes_part = True
        await node._network.settle(verify=True)
        assert node.facts().network.problem == "the agent met a bug (KeyError: 'odd')"


async def test_a_tool_may_print_what_is_not_utf8():
    assert await tools.run("printf", r"caf\351") == "caf\ufffd"


async def test_the_engine_is_watched_again_after_an_odd_event():
    events = [b'{"Action": "die"}\n', b'{"Action": "die", "Actor": {"ID": "c"}}\n']

    async def chunks():
        yield events.pop(0)
        await asyncio.Event().wait()

    @asynccontextmanager
    async def connect(*_):
        yield SimpleNamespace(content=SimpleNamespace(iter_any=chunks))

    api = AsyncMock(open=connect, podman=False)
    api.containers.return_value = [{"Id": "c"}]
    watcher = Watcher(api, "owner")
    try:
        with watcher.watching("c") as hint:
            await asyncio.wait_for(hint.wait(), 30)
        assert not events
    finally:
        await watcher.close()
