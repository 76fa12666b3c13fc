import re
import sys
from pathlib import Path

import pytest

import orlop.providers
from orlop.model.errors import Invalid
from orlop.model.scaling import Scaling
from orlop.providers import Account
from orlop.providers.registry import check_provider, open_provider
from tests.providers.contract import TYPE, ProviderContract

MANUAL = Path(__file__).parents[2] / "docs" / "providers.md"
ENTRIES = """
[orlop.providers]
shelf = shelf:Shelf
broken = no_such_module:Provider
odd = shelf:Path
command = shelf:Shelf
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The manual's example, as pip would have left it."""
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
    (tmp_path / "shelf.py").write_text(example)
    (info := tmp_path / "shelf-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shelf\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRIES)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("shelf", None)


class TestThePlugInOfTheManual(ProviderContract):
    @pytest.fixture
    def connect(self, tmp_path):
        scaling = Scaling("shelf", {"folder": str(tmp_path / "machines")}, (TYPE,))
        return lambda pool: open_provider(scaling, Account("c1", pool, tmp_path))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("shelf", "the provider shelf, for the type t3.small: folder is missing"),
        ("shelve", "Did you mean shelf"),
        ("broken", "cannot be loaded from no_such_module:Provider"),
        ("odd", "is not a subclass"),
        ("command", "destroy_command is missing"),  # Ours, whatever a plug-in calls itself.
    ],
)
def test_what_is_wrong_is_named(name, said):
    with pytest.raises(Invalid, match=said):
        check_provider(Scaling(name, types=(TYPE,)))


def test_the_public_names():
    names = ["Account", "Invalid", "Machine", "Order", "Provider", "Refused", "SoldOut", "Unavailable"]
    assert orlop.providers.__all__ == names
