from contextlib import suppress

import pytest

from orlop.mesos import MesosError, MesosSchedulerDriver, driver
from tests.mesos.peers import fetch_peers
from tests.mesos.recorder import Listener, Recorder


@pytest.fixture(scope="session")
def peers():
    return fetch_peers()


@pytest.fixture
def new_master():
    made = []
    yield lambda *arguments, **options: made.append(Recorder(*arguments, **options)) or made[-1]
    for each in made:
        each.close()


@pytest.fixture
def master(new_master):
    return new_master()


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(driver, "_FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(driver, "_LONGEST_PAUSE_S", 0.2)


@pytest.fixture
def start(short_pauses):
    """Starts a scheduler driver. Its `sched` is a Listener."""
    drivers = []

    def start_driver(uri, framework=None, deeds=None, **options):
        framework = {"name": "test", "user": ""} if framework is None else framework
        drivers.append(MesosSchedulerDriver(Listener(**deeds or {}), framework, uri, **options))
        drivers[-1].start()
        return drivers[-1]

    yield start_driver
    for each in drivers:
        each.abort()
        with suppress(MesosError):
            each.join()
