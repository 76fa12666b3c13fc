"""Servers as real processes on loopback, over TLS, with one real ZooKeeper. Never as root."""

import contextlib
import itertools
import shutil
import subprocess

import psutil
import pytest

from orlop.client import Client
from tests.lab.zookeeper import Ensemble
from tests.local.harness import Local, free_port
from tests.support import until

_NUMBERS = itertools.count()


class Daemon:
    def __init__(self, site, kind, name, flags):
        self.site, self.flags = site, [kind, "--dir", site.folder / name, *flags]
        self.directory, self.log = site.folder / name, site.folder / f"{name}.log"
        self.ready = "listening" if kind == "server" else "] connected"
        self.process = None
        self.log.touch()

    def start(self, *flags, wait=True):
        self._seen = self.log.read_text().count(self.ready)
        with self.log.open("ab") as log:
            self.process = self.site.popen(*self.flags, *flags, stdout=subprocess.DEVNULL, stderr=log)
        return self.wait() if wait else self

    def wait(self):
        until(lambda: self.log.read_text().count(self.ready) > self._seen or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(60) == 0, self.log.read_text()

    def token(self, name="admin"):
        return (self.directory / f"{name}.token").read_text().strip()


class Site(Local):
    """A folder in which servers and agents are started by hand."""

    def __init__(self):
        super().__init__()
        self.daemons = []

    def __exit__(self, *failure):
        for daemon in self.daemons:
            print(f"--- {daemon.log.name}\n{daemon.log.read_text()}")
        # Tasks and their keeper outlive an agent.
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for daemon in filter(lambda daemon: daemon.process, self.daemons):
            daemon.process.wait()
        logs = "".join(daemon.log.read_text() for daemon in self.daemons)
        shutil.rmtree(self.folder)
        assert "Traceback" not in logs

    def server(self, name, *flags, address=None):
        address = address or f"127.0.0.1:{free_port()}"
        self.daemons.append(Daemon(self, "server", name, ["--listen", address, "--tls", *flags]))
        self.daemons[-1].address = address
        return self.daemons[-1]

    def agent(self, name, token):
        flags = [
            "--name",
            name,
            "--join",
            token,
            "--no-docker",
            "--driver",
            "process",
            "--min-free-disk",
            "0",
        ]
        self.daemons.append(Daemon(self, "agent", name, flags))
        return self.daemons[-1]

    def select(self, token):
        self.environment["ORLOP_TOKEN"] = token
        return Client(token=token)


@pytest.fixture(scope="package")
def ensemble(tmp_path_factory):
    with Ensemble(tmp_path_factory.mktemp("zookeeper")) as ensemble:
        yield ensemble


@pytest.fixture
def site():
    with Site() as site:
        yield site


def new_store(ensemble):
    return ensemble.url(f"/orlop{next(_NUMBERS)}")
