import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.lab import Lab

ROOT = Path(__file__).parent.parent

_LONGEST_FIRST = ("zookeeper", "libvirt", "browser", "docker", "slow")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests in tests/thorough.txt")


def pytest_collection_modifyitems(config, items):
    # Naming a file or a test is asking for all of it.
    if not config.option.thorough and config.args_source is not config.ArgsSource.ARGS:
        _leave_out_the_thorough(config, items)
    _put_the_longest_first(items)


def _leave_out_the_thorough(config, items):
    lines = (ROOT / "tests/thorough.txt").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    left_out = dict.fromkeys(item for item in items if any(fnmatchcase(item.nodeid, p) for p in patterns))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _put_the_longest_first(items):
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
