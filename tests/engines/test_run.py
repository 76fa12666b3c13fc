"""`orlop run` with containers."""

import signal
import socket
import subprocess

import pytest

from tests.engines.support import WEB, refusal
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


def assert_left_nothing(app):
    assert app.cluster.ps(None, "--all") == []
    assert app.containers(stopped_too=True) == []


def test_attached_it_passes_on_output_and_exit_code(app, web):
    script = 'echo "out $WHO"; echo err >&2; exit 7'
    result = app.orlop("run", "-e", "WHO=sam", web, "sh", "-c", script, check=False)

    assert (result.returncode, result.stdout, result.stderr) == (7, "out sam\n", "err\n")
    (task,) = app.tasks()
    assert app.cluster.orlop("wait", task["id"], check=False).returncode == 7
    assert "out sam" in app.cluster.orlop("logs", task["id"]).stdout


def test_detached_it_prints_an_id_and_an_address_that_answers(app, web):
    task_id, address = app.orlop("run", "-d", "--publish", "80", web).stdout.split()

    task = app.serving(1)[0]
    assert (task["id"], task["address"]) == (task_id, address)


def test_no_room(app, web):
    message = refusal(app.orlop("run", "--cpus", "4096", web, check=False))

    assert message.startswith("no room") and "cpu" in message
    assert_left_nothing(app)


@pytest.mark.parametrize(
    ("tag", "command", "cause"), [(":404", "true", "no such image"), (":1", "nope", "not in the image")]
)
def test_could_not_start(app, web, tag, command, cause):
    message = refusal(app.orlop("run", web.replace(":1", tag), command, check=False))

    assert message.startswith("could not start") and cause in message
    assert_left_nothing(app)


def test_timed_out(app, lab):
    with lab.hub.call(socket.create_server, (lab.hub.address, 0)) as mute_registry:
        image = f"{lab.hub.address}:{mute_registry.getsockname()[1]}/web:1"
        message = refusal(app.orlop("run", "--timeout", "1", image, check=False))

        assert message.startswith("timed out")
        assert_left_nothing(app)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_a_caller_that_dies_leaves_no_container(app, web, number):
    with app.popen("run", web, "sh", "-c", "echo begun; sleep 600", stdout=subprocess.PIPE) as caller:
        try:
            assert caller.stdout.readline() == b"begun\n"
            assert len(app.containers()) == 1
        finally:
            caller.send_signal(number)

    until(lambda: not app.containers(stopped_too=True), "the container to go")
    until(lambda: not app.cluster.ps(None, "--all"), "the task to go")


def test_only_named_volumes_outlive_it(app, lab):
    def volumes():
        return {name for host in lab.hosts for name in host.docker("volume", "ls", "-q").split()}

    image = lab.push("declares:1", Volumes={"/declared": {}}, **WEB)
    folder = app.folder(
        {"tool": {"image": image, "volumes": ["/scratch", "kept:/kept"]}}, volumes={"kept": {}}
    )
    before = volumes()

    mounts = app.orlop("run", "--rm", "tool", "cat", "/proc/mounts", cwd=folder).stdout

    assert {"/declared", "/scratch", "/kept"} <= set(mounts.split())
    until(lambda: not app.containers(stopped_too=True), "the container to go")
    assert volumes() - before == {f"{app.name}_kept"}
    assert [v["name"] for v in app.cluster.json("volume", "ls") if v["app"] == app.name] == [
        f"{app.name}_kept"
    ]
