"""Hooks on a real local cluster, and the example hook against a real DNS server."""

import base64
import runpy
import tomllib

import dns.exception
import dns.update
import pytest

from tests.lab.name_server import EXAMPLE, HANDLER, ZONE, NameServer
from tests.local.harness import Local, is_alive, sleeper
from tests.support import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with Local() as local:
        local.environment["PYTHONPATH"] = str(EXAMPLE)
        local.orlop("local", "start", "--cpus", "2")
        yield local


@pytest.fixture
def name_server():
    with NameServer() as server:
        yield server


def test_a_real_dns_server_shows_the_record_appear_and_go(cluster, name_server):
    key = cluster.folder / "key"
    key.write_text(f"\ufeff{name_server.key}\r\n")
    flags = [flag for flag in name_server.flags if not flag.startswith("--setting=key=")]
    cluster.orlop("hook", "set", "dns", *flags, "--setting-from", f"key={key}", "--app", "shop")
    cluster.up("shop", web=sleeper(2))
    until(lambda: name_server.addresses("web-1.shop") == name_server.addresses("web-2.shop") == ["127.0.0.1"])
    (listed,) = cluster.json("hook", "ls")
    assert (listed["tasks"], "key" in listed["settings"]) == (2, True)
    stored = b"".join(path.read_bytes() for path in cluster.home.rglob("store.db*"))
    assert HANDLER.encode() in stored and name_server.key.encode() not in stored

    name_server.stop()
    cluster.orlop("down", "-p", "shop", "--timeout", "0", check=1)
    until(lambda: "Connection refused" in cluster.orlop("why", "-p", "shop", "web").stdout)
    name_server.start()
    cluster.orlop("down", "-p", "shop")
    assert name_server.names() == []
    cluster.orlop("hook", "rm", "dns")
    assert cluster.json("hook", "ls") == []


def test_the_destroy_call_follows_a_create_call_that_the_server_died_in(cluster):
    log, pids = cluster.folder / "calls", cluster.folder / "pids"
    script = (
        f"echo $ORLOP_EVENT >>{log}; [ $ORLOP_EVENT = destroy ] || {{ echo $$ >>{pids}; exec sleep 600; }}"
    )
    cluster.orlop("hook", "set", "slow", "--timeout", "3s", "--app", "crash", "--", "sh", "-c", script)
    cluster.up("crash", "--timeout", "0", web=sleeper(), check=1)
    until(lambda: "timed out after 3s" in cluster.orlop("why", "-p", "crash", "web").stdout)
    server, seen = cluster.status()["server_pid"], pids.read_text()
    until(lambda: pids.read_text() != seen)
    cluster.kill(server)
    cluster.orlop("local", "start")
    assert cluster.ps("crash", "running") == []
    cluster.orlop("down", "-p", "crash")
    assert log.read_text().split()[-2:] == ["create", "destroy"]
    assert not any(is_alive(int(pid)) for pid in pids.read_text().split())
    cluster.orlop("hook", "rm", "slow")


def test_a_failing_call_is_listed_and_can_be_skipped_and_its_hook_forced_out(cluster):
    cluster.orlop("hook", "set", "broken", "--app", "stuck", "--", "sh", "-c", "echo no luck; exit 7")
    cluster.up("stuck", "--timeout", "0", web=sleeper(), check=1)
    until(lambda: "it exited with 7: no luck" in cluster.orlop("hook", "ls").stderr)
    cluster.orlop("hook", "skip", cluster.ps("stuck")[0]["id"])
    until(lambda: cluster.ps("stuck", "running"))
    assert "destroy calls of 1 task" in cluster.orlop("hook", "rm", "broken").stderr
    assert "being removed" in cluster.orlop("hook").stdout
    cluster.orlop("hook", "rm", "--force", "broken")
    cluster.orlop("down", "-p", "stuck")


def test_a_ceiling_is_set_shown_and_enforced_from_the_command_line(cluster):
    cluster.orlop("pool", "update", "default", "--ceiling", "cpu=1", "--ceiling", "memory=1G")
    assert cluster.json("pool", "ls")[0]["ceiling"] == {"cpu": 1, "memory": 2**30}
    assert "the pool default allows a task 1" in cluster.up("big", web=sleeper(cpus=1.5), check=1).stderr
    cluster.orlop("pool", "update", "default", "--ceiling", "cpu=0")
    assert cluster.json("pool", "ls")[0]["ceiling"] == {}


@pytest.fixture
def example(name_server):
    module = runpy.run_path(str(EXAMPLE / "orlop_dns_hook.py"))

    def call(event, run, ip="", service="web", **settings):
        task = {"app": "shop", "service": service, "slot": 1, "node": "a", "node_ip": "192.0.2.1", "ip": ip}
        module["handle"](
            {"event": event, "run": run, "task": task, "settings": name_server.settings | settings}
        )

    call.zone = module["Zone"](name_server.settings)
    return call


def test_the_example_bears_repeats_and_two_tasks_of_one_slot(example, name_server):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"orlop.hooks": {"dns": HANDLER}}
    steps = [
        (("destroy", "never-made"), []),
        (("create", "old", "10.0.0.1"), ["10.0.0.1"]),
        (("create", "old", "10.0.0.1"), ["10.0.0.1"]),
        (("create", "same", "10.0.0.1"), ["10.0.0.1"]),
        (("destroy", "old"), ["10.0.0.1"]),
        (("create", "new"), ["10.0.0.1"]),
        (("start", "new", "10.0.0.2"), ["10.0.0.1", "10.0.0.2"]),
        (("start", "new", "10.0.0.3"), ["10.0.0.1", "10.0.0.3"]),
        (("destroy", "same"), ["10.0.0.3"]),
        (("destroy", "new"), []),
        (("destroy", "new"), []),
    ]
    for arguments, addresses in steps:
        example(*arguments)
        assert name_server.addresses("web-1.shop") == addresses, arguments
    assert name_server.names() == []


def test_the_example_keeps_odd_names_apart_and_leaves_others_records_alone(example, name_server):
    for service in ("a-b", "a_b", "a.b", "x" * 100):
        example("create", service, "10.0.0.1", service)
    assert len(name_server.names()) == 4
    update = dns.update.UpdateMessage(ZONE)
    update.add("web-1.shop", 60, "A", "192.0.2.9")
    example.zone.send(update)
    with pytest.raises(RuntimeError, match="not Orlop's"):
        example("create", "run", "10.0.0.1")
    example("destroy", "run")
    assert name_server.addresses("web-1.shop") == ["192.0.2.9"]
    with pytest.raises(dns.exception.DNSException, match="signature"):
        example("create", "run", "10.0.0.1", "other", key=base64.b64encode(b"wrong").decode())
