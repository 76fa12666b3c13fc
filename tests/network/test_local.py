"""Balanced ports on the local cluster, whose agents have no root and share one forwarder."""

import socket
import sys
from contextlib import suppress

import pytest

from tests.local.harness import Local, free_port, sleeper
from tests.network.support import Load, get
from tests.support import until

pytestmark = pytest.mark.slow

# It answers with its task's id: over HTTP, or with `udp`, to any datagram.
SERVER = """
import os, socket, sys
where, answer = ("127.0.0.1", int(os.environ["PORT"])), os.environ["ORLOP_TASK"].encode()
if sys.argv[1:]:
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(where)
    while True:
        server.sendto(answer, server.recvfrom(100)[1])
server = socket.create_server(where)
while True:
    with server.accept()[0] as client:
        if client.recv(4096):
            client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + answer)
"""


class Here:
    @staticmethod
    def call(function, *arguments):
        return function(*arguments)


def test_process_replicas_share_a_port_through_an_update_and_an_agents_death():
    with Local() as local, socket.socket(type=socket.SOCK_DGRAM) as client:
        local.orlop("local", "start", "--nodes", "2")
        port, command = free_port(), [sys.executable, "-S", str(local.write("server.py", SERVER))]
        client.connect(("127.0.0.1", port))
        client.settimeout(0.5)

        def deploy(version):
            shared = {"environment": {"VERSION": version}}
            rolling = {"update_config": {"parallelism": 0, "monitor": "0s"}}
            local.up(
                "shop",
                web=sleeper(3, command=command, ports=[f"127.0.0.1:{port}:80"], deploy=rolling, **shared),
                echo=sleeper(
                    command=[*command, "udp"], ports=[f"127.0.0.1:{port}:53/udp"], deploy=rolling, **shared
                ),
            )
            tasks = local.ps("shop")
            return [{task["id"] for task in tasks if task["service"] == name} for name in ("web", "echo")]

        def echo():
            with suppress(OSError):
                client.send(b".")
                return client.recv(100).decode()

        first, echoes = deploy("1")
        until(lambda: echo() in echoes, "an answer over UDP")
        until(lambda: get("127.0.0.1", port), "an answer over TCP")
        with Load(Here, ["127.0.0.1"], port) as load:
            load.wait_for(first)
            second, echoes = deploy("2")
            load.wait_for(second)
            until(lambda: echo() in echoes, "the flow to move to the new task")
            for pid in local.status()["agent_pids"].values():
                local.kill(pid)
            load.wait_for(second)
        assert len(first | second) == 6 and load.failures == []

        local.orlop("local", "start")
        local.orlop("down", "-p", "shop")
        until(
            lambda: not any("forwarder.py" in " ".join(p.cmdline()) for p in local.processes()), "it to end"
        )
