import os
from pathlib import Path

import pytest

from tests.lab import Lab

ROOT = Path(__file__).parent.parent

_LONGEST_FIRST = ("zookeeper", "libvirt", "browser", "docker", "slow")


def pytest_collection_modifyitems(items):
    """Workers take a file at a time. With the quick files last, they all finish together."""
    ranks = {}
    for item in items:
        marks = [rank for rank, mark in enumerate(_LONGEST_FIRST) if item.get_closest_marker(mark)]
        ranks[item.path] = min([*marks, ranks.get(item.path, len(_LONGEST_FIRST))])
    items.sort(key=lambda item: ranks[item.path])


@pytest.fixture(scope="session")
def shared_data():
    """The folder of other people's public data, which a clone does not include."""
    return Path(os.environ.get("ORLOP_DATA", ROOT.parent / "shared")).resolve()


@pytest.fixture(scope="session")
def engine_lab():
    """A Docker host and a Podman host, for tests that leave both as they found them."""
    with Lab(["docker", "podman"]) as lab:
        yield lab
