"""The tutorial from three machines on, with each command typed as it is written there."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from tests.conftest import ROOT
from tests.lab import Lab
from tests.lab.cluster import ORLOP
from tests.lab.zookeeper import Ensemble
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.zookeeper, pytest.mark.timeout(300)]

STORE = "zk://zk1,zk2,zk3/orlop"


class Shell:
    """One person's shell on one machine."""

    def __init__(self, machine, words):
        self.home = machine.directory / "home"
        self.home.mkdir()
        self._machine, self._words = machine, words
        self._options = {"env": {"PATH": "/usr/bin:/bin", "HOME": str(self.home)}, "cwd": self.home}

    def run(self, command, **options):
        return self._machine.run(self._argv(command), **self._options, **options).stdout

    def start(self, command, says):
        log = self.home / f"{len(list(self.home.glob('*.log')))}.log"
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = self._machine.popen(self._argv(command), **self._options, **streams)
        until(lambda: says in log.read_text() or process.poll() is not None, f"{says!r} from {command}")
        assert process.poll() is None, log.read_text()
        return process

    def token(self, name):
        return (self.home / f".orlop/server/{name}.token").read_text().strip()

    def _argv(self, command):
        return [*ORLOP, *(self._words.get(word, word) for word in shlex.split(command, comments=True)[1:])]


def test_from_three_machines_to_high_availability():
    written = re.findall(r"^\w*[$#] (orlop .*)", (ROOT / "docs/tutorial.md").read_text(), re.M)
    server, agent, login, node_ls, up, backup, restore, first_server, further_server = written
    with ExitStack() as stack:
        lab = stack.enter_context(Lab(3))
        words = {STORE: stack.enter_context(Ensemble(lab.directory, [lab.hub])).url("/orlop")}
        one, two, three, own = (Shell(machine, words) for machine in (*lab.hosts, lab.hub))

        alone = one.start(server, "listening")
        words[agent.split()[3]] = one.token("join")
        for shell in (one, two, three):
            shell.start(agent, "] connected")
        own.run(login, input=one.token("admin"))
        assert len(re.findall(r"^h\d +ready", own.run(node_ls), re.M)) == 3
        web = {"image": lab.image, "command": "sleep 600", "deploy": {"replicas": 3}}
        (own.home / "compose.yaml").write_text(json.dumps({"services": {"web": web}}))
        own.run(up)
        containers = [host.docker("ps", "--quiet") for host in lab.hosts]
        assert all(containers)

        one.run(backup)
        alone.terminate()
        alone.wait()
        one.run(restore)
        leader = one.start(first_server, "listening")
        for shell in (two, three):
            (shell.home / "admin.token").write_text(one.token("admin"))
            shell.start(further_server, "listening")
        until(lambda: one.token("admin").count(",") == 2, "the token to name all three servers")
        own.run(login, input=one.token("admin"))

        def all_connected():
            return all(node["connected"] for node in json.loads(own.run("orlop node ls --json")))

        until(all_connected, "the agents to come back")
        leader.terminate()
        leader.wait()
        until(all_connected, "the agents to find the new leader")
        own.run(up)
        assert [host.docker("ps", "--quiet") for host in lab.hosts] == containers
