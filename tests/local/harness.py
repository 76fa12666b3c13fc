"""A local cluster of real processes, driven through the real command line, and never as root."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import urllib.request
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from orlop.client import Client
from tests.conftest import ROOT
from tests.support import until

NOBODY = 65534
WEB = [sys.executable, str(ROOT / "examples/hello/hello.py")]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def get(address, path="/"):
    """The answer, or None."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://{address}{path}", timeout=5) as answer:
        return answer.read().decode()
    return None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_ordinary_user(argv, group=None):
    """Root's Python or checkout may lie in a folder that others cannot enter. In a mount namespace of its
    own, the command sees an open folder there instead, which holds just those."""
    if os.geteuid():
        return argv
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)})
    needed = [
        path for path in needed if not any(path.is_relative_to(other) for other in needed if other != path)
    ]
    closed = {
        path: next((p for p in reversed(path.parents) if not p.stat().st_mode & 0o001), None)
        for path in needed
    }
    hidden = [path for path in needed if closed[path]]
    steps = [f"exec {number}<{shlex.quote(str(path))}" for number, path in enumerate(hidden, 3)]
    steps += [
        f"mount -t tmpfs -o mode=755 tmpfs {shlex.quote(str(p))}" for p in {closed[path] for path in hidden}
    ]
    for number, path in enumerate(hidden, 3):
        place = shlex.quote(str(path))
        steps += [f"mkdir -p {place}", f"mount -c --bind /proc/self/fd/{number} {place}", f"exec {number}<&-"]
    groups = f"--groups={group}" if group else "--clear-groups"
    drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", groups, *argv]
    return (
        ["unshare", "--mount", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh", *drop] if hidden else drop
    )


class Local:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="orlop-")).resolve()
        self.home = self.folder / "home"
        if not os.geteuid():
            os.chown(self.folder, NOBODY, NOBODY)
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            **{key: os.environ[key] for key in ("PYTHONPATH",) if key in os.environ},
            "HOME": str(self.folder),
            "ORLOP_HOME": str(self.home),
            "DOCKER_HOST": f"unix://{self.folder}/no-engine.sock",
        }

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        stopped = self.orlop("local", "stop", check=None)
        for log in sorted(self.home.glob("local/*.log")):
            print(f"--- {log.name}\n{log.read_text()}")
            assert "Traceback" not in log.read_text()
        until(lambda: not self.processes(), "the cluster's processes to end")
        shutil.rmtree(self.folder)
        assert stopped.returncode == 0, stopped.stderr

    def processes(self):
        """Whatever names this cluster's folder in its command or its environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if str(self.folder) in " ".join([*process.cmdline(), *process.environ().values()]):
                    found.append(process)
        return found

    def popen(self, *arguments, env=None, **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | options
        command = as_ordinary_user([sys.executable, "-m", "orlop", *map(str, arguments)])
        return subprocess.Popen(
            command, env=self.environment | (env or {}), cwd=self.folder, text=True, **options
        )

    def orlop(self, *arguments, check=0, input=None, **options):
        """`check` is the exit code that it must have, or None for any."""
        process = self.popen(*arguments, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input or "")
        assert "Traceback" not in stderr, stderr
        assert check in (None, process.returncode), f"exit {process.returncode}: {stderr}{stdout}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def json(self, *arguments):
        return json.loads(self.orlop(*arguments, "--json").stdout)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def file(self, app, top=None, /, **services):
        """A Compose file of process services. JSON is YAML too."""
        for service in services.values():
            service["x-orlop"] = {"driver": "process", **service.get("x-orlop", {})}
        return self.write(f"{app}/compose.yaml", json.dumps({"services": services, **(top or {})}))

    def up(self, app, /, *flags, check=0, top=None, **services):
        return self.orlop("up", "-f", self.file(app, top, **services), "-p", app, *flags, check=check)

    def ps(self, app, state=None):
        """As `ps --json` prints them. The local cluster is asked without the cost of a process."""
        token = self.home / "local/server/admin.token"
        is_local = token.exists() and not {"ORLOP_TOKEN", "ORLOP_SERVER"} & self.environment.keys()
        tasks = Client(token=token.read_text()).tasks(app) if is_local else self.json("ps", "-p", app)
        return [task for task in json.loads(msgspec.json.encode(tasks)) if state in (None, task["state"])]

    def pids(self, app):
        return {task["id"]: task["pid"] for task in self.ps(app, "running")}

    def status(self):
        return self.json("local", "status")

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_alive(pid), f"process {pid} to die")


def sleeper(replicas=1, cpus=None, **more):
    resources = {"resources": {"reservations": {"cpus": str(cpus)}}} if cpus else {}
    return {
        "command": ["sleep", "600"],
        **more,
        "deploy": {"replicas": replicas, **resources, **more.get("deploy", {})},
    }


def web(replicas=1, **more):
    probe = {"healthcheck": {"http": "/"}, **more.pop("x-orlop", {})}
    return sleeper(replicas, **{"command": WEB, "ports": ["8000"], "x-orlop": probe, **more})


def shell(script, **more):
    return {"command": ["sh", "-c", script.replace("$", "$$")], **more}
