"""The local cluster on the user's own engine."""

import json
import os

import pytest

from tests.engines.support import WEB
from tests.lab import Image, Lab
from tests.lab.cluster import ORLOP
from tests.local.harness import NOBODY, as_ordinary_user
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]

COMPOSE = """
services:
  api:
    build: ./api
    volumes: [data:/data]
    secrets: [key]
    x-orlop: {target: node1, healthcheck: {http: /, port: 80}}
  web:
    image: web:1
    ports: ["8080:80"]
    volumes: ["./site:/www:ro"]
    depends_on: {api: {condition: service_healthy}}
    deploy: {replicas: 2}
    x-orlop: {target: node2}
volumes: {data: {}}
secrets: {key: {file: key}}
"""
FILES = {
    "compose.yaml": COMPOSE,
    "api/Dockerfile": "FROM web:1\nCOPY index.html /www/\n",
    "api/index.html": "from the api",
    "site/index.html": "from the site",
    "key": "sesame",
}


@pytest.fixture(scope="module")
def host():
    with Lab(1, registry=False) as lab:
        lab.hosts[0].load(Image("web:1", **WEB))
        yield lab.hosts[0]


class User:
    """Somebody in the group of the engine's socket, with a project in their home."""

    def __init__(self, host, uid):
        self._host = host
        self._become = as_ordinary_user([], host.socket.stat().st_gid)
        self.home = host.directory / f"home-{uid}"
        self.project = self.home / f"shop{uid}"
        for name, text in FILES.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text)
        host.run(["chown", "-R", f"{uid}:{uid}", self.home])

    def run(self, argv, **options):
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.home)}
        return self._host.run([*self._become, *argv], env=environment, cwd=self.project, input="", **options)

    def orlop(self, *arguments):
        return self.run([*ORLOP, *arguments]).stdout


@pytest.fixture
def user(host):
    user = User(host, NOBODY)
    yield user
    for log in user.home.glob(".orlop/local/*.log"):
        print(f"--- {log.name}\n{log.read_text()}")
    user.orlop("local", "stop")


def test_an_app_through_stop_and_start(host, user):
    def engine():
        return host.docker("ps", "-aq"), sorted(host.docker("network", "ls", "-q").split())

    def works():
        return host.get("http://127.0.0.1:8080/") and all(
            task["state"] == "running" for task in json.loads(user.orlop("ps", "--json"))
        )

    def ask_api():
        return user.orlop("exec", "web", "wget", "-qO-", "http://api/")

    untouched = engine()
    user.orlop("local", "start", "--nodes", "2")
    assert "http://127.0.0.1:8080" in user.orlop("up", "--timeout", "90")
    assert host.get("http://127.0.0.1:8080/") == "from the site"
    assert ask_api() == "from the api"
    user.orlop("exec", "api", "cp", "/run/secrets/key", "/data/file")
    for pid in json.loads(user.orlop("local", "status", "--json"))["agent_pids"].values():
        assert os.stat(f"/proc/{pid}").st_uid == user.home.stat().st_uid

    (user.project / "site/index.html").write_text("edited")
    assert host.get("http://127.0.0.1:8080/") == "edited"
    running = engine()
    user.orlop("up")
    assert engine() == running

    user.orlop("local", "stop")
    assert engine() == untouched
    until(lambda: not host.shell("ss -Hltn sport = :8080"), "the published port to close")

    user.orlop("local", "start")
    until(lambda: len(host.docker("ps", "-q").split()) == 3 and works(), "the tasks to come back")
    until(lambda: user.run([*ORLOP, "exec", "web", "true"], check=False).returncode == 0, "the agent to know")
    assert ask_api() == "from the api"
    assert user.orlop("exec", "api", "cat", "/data/file") == "sesame"
