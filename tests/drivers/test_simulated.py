"""The simulator's driver under the contract, with the real clock for its time."""

import asyncio
import time
from collections import defaultdict

import pytest

from orlop.agent.drivers.base import Engine, Found, Launch
from orlop.model.spec import TaskSpec
from orlop.simulation.driver import NEVER, Behaviour, FakeDriver, Store
from tests.drivers.contract import Lifecycle, Program, Suspending, unique


class InRealTime:
    """Gives the calls the shape that the contract expects, and decides nothing."""

    def __init__(self, fake, behaviours):
        self._fake = fake
        self._behaviours = behaviours

    async def open(self):
        return Engine(guest_store=self._fake.store.id)

    async def close(self):
        pass

    async def prepare(self, launch):
        pass

    async def survey(self):
        return self._fake.survey(time.monotonic())

    async def start(self, launch):
        marks = Found(
            launch.task_id, launch.cluster_id, launch.incarnation, launch.app, launch.service, None, None
        )
        behaviour = self._behaviours[launch.spec.image]
        return self._fake.start(marks, launch.spec, behaviour, time.monotonic(), launch.resumes)

    async def wait(self, task_id):
        while (run := self._fake.find(task_id)).ends_at > time.monotonic():
            await asyncio.sleep(0.01)
        return run.exit

    async def stop(self, task_id, signal, grace_s):
        self._fake.stop(task_id, grace_s, time.monotonic())
        await self.wait(task_id)

    async def pause(self, task_id):
        self._fake.pause(task_id, True, time.monotonic())

    async def unpause(self, task_id):
        self._fake.pause(task_id, False, time.monotonic())

    async def suspend(self, task_id):
        return self._fake.suspend(task_id, time.monotonic())

    async def remove(self, task_id):
        self._fake.remove(task_id)


class TestContract(Lifecycle, Suspending):
    @pytest.fixture
    def behaviours(self):
        return {}

    @pytest.fixture
    def make_driver(self, behaviours):
        store = Store("shared")
        machines = defaultdict(lambda: FakeDriver(store))
        return lambda site: InRealTime(machines[site.owner], behaviours)

    @pytest.fixture
    def program(self, behaviours):
        def program(**fields):
            acts, image = Program(**fields), unique("image")
            behaviours[image] = Behaviour(
                run_s=None if acts.exits is None else 0,
                exit_code=acts.exits or 0,
                stop_s=NEVER if acts.on_stop is None else 0.01,
                stop_code=acts.on_stop or 0,
            )
            return Launch(
                unique("task"), "cluster-a", "incarnation-a", "shop", "web", 1, TaskSpec(image=image)
            )

        return program

    async def ready(self, driver, launch):
        pass
