"""A real Orlop cluster in a lab: `orlop server` on the hub, over TLS, and `orlop agent` on each host.

    with Lab(3) as lab, Cluster(lab) as cluster:
        cluster.up(f"services: {{web: {{image: {lab.image}, command: sleep 600}}}}", app="shop")
        cluster.agents["h2"].kill()
        assert cluster.ps("shop")[0]["state"] == "running"

The daemons' logs are added to any error that leaves the block or a failed command. For a cluster that a
fixture holds, print `cluster.logs()` as each test ends: pytest shows that if the test failed.
"""

import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import msgspec

from orlop.client import Client
from tests.support import until

ORLOP = [sys.executable, "-m", "orlop"]


class Daemon:
    """A server or an agent. `flags` may be changed between starts."""

    def __init__(self, machine, kind, directory, flags):
        self.machine = machine
        self.directory = directory
        self.flags = list(flags)
        self.log = directory.with_suffix(".log")
        self.process = None
        self._kind = kind

    def start(self):
        with self.log.open("ab") as log:
            self.process = self.machine.popen(
                [*ORLOP, self._kind, "--dir", self.directory, *self.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        """As `kill -9` does."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def count(self, text):
        """How often its log has said this, in all its runs."""
        return self.log.read_text(errors="replace").count(text) if self.log.exists() else 0

    def wait_to_say(self, text, times):
        until(lambda: self.count(text) >= times or self.process.poll() is not None, f"{text!r} in {self.log}")
        assert self.process.poll() is None, f"the {self._kind} quit:\n{self.log.read_text()[-3000:]}"


class Cluster:
    """Its nodes are named after `hosts`, which are all the lab's unless given.

    `agent_flags` is a list for all agents, or a mapping from a host's name to a list. Several clusters may
    share a lab if each has its own `port`. A host is on one cluster's network at most, so the others need
    `network="none"`, unless they have a single node.
    """

    def __init__(self, lab, *, hosts=None, port=7400, server_flags=(), agent_flags=(), network=None):
        self.lab = lab
        self._network = network
        self.directory = Path(tempfile.mkdtemp(prefix="cluster-", dir=lab.directory))
        self.directory.chmod(0o755)
        listen = ["--listen", f"{lab.hub.address}:{port}"]
        self.server = Daemon(lab.hub, "server", self.directory / "server", [*listen, *server_flags])
        self.agents = {}
        for host in lab.hosts if hosts is None else hosts:
            extra = agent_flags.get(host.name, ()) if isinstance(agent_flags, dict) else agent_flags
            flags = ["--join-file", self.directory / "join.token", *extra]
            self.agents[host.name] = Daemon(host, "agent", self.directory / host.name, flags)

    def __enter__(self):
        try:
            self.start_server()
            if self._network:
                self.orlop("network", "set", "--mode", self._network)
            # A copy, so that the agents get no new token from a server whose folder a test has deleted.
            (self.directory / "join.token").write_text((self.server.directory / "join.token").read_text())
            self.start_agents(*self.agents)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind, error, traceback):
        for daemon in (self.server, *self.agents.values()):
            daemon.kill()
        if error:
            error.add_note(self.logs())

    def start_server(self):
        before = self.server.count("listening")
        self.server.start()
        self.server.wait_to_say("listening", before + 1)

    def start_agents(self, *names):
        """Returns once they are connected. With no server to wait for, use `agents[name].start()`."""
        before = {name: self.connections(name) for name in names}
        for name in names:
            self.agents[name].start()
        for name in names:
            self.agents[name].wait_to_say("] connected", before[name] + 1)

    def connections(self, name):
        """How many times this node's agent has been given its whole assignment."""
        return self.agents[name].count("] connected")

    def orlop(self, *arguments, on=None, check=True, env=None, **options):
        """Runs the command on the hub, or `on` a host, whose engine it then builds with."""
        machine = on or self.lab.hub
        result = machine.run([*ORLOP, *arguments], check=False, env=self.environment(env), **options)
        if check and result.returncode:
            command = " ".join(map(str, arguments))
            raise AssertionError(
                f"`orlop {command}` exited {result.returncode}:\n{result.stdout}{result.stderr}{self.logs()}"
            )
        return result

    def popen(self, *arguments, on=None, env=None, **options):
        return (on or self.lab.hub).popen([*ORLOP, *arguments], env=self.environment(env), **options)

    def environment(self, extra=None):
        return {
            "PATH": "/usr/bin:/bin",
            "HOME": str(self.directory / "user"),
            "ORLOP_TOKEN": (self.server.directory / "admin.token").read_text().strip(),
            **(extra or {}),
        }

    def json(self, *arguments):
        return json.loads(self.orlop(*arguments, "--json").stdout)

    def ps(self, app=None, *arguments):
        if arguments:
            return self.json("ps", *(["-p", app] if app else []), *arguments)
        return self._ask(Client.tasks, app or "")

    def nodes(self):
        return {node["name"]: node for node in self._ask(Client.nodes)}

    def _ask(self, method, *arguments):
        """What `--json` would print. Tests ask so often that a process for each would be much of their
        cost."""
        client = Client(token=self.environment()["ORLOP_TOKEN"])
        return json.loads(msgspec.json.encode(self.lab.hub.call(method, client, *arguments)))

    def project(self, app, compose=None, files=None):
        """The folder of this app, with `compose` as its compose.yaml and `files` (path to text) added."""
        folder = self.directory / "projects" / app
        texts = {"compose.yaml": textwrap.dedent(compose)} if compose else {}
        for name, text in {**texts, **(files or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        return folder

    def up(self, compose, *arguments, app="app", files=None, **options):
        """Writes the project and runs `orlop up` in its folder. `options` are those of `orlop`."""
        folder = self.project(app, compose, files)
        return self.orlop("up", "--timeout", "90", *arguments, cwd=folder, **options)

    def logs(self, lines=40):
        return "".join(
            f"\n--- {daemon.log.name}\n"
            + "\n".join(daemon.log.read_text(errors="replace").splitlines()[-lines:])
            for daemon in (self.server, *self.agents.values())
            if daemon.log.exists()
        )
