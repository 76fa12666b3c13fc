"""Starting, ending, pausing and adopting."""

import asyncio
from contextlib import suppress

import pytest

from orlop.agent.drivers.base import Exit
from orlop.model.errors import Conflict, NotFound
from tests.drivers.contract.support import (
    PATIENCE_S,
    DriverFixtures,
    exit_of,
    finish,
    run,
    surveyed,
)


class Lifecycle(DriverFixtures):
    async def test_a_started_task_is_found_running_with_its_marks(self, driver, program):
        launch = program()
        started = await run(driver, launch)
        [found] = await driver.survey()
        assert (found.task_id, found.app, found.service) == (launch.task_id, "shop", "web")
        assert (found.cluster_id, found.incarnation) == ("cluster-a", "incarnation-a")
        assert started.run_id and found.started.run_id == started.run_id
        assert found.exit is None

    async def test_preparing_creates_no_task(self, driver, program):
        launch = program()
        await driver.prepare(launch)
        await driver.prepare(launch)
        assert await driver.survey() == []

    async def test_starting_again_leaves_a_running_task_alone(self, driver, program):
        launch = program()
        first = await run(driver, launch)
        assert (await run(driver, launch)).run_id == first.run_id

    @pytest.mark.parametrize("code", [0, 3])
    async def test_how_it_ended_is_reported_as_often_as_asked(self, driver, program, code):
        launch, expected = program(exits=code), self.failure(code) if code else Exit(0)
        assert await finish(driver, launch) == expected
        assert await exit_of(driver, launch) == expected
        assert (await surveyed(driver))[launch.task_id].exit == expected

    async def test_stop_lets_a_task_end_in_its_own_way(self, driver, program):
        launch = program(on_stop=7)
        await run(driver, launch)
        await self.ready(driver, launch)
        async with asyncio.timeout(PATIENCE_S):
            await driver.stop(launch.task_id, "", 600)
        assert (await surveyed(driver))[launch.task_id].exit == self.failure(7)
        await driver.stop(launch.task_id, "", 600)
        assert await exit_of(driver, launch) == self.failure(7)

    async def test_stop_kills_after_the_grace_and_the_signal_is_in_the_code(self, driver, program):
        launch = program(on_stop=None)
        await run(driver, launch)
        await self.ready(driver, launch)
        clock = asyncio.get_running_loop().time
        began = clock()
        await driver.stop(launch.task_id, "", 0.3)
        assert clock() - began >= 0.3
        assert (await surveyed(driver))[launch.task_id].exit == Exit(128 + 9)

    async def test_a_cancelled_wait_does_not_disturb_another(self, driver, program):
        launch = program()
        await run(driver, launch)
        dropped, kept = (asyncio.create_task(exit_of(driver, launch)) for _ in range(2))
        await self.ready(driver, launch)
        dropped.cancel()
        assert not kept.done()
        await driver.stop(launch.task_id, "", PATIENCE_S)
        assert await kept == Exit(0)

    async def test_a_restart_is_a_new_run(self, driver, program):
        launch = program(exits=4)
        first = await run(driver, launch)
        await exit_of(driver, launch)
        second = await driver.start(launch)
        assert await exit_of(driver, launch) == self.failure(4)
        assert first.run_id != second.run_id == (await surveyed(driver))[launch.task_id].started.run_id

    async def test_remove_kills_and_forgets(self, driver, program):
        launch = program(on_stop=None)
        await run(driver, launch)
        await driver.remove(launch.task_id)
        await driver.remove(launch.task_id)
        assert await driver.survey() == []

    async def test_an_unknown_task_is_not_found(self, driver):
        for call in (driver.wait, driver.pause, driver.unpause):
            with pytest.raises(NotFound):
                await call("unknown")

    async def test_the_next_driver_adopts_a_running_task(self, open_driver, site, program):
        launch = program(on_stop=6)
        first = await open_driver(site)
        started = await run(first, launch)
        await first.close()

        second = await open_driver(site)
        [found] = await second.survey()
        assert (found.started.run_id, found.started.pid, found.exit) == (started.run_id, started.pid, None)
        assert (await second.start(launch)).run_id == started.run_id
        await self.ready(second, launch)
        await second.stop(launch.task_id, "", PATIENCE_S)
        assert await exit_of(second, launch) == self.failure(6)

    async def test_an_owner_neither_sees_nor_touches_the_tasks_of_another(
        self, driver, open_driver, new_site, program
    ):
        launch = program()
        await run(driver, launch)
        stranger = await open_driver(new_site())
        assert await stranger.survey() == []
        with suppress(NotFound):
            await stranger.stop(launch.task_id, "SIGKILL", 0)
        await stranger.remove(launch.task_id)
        assert (await surveyed(driver))[launch.task_id].exit is None

    async def test_a_paused_task_lives_on_and_the_next_driver_can_unpause_it(
        self, open_driver, site, program
    ):
        launch = program()
        first = await open_driver(site)
        started = await run(first, launch)
        assert not started.paused
        await first.pause(launch.task_id)
        await first.pause(launch.task_id)
        await first.close()

        second = await open_driver(site)
        [found] = await second.survey()
        assert (found.started.run_id, found.started.paused, found.exit) == (started.run_id, True, None)
        await second.unpause(launch.task_id)
        await second.unpause(launch.task_id)
        [found] = await second.survey()
        assert (found.started.run_id, found.started.paused, found.exit) == (started.run_id, False, None)

    async def test_a_paused_task_is_woken_to_stop_and_cannot_be_paused_after(self, driver, program):
        launch = program()
        await run(driver, launch)
        await self.ready(driver, launch)
        await driver.pause(launch.task_id)
        await driver.stop(launch.task_id, "", PATIENCE_S)
        assert await exit_of(driver, launch) == Exit(0)
        with pytest.raises(Conflict, match="not running"):
            await driver.pause(launch.task_id)

    async def test_a_paused_task_can_be_removed(self, driver, program):
        launch = program()
        await run(driver, launch)
        await driver.pause(launch.task_id)
        await driver.remove(launch.task_id)
        assert await driver.survey() == []
