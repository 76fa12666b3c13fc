"""Each gets one clear message, with the cause and what to try, and changes nothing."""

import os
import socket
import subprocess

import pytest

from tests.conftest import ROOT
from tests.local.harness import NOBODY, Local, free_port, sleeper, web
from tests.support import missing, until

pytestmark = pytest.mark.slow

WRONG_TOKEN = "orlop-" + "0" * 40


def error_of(result):
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("error: "))
    assert result.stdout == ""
    return line


def test_a_broken_file_starts_no_cluster(local):
    path = local.write("compose.yaml", "services:\n  web:\n    imgae: nginx\n")
    assert "compose.yaml:3" in error_of(local.orlop("up", "-f", path, check=2))
    assert not local.home.exists()
    assert "orlop local start" in error_of(local.orlop("ps", check=1))


def test_an_unreachable_server(local):
    remote = {"ORLOP_SERVER": f"127.0.0.1:{free_port()}", "ORLOP_TOKEN": WRONG_TOKEN}
    for words in (["ps"], ["up", "-f", local.file("shop", worker=sleeper())]):
        assert "cannot reach the server" in error_of(local.orlop(*words, check=1, env=remote))
    token = f"{WRONG_TOKEN}@{remote['ORLOP_SERVER']}"
    assert "Connection refused" in error_of(local.orlop("agent", "--join", token, "--no-docker", check=1))


def test_wrong_and_expired_tokens(cluster):
    url = cluster.status()["url"]
    expired = cluster.orlop("node", "token", "--ttl", "1ms").stdout.strip()
    good = cluster.orlop("node", "token").stdout.strip()
    for token, code, message in (
        (WRONG_TOKEN, 1, "does not know"),
        ("abc", 2, "not an Orlop token"),
        (good, 1, "join token"),
    ):
        assert message in error_of(
            cluster.orlop("ps", check=code, env={"ORLOP_SERVER": url, "ORLOP_TOKEN": token})
        )
    for token, name, message in ((expired, "new", "has expired"), (good, "node1", "already joined")):
        assert message in error_of(
            cluster.orlop("agent", "--join", token, "--name", name, "--no-docker", check=1)
        )
    assert len(cluster.json("node", "ls")) == 2


def test_no_container_engine(cluster):
    path = cluster.write("compose.yaml", "services: {web: {image: nginx}}")
    line = error_of(cluster.orlop("up", "-f", path, "-p", "shop", check=1))
    assert "no node has the docker driver" in line and "no-engine.sock" in line
    assert cluster.json("ls") == []


def test_a_missing_program_leaves_the_running_revision_alone(cluster):
    cluster.up("shop", worker=sleeper())
    before = cluster.json("inspect", "-p", "shop", "worker")
    failed = cluster.up("shop", check=1, worker=sleeper(command=["no-such-program"]), extra=sleeper())
    assert "worker cannot start on node" in error_of(failed) and "no-such-program" in error_of(failed)
    assert cluster.json("inspect", "-p", "shop", "worker") == before and len(cluster.json("ls")) == 1


@pytest.mark.parametrize("mode", ["ingress", "host"])
def test_a_taken_port(cluster, mode):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = cluster.up("shop", check=1, web=web(ports=[{"target": 80, "published": port, "mode": mode}]))
        assert f"port {port}/tcp" in error_of(failed) and "another port" in error_of(failed)
        assert "--listen" in error_of(cluster.orlop("server", "--listen", f"127.0.0.1:{port}", check=1))
    assert cluster.json("ls") == [] and not (cluster.home / "server").exists()


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (("scale", "-p", "shop", "worker=-1"), 2, "worker=-1"),
        (("scale", "-p", "shop", "worker=100001"), 2, "100,000"),
        (("scale", "-p", "shop", "wroker=1"), 1, "Did you mean worker"),
        (("logs", "-p", "shpo"), 1, "Did you mean shop"),
        (("why", "-p", "a/b ?#%", "x"), 1, "there is no app a/b ?#%"),
        (("node", "cordon", "node3"), 1, "there is no node node3"),
        (("run", "--driver", "process", "--constraint", "node.labels.a ~ b", "true"), 2, "node.labels.a ~ b"),
        (("run", "--driver", "process", "--strategy", "pakc", "true"), 2, "Did you mean pack"),
        (("run", "--driver", "process", "--gpus", "1.5", "true"), 2, "1.5"),
    ],
)
def test_mistakes_are_named(cluster, words, code, message):
    cluster.up("shop", worker=sleeper(0))
    assert message in error_of(cluster.orlop(*words, check=code))
    assert len(cluster.json("ls")) == 1


@pytest.fixture
def small_disk():
    """A local cluster whose server has a disk of its own, of 2 MiB."""
    if os.geteuid():
        missing("root, to mount a small disk")
    with Local() as local:
        disk = local.home / "local/server"
        disk.mkdir(parents=True)
        for folder in (local.home, disk.parent):
            os.chown(folder, NOBODY, NOBODY)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size=2m,uid={NOBODY}", "tmpfs", disk], check=True)
        try:
            yield local, disk
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk(small_disk):
    local, disk = small_disk
    local.up("shop", worker=sleeper())
    (before,) = local.ps("shop")
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2**22))
    line = error_of(local.up("other", check=1, worker=sleeper()))
    assert "is full" in line and "nothing was changed" in line and "Free some space" in line
    assert [service["app"] for service in local.json("ls")] == ["shop"]
    assert "1 app, 1 task" in local.orlop("backup", "shop.tar").stderr
    assert "No space left" in error_of(local.orlop("backup", disk / "shop.tar", check=1))

    local.kill(before["pid"])
    (disk / "filler").unlink()
    until(
        lambda: local.pids("shop").get(before["id"]) not in (None, before["pid"]), "the restart to be stored"
    )
    local.up("other", worker=sleeper())


def test_a_damaged_store_stops_the_server_with_the_remedy():
    with Local() as local:
        (local.folder / "backup.tar").write_bytes((ROOT / "tests/formats/1/backup.tar").read_bytes())
        local.orlop("restore", "backup.tar")
        store = local.home / "server/store.db"
        store.write_bytes(store.read_bytes().replace(b"spare", b"sp4re"))
        line = error_of(local.orlop("server", "--listen", "127.0.0.1:0", check=1))
        assert f"{store} is damaged" in line and "orlop restore" in line
