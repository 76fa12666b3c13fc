import pytest

from tests.local.harness import Local


@pytest.fixture(scope="module")
def cluster():
    with Local() as cluster:
        cluster.orlop("local", "start", "--nodes", "3", "--cpus", "2")
        yield cluster
