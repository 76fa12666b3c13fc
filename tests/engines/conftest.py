import contextlib
import itertools

import pytest

from tests.engines.support import WEB, App
from tests.lab import Image, Lab
from tests.lab.cluster import Cluster

_NUMBERS = itertools.count(1)


@pytest.fixture(scope="package")
def lab():
    with Lab(3) as lab:
        yield lab


@pytest.fixture(scope="package")
def web(lab):
    """An image in the registry that says hello on port 80."""
    return lab.push("web:1", **WEB)


@pytest.fixture(scope="package")
def cluster(lab):
    with Cluster(lab) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def bare_cluster():
    """Three engines and no registry. Each has the image `web:1`, but only h1 has `base:1` to build on."""
    with Lab(3, registry=False) as lab, Cluster(lab) as cluster:
        for host in lab.hosts:
            host.load(Image("web:1", **WEB))
        lab.hosts[0].load(Image("base:1", **WEB))
        yield cluster


@pytest.fixture
def new_app():
    """Gives a cluster an app that is removed after the test."""
    with contextlib.ExitStack() as undo:

        def make(cluster):
            app = App(cluster, f"app{next(_NUMBERS)}")
            undo.callback(app.orlop, "down", "--timeout", "60")
            undo.callback(lambda: print(cluster.logs()))
            return app

        yield make


@pytest.fixture
def app(cluster, new_app):
    return new_app(cluster)


@pytest.fixture
def bare_app(bare_cluster, new_app):
    return new_app(bare_cluster)
