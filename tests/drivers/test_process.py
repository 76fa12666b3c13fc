"""The process driver under the contract, and the fixtures that its other tests share."""

import fcntl

import pytest

from orlop.agent.drivers.process import ProcessDriver
from orlop.model.spec import TaskSpec
from tests.drivers import contract
from tests.support import until


def has_keeper(directory):
    with open(directory / "keeper.lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class ProcessFixtures(contract.DriverFixtures):
    @pytest.fixture
    def make_driver(self):
        directories = set()

        def make_driver(site):
            directories.add(site.directory)
            return ProcessDriver(site)

        yield make_driver
        until(lambda: not any(map(has_keeper, directories)), "the keepers to exit")

    @pytest.fixture
    def base_spec(self):
        return TaskSpec(driver="process")


class TestContract(ProcessFixtures, contract.DriverContract):
    pass
