"""Where `orlop volume export` writes."""

import os
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from orlop.cli import volumes


@pytest.fixture
def export(monkeypatch, tmp_path):
    client = SimpleNamespace(export_volume=lambda name, node: iter([b"t", b"ar"]))
    monkeypatch.setattr(volumes, "Client", lambda: client)
    monkeypatch.chdir(tmp_path)
    return lambda output: CliRunner().invoke(volumes.export, ["data", "-o", output], catch_exceptions=False)


def test_a_pipe_is_written_to_and_not_replaced(export, tmp_path):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        export("pipe")
        assert reader.read() == b"tar" and (tmp_path / "pipe").is_fifo()


def test_a_link_is_followed(export, tmp_path):
    os.symlink("data.tar", "latest")
    export("latest")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "data.tar").read_bytes() == b"tar"


def test_a_dash_is_standard_output(export):
    assert export("-").stdout_bytes == b"tar" and not os.listdir()
