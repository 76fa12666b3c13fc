import socket

import pytest

from orlop.agent.network.rules import TAPS
from orlop.client import Client
from tests.lab import guests
from tests.support import until

pytestmark = [pytest.mark.libvirt, pytest.mark.docker]

# Each request gets the next number, from a file that is only in the guest's memory.
USER_DATA = """#!/bin/sh
mkdir -p /www/cgi-bin; echo 0 > /count
cat > /www/cgi-bin/next <<'END'
#!/bin/sh
read n < /count; n=$((n + 1)); echo $n > /count; printf '\\r\\n%s' $n
END
chmod +x /www/cgi-bin/next
. /etc/orlop/environment
echo boot >> /data/boots
echo "$(hostname): $GREETING, $(cat /run/secrets/word), $(nproc) cores, boot $(wc -l < /data/boots)"
httpd -h /www
"""

COMPOSE = f"""
services:
  guest:
    cpus: 1
    mem_limit: {guests.Linux.memory}
    environment: {{GREETING: "it's <me> & $$you"}}
    secrets: [word]
    volumes: ["data:/data"]
    ports: ["8080:80"]
    x-orlop:
      driver: vm
      target: h2
      target_fallback: true
      healthcheck: {{tcp: 80, start_period: 3m, start_interval: 500ms, interval: 1h}}
      vm:
        kernel: ./kernel
        initrd: ./initrd
        cmdline: {guests.Linux.cmdline}
        user_data: cloud
  client:
    image: busybox:1
    command: sleep 3600
    stop_signal: SIGKILL
configs:
  cloud: {{file: ./user-data}}
secrets:
  word: {{file: ./word}}
volumes:
  data: {{x-orlop: {{size: 8M, shared: true}}}}
"""


@pytest.fixture
def client(cluster):
    return Client(token=cluster.environment()["ORLOP_TOKEN"])


@pytest.fixture
def api(cluster, client):
    """Calls a method of the client from the hub, for a fraction of what a command costs."""
    return lambda method, *arguments: cluster.lab.hub.call(getattr(client, method), *arguments)


def taps(host):
    return [name for _, name in host.call(socket.if_nameindex) if name.startswith(TAPS)]


def assert_nothing_is_left(cluster, api, daemons, name_server):
    assert name_server.names() == [] and api("network").addresses == {}
    assert not list((cluster.lab.directory / "shared/suspended").iterdir())
    for name, daemon in daemons.items():
        assert not daemon.domains() and not list((cluster.agents[name].directory / "vm/tasks").iterdir())
    until(lambda: not any(taps(daemon.machine) for daemon in daemons.values()), "the taps to go")


@pytest.mark.timeout(600)
def test_a_linux_guest_keeps_its_memory_and_its_name_wherever_it_goes(cluster, api, daemons, name_server):
    h1 = cluster.lab.hosts[0]

    def orlop(*arguments, **options):
        return cluster.orlop(*arguments, "-p", "shop", **options)

    def guest():
        (task,) = api("tasks", "shop", ["guest"])
        return task.state, task.node

    def in_container(*argv):
        return h1.docker("exec", container, *argv, check=False)

    def count():
        """Asks only once the guest answers, since a request that timed out might still be counted."""
        until(
            lambda: "open" in in_container("sh", "-c", "nc -w 2 guest 80 </dev/null && echo open"),
            "the guest",
        )
        return int(in_container("timeout", "60", "wget", "-qO-", "http://guest/cgi-bin/next"))

    def in_dns(node):
        return name_server.addresses("guest-1.shop") == [address] and guest() == ("running", node)

    guests.Linux(cluster.project("shop", COMPOSE, {"user-data": USER_DATA, "word": "sesame"}))
    cluster.orlop("up", "--timeout", "240", cwd=cluster.project("shop"), timeout=300)
    container = h1.docker("ps", "-q")
    assert guest() == ("running", "h2")
    assert (count(), count()) == (1, 2)
    assert cluster.lab.hub.get(f"http://{h1.address}:8080/cgi-bin/next", 60) == "3"
    assert "guest-1: it's <me> & $you, sesame, 1 cores, boot 1" in orlop("logs", "guest").stdout
    address = api("network").addresses["shop/guest/1"]
    until(lambda: in_dns("h2"), "the record")

    assert orlop("pause").stderr.count("is paused") == 2
    assert h1.inspect(container)["State"]["Paused"]
    refusal = orlop("vm", "suspend", "guest", check=False)
    assert refusal.returncode == 1 and "guest.1 is paused" in refusal.stderr
    cluster.agents["h2"].kill()
    cluster.start_agents("h2")
    orlop("unpause")
    assert count() == 4

    # From here on a create call would fail, and so hold the guest up.
    cluster.orlop("hook", "set", "never", "--driver", "vm", "false")
    orlop("vm", "suspend", "guest")
    assert daemons["h2"].domains() == {}
    assert cluster.nodes()["h2"]["reserved"] == {}
    cluster.server.kill()
    cluster.start_server()
    until(lambda: all(node.connected for node in api("nodes")), "the agents to return")
    assert guest() == ("suspended", "h2")
    cluster.orlop("node", "cordon", "h2")
    orlop("vm", "resume", "guest.1")
    assert in_dns("h3") and count() == 5

    cluster.orlop("node", "uncordon", "h2")
    cluster.orlop("node", "drain", "h3")
    until(lambda: in_dns("h2"), "the move")
    assert count() == 6
    assert orlop("logs", "guest").stdout.count("boot 1") == 1
    cluster.orlop("node", "uncordon", "h3")
    cluster.orlop("hook", "rm", "never")

    # Only a clean shutdown writes what the guest has put on its disk.
    orlop("restart", "guest", timeout=300)
    assert count() == 1 and "boot 2" in orlop("logs", "guest").stdout
    assert api("network").addresses["shop/guest/1"] == address

    assert any(taps(daemon.machine) for daemon in daemons.values())
    orlop("down")
    assert_nothing_is_left(cluster, api, daemons, name_server)


@pytest.mark.timeout(600)
def test_a_guest_that_fails_to_start_20_times_leaks_nothing(cluster, client, api, daemons, name_server):
    compose = """
        services:
          guest:
            restart: "no"
            mem_limit: 32M
            x-orlop: {driver: vm, vm: {kernel: ./kernel}}
    """
    result = cluster.up(compose, app="bad", files={"kernel": "not a kernel\n" * 1000}, check=False)
    assert result.returncode == 1 and "could not start: libvirt says" in result.stderr
    leases, failed = api("network").addresses, set()
    assert "bad/guest/1" in leases

    def next_failure():
        looks = (client.tasks("bad") for _ in client.watch("bad", timeout_s=120))
        return next(t.id for tasks in looks for t in tasks if t.failure == "start" and t.id not in failed)

    for _ in range(20):
        failed.add(cluster.lab.hub.call(next_failure))
        assert api("network").addresses == leases
        api("restart", "bad")
    cluster.orlop("down", "-p", "bad")
    assert_nothing_is_left(cluster, api, daemons, name_server)
