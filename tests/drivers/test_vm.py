import pytest

from tests.drivers.contract import Lifecycle, Output, Suspending
from tests.drivers.vm_fixtures import OnLibvirt
from tests.lab import Lab
from tests.lab.guests import Libvirt

pytestmark = pytest.mark.libvirt


@pytest.fixture(scope="module")
def daemon():
    with Lab(0, registry=False) as lab:
        yield Libvirt(lab.hub)


class TestContract(OnLibvirt, Lifecycle, Output, Suspending):
    pass
