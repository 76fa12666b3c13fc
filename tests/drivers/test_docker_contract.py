from tests.drivers.contract import DriverContract
from tests.drivers.docker_fixtures import OnBothEngines


class TestContract(OnBothEngines, DriverContract):
    pass
