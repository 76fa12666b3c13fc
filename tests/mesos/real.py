"""Real servers and agents on loopback, none of them root, with a Mesos endpoint."""

import subprocess
import sys
from pathlib import Path

from orlop.client import Client
from tests.conftest import ROOT
from tests.local.harness import Local, free_port
from tests.mesos.harness import scalars
from tests.support import until

PROGRAMS = Path(__file__).parent / "programs"
EXAMPLE = ROOT / "examples/mesos/run_queue.py"


def shell_task(name, line, **fields):
    resources = scalars(cpus=0.25, mem=32)
    return {
        "name": name,
        "task_id": {"value": name},
        "resources": resources,
        "command": {"value": line},
    } | fields


def launching(waiting):
    """Deeds for a driver that is to launch these tasks, one on each offer, and decline all else."""

    def answer(driver, offers):
        for offer in offers:
            tasks = [waiting.pop() | {"agent_id": offer["agent_id"]}] if waiting else []
            driver.launchTasks(offer["id"], tasks, {"refuse_seconds": 600})

    return {"resourceOffers": answer}


class Daemon:
    def __init__(self, site, name, *arguments):
        self.site = site
        self.directory = site.folder / name
        self.log = site.folder / f"{name}.log"
        self.arguments = [*arguments, "--dir", self.directory]

    def start(self, sign):
        with self.log.open("a") as log:
            before = self.log.read_text().count(sign)
            self.process = self.site.popen(*self.arguments, stdout=log, stderr=log)
        until(lambda: self.log.read_text().count(sign) > before or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Site(Local):
    """`ann`, a deployer who may run processes, has the framework's token `token`."""

    def __init__(self):
        super().__init__()
        self.daemons, self.programs = [], []

    def __exit__(self, *exception):
        for process in [*self.programs, *(daemon.process for daemon in self.daemons)]:
            process.kill()
            process.wait()
        for process in self.processes():  # Tasks that a failed test has left, and their keepers.
            process.kill()
        logs = "".join(f"--- {daemon.log.name}\n{daemon.log.read_text()}" for daemon in self.daemons)
        print(logs)
        super().__exit__(*exception)
        assert "Traceback" not in logs

    def add_server(self, *flags):
        address = f"127.0.0.1:{free_port()}"
        listen = ["--listen", f"127.0.0.1:{free_port()}", "--mesos-listen", address]
        server = Daemon(self, f"server{len(self.daemons)}", "server", *listen, *flags)
        server.mesos = address
        self.daemons.append(server)
        server.start("listening")
        return server

    def open_up(self, server, nodes):
        """Two CPUs on each node."""
        self.environment["ORLOP_TOKEN"] = (server.directory / "admin.token").read_text().strip()
        self.client = Client(token=self.environment["ORLOP_TOKEN"])
        for name in nodes:
            flags = ["--name", name, "--cpus", "2", "--no-docker", "--driver", "process"]
            self.daemons.append(
                Daemon(self, name, "agent", "--join-file", server.directory / "join.token", *flags)
            )
            self.daemons[-1].start("] connected")
        self.client.create_user("ann", role="deployer")
        self.client.change_pool("default", allow_privileged=True)
        self.token = self.orlop("mesos", "token", "ann").stdout.strip()

    def python(self, *arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        self.programs.append(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True))
        return self.programs[-1]

    def example(self, master, name, commands):
        queue = self.write(f"{name}.txt", "\n".join(commands))
        flags = ["--name", name, "--cpus", "0.5", "--mem", "32", "--user", ""]
        return self.python(EXAMPLE, master, queue, *flags, MESOS_PRINCIPAL="ann", MESOS_SECRET=self.token)
