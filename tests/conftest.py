import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """The folder of other people's public data, which a clone does not include."""
    return Path(os.environ.get("ORLOP_DATA", ROOT.parent / "shared")).resolve()
