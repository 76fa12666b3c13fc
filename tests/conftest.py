import os
from pathlib import Path

import pytest

from tests.lab import Lab

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """The folder of other people's public data, which a clone does not include."""
    return Path(os.environ.get("ORLOP_DATA", ROOT.parent / "shared")).resolve()


@pytest.fixture(scope="session")
def engine_lab():
    """A Docker host and a Podman host, for tests that leave both as they found them."""
    with Lab(["docker", "podman"]) as lab:
        yield lab
