"""Odd answers of the engine, which come when a container goes as it is measured."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from orlop.agent.drivers.base import Found, Started
from orlop.agent.drivers.docker.driver import DockerDriver
from orlop.agent.memory import Memory
from orlop.agent.supervisor import Supervisor
from orlop.agent.usage import Sampler
from tests.agent.test_supervisor import running


def engine_that_answers(monkeypatch, stats):
    parts = SimpleNamespace(tasks=AsyncMock(), api=SimpleNamespace(call=AsyncMock(return_value=stats)))
    parts.tasks.container_id.return_value = "container"
    monkeypatch.setattr(DockerDriver, "_open", parts, raising=False)
    return object.__new__(DockerDriver), parts.api.call


async def test_an_empty_answer_is_no_reading(monkeypatch):
    driver, _ = engine_that_answers(monkeypatch, None)
    assert await driver.counters("t") is None


@pytest.mark.parametrize("stats", [None, {"cpu_stats": None}, ["nonsense"]])
async def test_no_answer_ends_the_agent(monkeypatch, stats):
    driver, call = engine_that_answers(monkeypatch, stats)
    assert await Sampler(running(), {"docker": driver}, only_autoscaled=False).sample() == {}
    call.assert_awaited_once()


async def test_a_task_that_no_order_has_named_is_not_taken_to_autoscale(monkeypatch):
    driver, call = engine_that_answers(monkeypatch, None)
    supervisor = Supervisor(Memory(), {}, ["docker"], "boot")
    supervisor.surveyed("docker", [Found("t", "other", "other", "app", "web", Started("run"), None)], 0)
    assert await Sampler(supervisor, {"docker": driver}, only_autoscaled=True).sample() == {}
    call.assert_not_awaited()
