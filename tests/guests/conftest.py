import os

import pytest

from tests.lab import Image, Lab
from tests.lab.cluster import Cluster
from tests.lab.guests import Libvirt
from tests.lab.name_server import EXAMPLE, NameServer


@pytest.fixture(scope="package")
def lab():
    with Lab(3, registry=False) as lab:
        lab.hosts[0].load(Image("busybox:1"))
        yield lab


@pytest.fixture(scope="package")
def daemons(lab):
    return {host.name: Libvirt(host) for host in lab.hosts[1:]}


@pytest.fixture(scope="package")
def name_server(lab):
    with NameServer(lab.hub) as server:
        yield server


@pytest.fixture(scope="package")
def _cluster(lab, daemons, name_server):
    (lab.directory / "shared").mkdir()
    flags = ["--no-docker", "--driver=vm", "--vm-emulate", f"--vm-shared-dir={lab.directory / 'shared'}"]
    lab.hub.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(EXAMPLE), os.getenv("PYTHONPATH")]))
    with Cluster(lab, agent_flags=dict.fromkeys(daemons, flags)) as cluster:
        cluster.orlop("hook", "set", "dns", "--driver", "vm", *name_server.flags)
        yield cluster


@pytest.fixture
def cluster(_cluster):
    """h1 runs containers. h2 and h3 run guests, and share a folder. A hook registers guests in DNS."""
    yield _cluster
    print(_cluster.logs())
