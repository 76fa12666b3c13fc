"""What is refused before any server is asked, and how errors are printed."""

import sys

import pytest

from orlop.cli import main

TOKEN = "orlop-" + "0" * 40 + "-" + "0" * 40


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("ORLOP_HOME", str(tmp_path))
    monkeypatch.setenv("ORLOP_TOKEN", TOKEN)

    def run(*words, server="127.0.0.1:1"):
        monkeypatch.setenv("ORLOP_SERVER", server)
        monkeypatch.setattr(sys, "argv", ["orlop", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("server", ["a..invalid", f"{'a' * 64}.invalid", "127.0.0.1:1,a..invalid"])
def test_a_name_that_cannot_be_looked_up(refusal, server):
    assert "is not an address" in refusal("ps", server=server)


def test_an_argument_that_is_not_utf_8(refusal):
    assert "is not valid UTF-8" in refusal("node", "cordon", "caf\udce9")


def test_a_time_that_no_socket_can_wait(refusal):
    assert "more than a hundred years" in refusal("up", "--timeout", "99999999999")


def test_an_error_cannot_drive_the_terminal(refusal):
    assert refusal("scale", "-p", "shop", "\x07\x9b2J=x").startswith(r"error: \x07\x9b2J=x ")
