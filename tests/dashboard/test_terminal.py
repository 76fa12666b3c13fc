"""`orlop top`, completion in real shells, and the daemons' own logs."""

import fcntl
import json
import os
import pty
import select
import shutil
import socket
import struct
import subprocess
import termios

import pytest

from tests.local.harness import Local, as_ordinary_user, shell, sleeper
from tests.support import missing, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shop(cluster):
    # It is a child that is busy, and only for part of the time.
    busy = shell("while :; do timeout 0.05 sh -c 'while :; do :; done'; sleep 0.5; done")
    cluster.up("shop", busy=busy, idle=sleeper(2, cpus=0.5))
    return cluster


def test_top_puts_the_busiest_first_with_what_it_uses_and_reserves(shop):
    def measured():
        rows = shop.json("top", "-p", "shop")
        return all(row["used"] for row in rows) and rows

    busy, idle = until(measured)
    assert (busy["name"], idle["name"]) == ("shop/busy", "shop/idle")
    assert busy["used"]["cpu"] > idle["used"]["cpu"] == 0 < idle["used"]["memory"]
    assert (idle["tasks"], idle["reserved"]) == (2, {"cpu": 1})
    assert shop.json("top", "tasks")[0]["name"] == "shop/busy.1"
    heading, *nodes = shop.orlop("top").stdout.splitlines()
    assert heading.startswith("NODE") and sum("0.5/2" in line for line in nodes) == 2
    assert "no node nowhere" in shop.orlop("top", "--node", "nowhere", check=1).stderr


def test_top_in_a_terminal_takes_keys_and_leaves_it_as_it_was(shop):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    before, screen = termios.tcgetattr(theirs), bytearray()

    def has_shown(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 2**16))
        return text in screen

    with shop.popen("top", stdin=theirs, stdout=theirs, env={"TERM": "xterm"}) as top:
        try:
            until(lambda: has_shown(b"node3"))
            assert b"shop/idle" not in screen
            os.write(ours, b"s")
            until(lambda: has_shown(b"shop/idle"))
        finally:
            os.write(ours, b"q")
        until(lambda: has_shown(b"\x1b[?1049l"), "the first screen to be put back")
    assert top.returncode == 0 and termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def run_shell(local, name, script):
    command = [shutil.which(name) or missing(name), "-c", script]
    done = subprocess.run(
        as_ordinary_user(command), env=local.environment, cwd=local.folder, capture_output=True, text=True
    )
    assert not done.stderr
    return [line.split() for line in done.stdout.splitlines()]


def complete_in_bash(local, *lines):
    press_tab = 'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) _orlop_completion orlop; echo "${COMPREPLY[@]}"'
    steps = [f"COMP_WORDS=({line}); COMPREPLY=(); {press_tab}" for line in lines]
    return run_shell(local, "bash", "; ".join(['eval "$(orlop completion bash)"', *steps]))


def test_bash_completes_commands_flags_and_the_clusters_names(shop):
    wanted = {
        "orlop rol": ["rollback"],
        "orlop node drain --stop": ["--stop-pinned"],
        "orlop node drain ''": ["node1", "node2", "node3"],
        "orlop ps -p ''": ["shop"],
        "orlop scale -p shop i": ["idle="],
        "orlop logs -p shop ''": ["busy", "idle"],
    }
    assert dict(zip(wanted, complete_in_bash(shop, *wanted), strict=True)) == wanted


def test_fish_and_zsh_take_their_scripts(shop):
    found = run_shell(shop, "fish", "orlop completion fish | source; complete -C 'orlop pool update d'")
    assert found == [["default"]]
    script = 'autoload compinit; compinit -uD; eval "$(orlop completion zsh)"; echo $_comps[orlop]'
    assert run_shell(shop, "zsh", script) == [["_orlop_completion"]]


def test_with_no_cluster_completion_is_silent():
    with Local() as local:
        assert complete_in_bash(local, "orlop node drain ''") == [[]]


def test_a_json_log_has_nothing_but_json_and_no_token():
    with Local() as local:
        flags = "--dir", local.folder / "s", "--listen", "127.0.0.1:0", "--log-format", "json"
        with local.popen("server", *flags, env={"ORLOP_LOG_LEVEL": "debug"}) as server:
            try:
                entries = map(json.loads, server.stderr)
                address = next(entry for entry in entries if entry["event"] == "listening")["address"]
                token = (local.folder / "s/admin.token").read_text().strip()
                local.orlop("pool", "create", "edge", env={"ORLOP_TOKEN": token})
                with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as caller:
                    caller.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {token}\0\r\n\r\n".encode())
                    assert b" 400 " in caller.recv(100)
            finally:
                server.terminate()
            rest = list(entries)
    assert all({"timestamp", "level", "event"} <= entry.keys() for entry in rest)
    assert {"path": "/v1/pools/edge", "status": 200}.items() <= next(e for e in rest if "path" in e).items()
    assert any(entry.get("kind") == "pool" and entry["author"] == "admin" for entry in rest)
    assert rest[-1]["event"] == "what was sent is not HTTP" and token[:46] not in str(rest)
