"""The process driver under the contract, and the fixtures that its other tests share."""

import asyncio
import fcntl
import os

import psutil
import pytest

from orlop.agent.drivers.process import ProcessDriver
from orlop.model.spec import TaskSpec
from tests.drivers import contract
from tests.support import until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


async def eventually(condition, what):
    """`until`, with the event loop left running."""
    return await asyncio.to_thread(until, condition, what)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def keeper_of(started):
    return psutil.Process(started.pid).parent()


async def printed_pid(driver, launch):
    """That in the line `pid N`."""
    return int((await contract.printed(driver, launch, "pid ")).data.split()[1])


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
        for directory in directories:
            with open(directory / "keeper.lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Ours as soon as the keeper has exited.

    @pytest.fixture
    def base_spec(self):
        return TaskSpec(driver="process")


class TestContract(ProcessFixtures, contract.Lifecycle, contract.Output, contract.Commands, contract.Folders):
    pass
