import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from orlop.cli import orlop

LOADED = """
import sys
from orlop.cli import main
try:
    main()
except SystemExit:
    print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize("words", [["--help"], ["ps"], ["logs", "-p", "x"], ["node", "ls"], ["up", "--help"]])
def test_everyday_commands_load_nothing_heavy(words, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", LOADED, *words], capture_output=True, text=True, env={"ORLOP_HOME": tmp_path}
    )
    loaded = set(done.stderr.split())
    assert "orlop.cli" in loaded
    assert not loaded & {"numpy", "aiohttp", "cryptography", "rich", "orlop.agent", "orlop.server"}


def unit(*words):
    result = CliRunner().invoke(orlop, ["systemd", *words])
    assert result.exit_code == 0, result.output
    return dict(line.split("=", 1) for line in result.stdout.splitlines() if "=" in line)


def test_the_agents_unit_ends_the_agent_alone_and_keeps_flags_as_text():
    settings = unit("agent", "--join-file", "/etc/orlop.join", "--label", 'note=50% "$HOME"')
    assert (settings["KillMode"], settings["Delegate"]) == ("process", "yes")
    assert shlex.split(settings["ExecStart"])[3:] == [
        "agent",
        "--join-file",
        "/etc/orlop.join",
        "--label",
        'note=50%% "$$HOME"',
    ]


def test_a_wrong_flag_is_refused_before_it_gets_into_a_unit():
    assert unit("server", "--listen", "0.0.0.0:1")["ExecStart"].endswith("server --listen 0.0.0.0:1")
    assert CliRunner().invoke(orlop, ["systemd", "server", "--lisen", "x"]).exit_code == 2
