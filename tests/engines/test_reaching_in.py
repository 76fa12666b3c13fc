"""`orlop logs` and `orlop exec`, on whichever node the container is."""

import fcntl
import os
import pty
import random
import select
import signal
import subprocess
import termios

import pytest

from tests.engines.support import App, refusal
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def app(cluster, web):
    app = App(cluster, "talker")
    script = "echo out of $$ORLOP_NODE; echo err of $$ORLOP_NODE >&2; exec sleep 600"
    app.up({"web": {"image": web, "command": ["sh", "-c", script], "deploy": {"replicas": 3}}})
    yield app
    app.orlop("down")


class Screen:
    """What has come from a pipe or a terminal so far."""

    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.text = ""

    def wait_for(self, text, times=1):
        def has_come():
            if select.select([self._descriptor], [], [], 0)[0]:
                self.text += os.read(self._descriptor, 2**16).decode()
            return self.text.count(text) >= times

        try:
            until(has_come, repr(text))
        finally:
            print(self.text)


def test_logs_come_from_every_node(app):
    lines = set(app.orlop("logs").stdout.splitlines())

    assert {task["node"] for task in app.tasks()} == {"h1", "h2", "h3"}
    assert lines == {
        f"web.{t['slot']} | {kind} of {t['node']}" for t in app.tasks() for kind in ("out", "err")
    }


def test_followed_logs_carry_on_through_a_restart(app):
    with app.popen("logs", "-f", stdout=subprocess.PIPE) as follower:
        try:
            screen = Screen(follower.stdout.fileno())
            screen.wait_for("out of", 3)
            for task in app.tasks():
                app.hosts[task["node"]].docker(
                    "exec", app.container(task), "sh", "-c", "echo live >/proc/1/fd/1"
                )
                screen.wait_for(f"web.{task['slot']} | live")

            app.hosts[task["node"]].docker("kill", app.container(task))
            screen.wait_for(f"out of {task['node']}", 2)
            assert (screen.text.count("out of"), screen.text.count("live")) == (4, 3)
        finally:
            follower.terminate()
    until(lambda: app.tasks()[-1]["state"] == "running", "the restart to be reported")


def test_exec_through_a_pipe_keeps_bytes_streams_and_exit_code(app):
    data = random.Random(1).randbytes(5 * 2**20) + b"\x1b[31m\r\n"
    script = 'cat; echo "$ORLOP_NODE $A $PWD $(id -un)" >&2; exit 5'
    flags = ["--node", "h2", "-e", "A=b", "-w", "/www", "-u", "nobody"]

    result = app.orlop("exec", *flags, "web", "sh", "-c", script, input=data, text=False, check=False)

    assert (result.returncode, result.stderr) == (5, b"h2 b /www nobody\n")
    assert result.stdout == data


def test_exec_ends_with_a_command_that_leaves_its_input_unread(app):
    result = app.orlop("exec", "web", "head", "-c", "3", input="y\n" * 2**23, timeout=60)

    assert (result.stdout, result.stderr) == ("y\ny", "")
    channels = "ss -Htn state all dport = :7400 | grep -v TIME-WAIT | wc -l"
    until(
        lambda: [host.shell(channels) for host in app.hosts.values()] == ["1\n"] * 3, "its channel to close"
    )


def test_exec_ends_quietly_when_its_reader_does(app):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with app.popen("exec", "web", "yes", **streams) as caller:
        assert caller.stdout.readline() == b"y\n"
        caller.stdout.close()

        assert (caller.stderr.read(), caller.wait()) == (b"", 141)


def test_exec_says_what_is_wrong(app):
    result = app.orlop("exec", "web", "nope", input="", check=False)
    assert result.returncode in (126, 127) and "not found" in result.stdout + result.stderr

    assert "no such running task" in refusal(app.orlop("exec", "--index", "9", "web", "true", check=False))
    assert "no command" in refusal(app.orlop("exec", "web", "--", check=False), 2)


def test_exec_in_a_terminal(app):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    settings, screen = termios.tcgetattr(theirs), Screen(ours)
    caller = app.popen(
        *("exec", "-e", "PS1=ready>", "web", "sh"),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    try:
        screen.wait_for("ready>")
        os.write(ours, b"echo loop$((1+1)); while true; do stty size; sleep 0.1; done\r")
        screen.wait_for("loop2")
        screen.wait_for("31 97")

        termios.tcsetwinsize(ours, (40, 120))
        screen.wait_for("40 120")

        prompts = screen.text.count("ready>")
        os.write(ours, b"\x03")  # It must reach the loop, and not end `orlop`.
        screen.wait_for("ready>", prompts + 1)
        os.write(ours, b"exit 4\r")

        assert caller.wait(60) == 4
        assert termios.tcgetattr(theirs) == settings
    finally:
        caller.send_signal(signal.SIGKILL)
        os.close(ours)
        os.close(theirs)
