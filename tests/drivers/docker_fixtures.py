"""Base classes for tests of the docker driver. They all share one lab."""

import pytest

from orlop.agent.drivers.docker import DockerDriver
from orlop.model.spec import TaskSpec
from tests.drivers.contract import DriverFixtures


@pytest.mark.docker
class OnDocker(DriverFixtures):
    @pytest.fixture
    def lab(self, engine_lab):
        return engine_lab

    @pytest.fixture
    def host(self, lab):
        return lab.hosts[0]

    @pytest.fixture
    def make_driver(self, host):
        return lambda site: DockerDriver(site, host.docker_host)

    @pytest.fixture
    def base_spec(self, lab):
        # Most tests need no network, and making one is the slowest part of a start.
        return TaskSpec(image=lab.image, network_mode="none")


class OnBothEngines(OnDocker):
    @pytest.fixture(params=["docker", "podman"])
    def host(self, request, lab):
        return next(host for host in lab.hosts if host.engine == request.param)
