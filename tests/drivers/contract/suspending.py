"""For drivers of guests. All that a test opens share one folder for suspended guests."""

from dataclasses import replace

import pytest

from orlop.model.errors import Conflict, CouldNotStart
from tests.drivers.contract.support import PATIENCE_S, DriverFixtures, exit_of, finish, run, surveyed, unique


def successor_of(launch, **changes):
    return replace(launch, task_id=unique("task"), resumes=launch.task_id, **changes)


class Suspending(DriverFixtures):
    async def suspended(self, driver, launch):
        await run(driver, launch)
        await self.ready(driver, launch)
        return await driver.suspend(launch.task_id)

    async def test_another_node_resumes_a_suspended_guest_and_only_once(
        self, driver, open_driver, new_site, program
    ):
        launch, other = program(on_stop=7), await open_driver(new_site())
        store = await self.suspended(driver, launch)
        assert store and store == (await other.open()).guest_store == await driver.suspend(launch.task_id)
        assert (await surveyed(driver))[launch.task_id].exit is not None

        # Booted afresh, this would end well. Only its memory can tell it to fail.
        successor = successor_of(launch, spec=program(on_stop=0).spec)
        await run(other, successor)
        with pytest.raises(CouldNotStart, match="saved memory is gone"):
            await run(driver, successor_of(launch))
        await driver.remove(launch.task_id)
        await other.stop(successor.task_id, "", PATIENCE_S)
        assert await exit_of(other, successor) == self.failure(7)

    async def test_removing_a_suspended_guest_deletes_its_memory(self, driver, program):
        launch = program()
        await self.suspended(driver, launch)
        await driver.remove(launch.task_id)
        with pytest.raises(CouldNotStart, match="saved memory is gone"):
            await run(driver, successor_of(launch))
        assert await driver.survey() == []

    async def test_a_guest_that_has_ended_cannot_be_suspended(self, driver, program):
        launch = program(exits=0)
        await finish(driver, launch)
        with pytest.raises(Conflict, match="not running"):
            await driver.suspend(launch.task_id)
