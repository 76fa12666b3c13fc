"""Logs, and what only a task's own words can show."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import replace

import pytest

from orlop.agent.drivers.base import Exit
from orlop.model.errors import NotFound
from tests.drivers.contract.support import (
    PATIENCE_S,
    DriverFixtures,
    execute,
    finish,
    log_of,
    printed,
    run,
    surveyed,
    text_of,
)


class Output(DriverFixtures):
    async def test_a_cancelled_start_can_be_repeated(self, driver, program):
        launch = program()
        await driver.prepare(launch)
        starting = asyncio.create_task(driver.start(launch))
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        await driver.start(launch)
        await printed(driver, launch)
        await driver.start(launch)
        assert list(await surveyed(driver)) == [launch.task_id]
        assert await text_of(driver, launch) == "ready\n"

    async def test_a_restart_has_the_same_log_and_the_same_files_unless_it_is_fresh(self, driver, program):
        launch = program(says="once\n", marks=True, exits=0)
        assert await finish(driver, launch) == Exit(0)
        assert await finish(driver, launch) == self.failure(5)
        assert await text_of(driver, launch) == "once\nonce\n"
        assert await finish(driver, replace(launch, fresh=True)) == Exit(0)

    async def test_tail_gives_the_last_lines_and_the_log_goes_with_the_task(self, driver, program):
        launch = program(says="a\nb\nc\n", exits=0)
        await finish(driver, launch)
        for tail, expected in [(0, ""), (2, "b\nc\n"), (9, "a\nb\nc\n")]:
            assert await text_of(driver, launch, tail=tail) == expected
        await driver.remove(launch.task_id)
        with pytest.raises(NotFound):
            await log_of(driver, launch)
        with pytest.raises(NotFound):
            await execute(driver, launch, "true")

    async def test_an_unfinished_line_is_kept(self, driver, program):
        launch = program(says="out\nend", exits=0)
        await finish(driver, launch)
        assert [line.data for line in await log_of(driver, launch)] == [b"out\n", b"end"]

    async def test_after_ns_resumes_behind_a_line(self, driver, program):
        launch = program(last_words="later\n")
        began_ns = time.time_ns()
        await run(driver, launch)
        ready = await printed(driver, launch)
        assert began_ns < ready.time_ns < time.time_ns()
        await driver.stop(launch.task_id, "", PATIENCE_S)
        assert await text_of(driver, launch, after_ns=ready.time_ns) == "later\n"

    async def test_following_gives_lines_as_they_come_and_ends_with_the_run(self, driver, program):
        launch = program(last_words="last\n")
        await run(driver, launch)
        lines = driver.logs(launch.task_id, follow=True, tail=None, after_ns=0)
        async with asyncio.timeout(PATIENCE_S), aclosing(lines):
            assert (await anext(lines)).data == b"ready\n"
            await driver.stop(launch.task_id, "", PATIENCE_S)
            assert [line.data async for line in lines] == [b"last\n"]
        assert await text_of(driver, launch, follow=True) == "ready\nlast\n"

    async def test_a_paused_task_does_nothing_until_it_is_unpaused(self, driver, program):
        launch = program(ticks=True)
        await run(driver, launch)
        await printed(driver, launch, "tick")
        await driver.pause(launch.task_id)
        # That nothing happens can only be seen by waiting. The first wait is for output on its way.
        await asyncio.sleep(0.5)
        before = await log_of(driver, launch)
        await asyncio.sleep(0.5)
        assert await log_of(driver, launch) == before
        await driver.unpause(launch.task_id)
        await printed(driver, launch, "tick", after_ns=before[-1].time_ns)
