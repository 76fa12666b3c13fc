"""Debian's ZooKeeper: one member on loopback, or an ensemble across machines of a lab.

with Ensemble(folder) as ensemble:
    orlop("server", "--store", ensemble.url("/orlop"))
"""

import contextlib
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support import missing, until

# The first jar brings in the rest, except for a logger and a part of what TLS needs.
_JARS = [Path("/usr/share/java", f"{name}.jar") for name in ("zookeeper", "slf4j-simple", "netty-codec")]
_JAVA = ["java", "-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
_SETTINGS = {
    "tickTime": 200,
    "initLimit": 50,
    "syncLimit": 15,
    "maxSessionTimeout": 60_000,
    "maxClientCnxns": 0,
    "preAllocSize": 1024,
    "admin.enableServer": "false",
    "4lw.commands.whitelist": "srvr",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Member:
    def __init__(self, directory, machine, settings):
        self.directory = directory
        self.machine = machine
        self.address = (machine.address, 2181) if machine else ("127.0.0.1", free_port())
        self.log = directory / "log"
        self.process = None
        directory.mkdir(parents=True)
        own = {"dataDir": directory, "clientPortAddress": self.address[0], "clientPort": self.address[1]}
        lines = (f"{key}={value}\n" for key, value in (_SETTINGS | own | settings).items())
        (directory / "zoo.cfg").write_text("".join(lines))

    def start(self):
        main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
        argv = [*_JAVA, "-cp", ":".join(map(str, _JARS)), main, self.directory / "zoo.cfg"]
        popen = self.machine.popen if self.machine else subprocess.Popen
        with self.log.open("ab") as log:
            self.process = popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def mode(self):
        """`leader`, `follower` or `standalone`, or nothing while it does not serve."""

        def ask():
            with contextlib.suppress(OSError), socket.create_connection(self.address, 2) as connection:
                connection.sendall(b"srvr")
                with connection.makefile() as answer:
                    return next((line[6:].strip() for line in answer if line.startswith("Mode: ")), "")
            return ""

        return self.machine.call(ask) if self.machine else ask()


class Ensemble:
    """`settings` go into each member's zoo.cfg."""

    def __init__(self, directory, machines=(), settings=None):
        if not (shutil.which("java") and all(jar.exists() for jar in _JARS)):
            missing("the Debian package zookeeper")
        peers = {f"server.{n}": f"{machine.address}:2888:3888" for n, machine in enumerate(machines, 1)}
        self.members = []
        for number, machine in enumerate(machines or [None], 1):
            self.members.append(Member(directory / f"zookeeper{number}", machine, peers | (settings or {})))
            (self.members[-1].directory / "myid").write_text(str(number))

    def __enter__(self):
        try:
            for member in self.members:
                member.start()
            self.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        for member in self.members:
            member.kill()

    @property
    def hosts(self):
        return ",".join(f"{host}:{port}" for host, port in (member.address for member in self.members))

    def url(self, path):
        return f"zk://{self.hosts}{path}"

    def wait(self):
        for member in self.members:
            until(lambda m=member: m.mode() or m.process.poll() is not None, "ZooKeeper to serve")
            assert member.process.poll() is None, f"ZooKeeper quit:\n{member.log.read_text()[-3000:]}"
