"""Odd answers of the engine, which come when a container goes as it is measured."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from orlop.agent.drivers.docker.driver import DockerDriver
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
