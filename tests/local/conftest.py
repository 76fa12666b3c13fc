import pytest

from tests.local.harness import Local


@pytest.fixture
def local():
    """A home in which nothing has been started."""
    with Local() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def _two_nodes():
    with Local() as cluster:
        cluster.orlop("local", "start", "--nodes", "2", "--cpus", "2")
        yield cluster


@pytest.fixture
def cluster(_two_nodes):
    """Two nodes of two CPUs, shared by a module's tests and emptied after each."""
    yield _two_nodes
    for app in {service["app"] for service in _two_nodes.json("ls")}:
        _two_nodes.orlop("down", "-p", app)
