import pytest

from tests.lab import Lab
from tests.lab.cluster import Cluster
from tests.network.support import WEB, App, raise_firewall
from tests.support import until


@pytest.fixture(scope="module")
def lab():
    with Lab(3) as lab:
        for host in lab.hosts:
            raise_firewall(host)
        yield lab


@pytest.fixture(scope="module")
def web(lab):
    return lab.push("web:1", **WEB)


@pytest.fixture(scope="module")
def cluster(lab):
    # On a loaded machine an agent's restart can take long, and its tasks must not be replaced for that.
    with Cluster(
        lab, server_flags=["--lost-after", "600"], agent_flags=["--dns", lab.hub.address]
    ) as cluster:
        yield cluster


@pytest.fixture
def new_app(cluster):
    """Makes apps that are removed after the test."""
    apps = []

    def make(name):
        apps.append(App(cluster, name))
        return apps[-1]

    yield make
    print(cluster.logs())
    for app in apps:
        if not app.is_gone():
            app.down()
    until(lambda: all(app.is_gone() for app in apps), "the apps to go")
