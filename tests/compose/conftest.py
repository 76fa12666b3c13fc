import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every test starts in an empty project folder named `shop`."""
    path = tmp_path / "shop"
    path.mkdir()
    monkeypatch.chdir(path)
    return path
