"""Three servers, a three-member ensemble and real agents, each on a machine of its own."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from orlop.client import Client, OrlopError
from orlop.pki.tokens import parse_token
from tests.lab import Host, Image, Lab
from tests.lab.cluster import ORLOP, Daemon
from tests.lab.zookeeper import Ensemble
from tests.support import until

PORT = 7420


class Bare(Host):
    """On the bridge like any host, but with no engine."""

    def start_engine(self):
        pass


class Rig:
    """The calling thread must be in the hub's network, as `inside` puts it."""

    def __init__(self, lab: Lab, process_agents: int):
        self.lab = lab
        self.directory = lab.directory
        self._undo = contextlib.ExitStack()
        self._process_agents = process_agents
        self.servers, self.agents = [], {}
        self.ensemble = self.token = None

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self._undo.close()
            raise
        return self

    def __exit__(self, *failure):
        self._undo.close()

    def client(self, server=None):
        return Client(address_of(server) if server else None, self.token)

    def leader(self):
        """Waits until one leads and all are running."""

        def find():
            with contextlib.suppress(OrlopError):
                states = {view.address: view.state for view in self.client().servers()}
                if sorted(states.values()) == ["leader", "standby", "standby"]:
                    return next(s for s in self.servers if states[address_of(s)] == "leader")
            return None

        return until(find, "one leader and two standbys")

    def standbys(self):
        leader = self.leader()
        return [server for server in self.servers if server is not leader]

    def start_servers(self, *servers):
        before = [server.count("listening") for server in servers]
        for server in servers:
            server.start()
        for server, count in zip(servers, before, strict=True):
            server.wait_to_say("listening", count + 1)

    def add_agent(self, machine, *flags):
        flags = ["--join-file", self.directory / "join.token", *flags]
        agent = self.agents[machine.name] = Daemon(machine, "agent", machine.directory / "agent", flags)
        self._undo.callback(agent.kill)
        agent.start()
        return agent

    def epochs_obeyed(self, agent):
        """That of each whole assignment that it has taken, in order."""
        return [int(epoch) for epoch in re.findall(r"\] connected .*epoch=(\d+)", agent.log.read_text())]

    def orlop(self, *arguments, on, cwd):
        environment = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(self.directory / "user"),
            "ORLOP_TOKEN": self.token,
        }
        return on.run([*ORLOP, *arguments], env=environment, cwd=cwd)

    def start_crowd(self, nodes):
        """Stand-in nodes, which carry the bulk of the tasks."""
        with (self.directory / "crowd.log").open("ab") as log:
            argv = [sys.executable, "-m", "tests.chaos.crowd", self.directory / "join.token", nodes]
            with (self.directory / "crowd.orders").open("ab") as orders:
                root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
                self.lab.hub.popen(argv, cwd=root, stdin=subprocess.DEVNULL, stdout=orders, stderr=log)

    def logs(self):
        daemons = (*self.servers, *self.agents.values())
        return [daemon.log for daemon in daemons] + [self.directory / "crowd.log"]

    def _start(self):
        names = [f"zk{n}" for n in (1, 2, 3)] + [f"s{n}" for n in (1, 2, 3)]
        names += [f"p{n + 1}" for n in range(self._process_agents)]
        machines = [self._machine(name, number) for number, name in enumerate(names, 21)]
        with ThreadPoolExecutor(len(machines)) as threads:
            list(threads.map(Bare.boot, machines))
        self.ensemble = self._undo.enter_context(Ensemble(self.directory, machines[:3]))
        for machine in machines[3:6]:
            flags = ["--listen", f"{machine.address}:{PORT}", "--store", self.ensemble.url("/orlop")]
            flags += ["--join-file", self.directory / "admin.token"] * bool(self.servers)
            self.servers.append(Daemon(machine, "server", machine.directory / "server", flags))
        first, *others = self.servers
        self.start_servers(first)
        for name in ("admin.token", "join.token"):
            (self.directory / name).write_text((first.directory / name).read_text())
        first.flags += ["--join-file", self.directory / "admin.token"]  # For when its disk is lost.
        self.start_servers(*others)
        addresses = ",".join(map(address_of, self.servers))
        ticket = parse_token((self.directory / "admin.token").read_text())
        self.token = str(ticket._replace(address=addresses))
        (self.directory / "admin.token").write_text(self.token)
        self.leader()
        # The first agents' token names the first server alone, so they must learn of the others.
        self.add_agent(self.lab.hosts[0])
        for machine in machines[6:]:
            self.add_agent(machine, "--no-docker", "--driver", "process")
        self.lab.hosts[0].load(Image("base:1", Cmd=["httpd", "-f", "-h", "/www"], StopSignal="SIGKILL"))
        for agent in self.agents.values():
            agent.wait_to_say("] connected", 1)

    def _machine(self, name, number):
        options = {"hub": self.lab.hub, "engine": "docker", "registries": [], "settings": {}}
        machine = Bare(name, f"10.77.0.{number}", self.directory / name, **options)
        self._undo.callback(machine.power_off)
        return machine


def address_of(server):
    return f"{server.machine.address}:{PORT}"


@contextlib.contextmanager
def inside(machine):
    """Moves this thread, and those that it starts, into the machine's network."""

    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"could not enter or leave the network of {machine.name}")

    with open("/proc/thread-self/ns/net") as ours, open(machine.namespace("net")) as theirs:
        enter(theirs)
        try:
            yield
        finally:
            enter(ours)  # Or the machine would count this process among its own, and kill it.
