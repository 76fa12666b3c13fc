"""What people's Compose files rely on, on three engines with no registry and no shared disk."""

import base64
import contextlib
import shutil
import socket
import sys
from pathlib import Path

import pytest

from tests.engines.support import refusal
from tests.support import missing, until

pytestmark = [pytest.mark.docker, pytest.mark.slow]

SHOP = """
    services:
      db:
        image: web:1
        command: sh -c 'echo begun >> /data/starts; sleep 1; touch /tmp/ready; exec sleep 600'
        volumes: [data:/data]
        healthcheck: {test: test -f /tmp/ready, interval: 200ms, retries: 300}
      web:
        build: ./web
        ports: ["80"]
        volumes: ["./site:/www/site:ro"]
        secrets: [password]
        depends_on: {db: {condition: service_healthy}}
        deploy: {replicas: 3, update_config: {parallelism: 0, monitor: 0s}}
    volumes: {data: {}}
    secrets: {password: {file: password.txt}}
"""
SHOP_FILES = {
    "web/Dockerfile": "FROM base:1\nCOPY . /www/built/\n",
    "web/.dockerignore": "private.txt\n",
    "web/version": "one",
    "web/private.txt": "left out",
    "site/page": "first page",
    "password.txt": "open sesame",
}
SHOUTER = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 53))
while True:
    data, sender = server.recvfrom(100)
    server.sendto(data.upper(), sender)
"""


def up(app, compose=None, files=None, **options):
    return app.cluster.up(compose, app=app.name, files=files, on=app.hosts["h1"], **options)


def test_an_app_from_first_deploy_to_down_and_up(bare_app):
    app = bare_app
    assert f"volume {app.name}_data is new" in up(app, SHOP, SHOP_FILES).stderr

    webs, db = app.tasks("web"), app.task("db")
    assert {task["node"] for task in webs} == {"h1", "h2", "h3"}
    for task in webs:
        pages = [app.get(task, path) for path in ("built/version", "built/private.txt", "site/page")]
        assert pages == ["one", None, "first page"]
    assert app.shell("web", "cat /run/secrets/password") == "open sesame"
    ready_at = int(app.shell("db", "stat -c %Y /tmp/ready; echo order 1 > /data/orders"))
    for task in webs:
        began = app.hosts[task["node"]].inspect(app.container(task))["Created"]
        assert ready_at <= int(app.cluster.lab.hub.shell('date -d "$1" +%s', began))

    before = app.runs()
    again = up(app, files={"web/private.txt": "changed, and still left out", "site/page": "first page"})
    assert app.runs() == before
    assert "Uploading" not in again.stderr and "is new" not in again.stderr

    up(app, SHOP.replace("sleep 600", "sleep 601"), {"web/version": "two", "site/page": "second page"})
    assert not app.runs().keys() & before.keys()
    for task in app.tasks("web"):
        assert [app.get(task, "built/version"), app.get(task, "site/page")] == ["two", "second page"]

    app.orlop("down")
    assert app.containers(stopped_too=True) == []
    assert "is new" not in up(app).stderr
    assert app.task("db")["node"] == db["node"]
    assert app.shell("db", "cat /data/orders /data/starts") == "order 1\nbegun\nbegun\nbegun\n"


def test_a_bad_build_rolls_back_and_shows_its_last_lines(bare_app):
    app = bare_app
    compose = """
        services:
          web:
            build: .
            ports: ["80"]
            volumes: [data:/www/data]
            deploy: {update_config: {failure_action: rollback}}
        volumes: {data: {}}
    """
    up(app, compose, {"Dockerfile": "FROM base:1\nCOPY version /www/\n", "version": "good"})
    app.shell("web", "echo kept > /www/data/file")

    bad = "FROM base:1\nCOPY version /www/\nCMD cat /www/version; exit 3\n"
    result = up(app, files={"Dockerfile": bad, "version": "cannot find the config\n"}, check=False)

    assert result.returncode == 1
    assert "  | cannot find the config" in result.stderr and "rolled back" in result.stderr
    (task,) = app.serving(1)
    assert [app.get(task, "version"), app.get(task, "data/file")] == ["good", "kept\n"]


def test_a_failed_build_deploys_nothing(bare_app):
    files = {"Dockerfile": "FROM base:1\nRUN echo it $((1+1)) broke; false\n"}
    result = up(bare_app, "services: {web: {build: .}}", files, check=False)

    assert "the build of web failed" in refusal(result) and "it 2 broke" in result.stderr
    assert bare_app.cluster.json("ls") == []


def test_a_secret_rolls_its_service_and_is_never_in_the_clear(bare_app):
    app, cluster = bare_app, bare_app.cluster
    values = ["first-Zq81xPw7-value", "later-Hk52mVt9-value"]
    services = {
        "api": {"image": "web:1", "secrets": [{"source": "key", "uid": "65534", "mode": 0o400}]},
        "cache": {"image": "web:1", "configs": [{"source": "tuning", "target": "/etc/tuning"}]},
    }
    sections = {"secrets": {"key": {"file": "key.txt"}}, "configs": {"tuning": {"content": "fast"}}}
    results, seen = [], []
    for value in (*values, values[1]):
        results.append(app.up(services, {"key.txt": value}, **sections))
        assert (
            app.shell("api", "cat /run/secrets/key; stat -c ' %u %a' /run/secrets/key")
            == f"{value} 65534 400\n"
        )
        seen.append([app.container(app.task(name)) for name in services])

    assert seen[0][0] != seen[1][0] and seen[0][1] == seen[1][1] and seen[1] == seen[2]
    assert app.shell("cache", "cat /etc/tuning") == "fast"

    folder = app.folder(services, {"key.txt": values[0]}, **sections)
    for command in ("config", "plan", "inspect api", "inspect api --json", "events", "why api"):
        results.append(app.orlop(*command.split(), cwd=folder))
    texts = [result.stdout + result.stderr for result in results] + [cluster.logs(10**6)]
    texts.append(str(app.hosts[app.task("api")["node"]].inspect(seen[2][0])))
    stored = [path.read_bytes() for path in cluster.server.directory.rglob("*") if path.is_file()]
    everything = b"".join(stored) + "".join(texts).encode()
    assert b"/run/secrets/key" in b"".join(stored)
    for value in map(str.encode, values):
        assert not [
            form for form in (value, base64.b64encode(value), value.hex().encode()) if form in everything
        ]

    app.orlop("down")
    assert [name for name, host in app.hosts.items() if "orlop-files" in host.docker("volume", "ls")] == []


def test_shipments_never_overwrite_what_a_task_wrote(bare_app):
    app = bare_app
    services = {
        "writer": {"image": "web:1", "volumes": ["./state:/state"]},
        "reader": {"image": "web:1", "volumes": ["./state/sub:/view:ro"]},
    }
    first = dict.fromkeys(("state/edited", "state/deleted", "state/plain", "state/sub/dropped"), "v1")
    app.up(services, first)
    node = app.task("writer")["node"]
    app.shell("writer", "cd /state; printf task > edited; rm deleted; printf task > sub/made")

    (app.folder(services) / "state/sub/dropped").unlink()
    app.up(services, dict.fromkeys(("state/edited", "state/deleted", "state/plain", "state/sub/made"), "v2"))
    listing = "cd /state; grep -r '' . | sort"
    expected = "./edited:task\n./plain:v2\n./sub/made:task\n"
    assert app.shell("writer", listing) == expected
    assert app.shell("reader", "cat /view/made") == "task"

    app.orlop("down")
    app.up(services)
    assert {task["node"] for task in app.tasks()} == {node}
    assert app.shell("writer", listing) == expected
    assert (app.folder(services) / "state/edited").read_text() == "v2"


def test_a_single_file_that_is_mounted_follows_the_project(bare_app):
    services = {"web": {"image": "web:1", "ports": ["80"], "volumes": ["./page.html:/www/index.html"]}}
    for text in ("one", "two"):
        bare_app.up(services, {"page.html": text})
        assert bare_app.get(bare_app.task("web")) == text


def test_an_app_taken_over_from_compose_finds_its_data(bare_app):
    app, host = bare_app, bare_app.hosts["h3"]
    program = shutil.which("docker-compose", path=Path(__file__).parents[2] / ".tools/compose/bin")
    services = {
        "db": {"image": "web:1", "container_name": "db", "volumes": ["data:/data"], "ports": ["8070:80"]}
    }
    folder = app.folder(services, volumes={"data": {}})

    def compose(*arguments):
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder)}
        host.run([program or missing("docker-compose"), *arguments], cwd=folder, env=environment)

    compose("up", "-d")
    try:
        host.docker("exec", "db", "sh", "-c", "echo from compose > /data/file")
        message = refusal(up(app, check=False))
        assert f"{app.name}_data on h3 is in use by the container db" in message

        compose("stop")
        app.hosts["h2"].docker("volume", "create", f"{app.name}_data")
        message = refusal(up(app, check=False))
        assert "exists on several nodes" in message and "h2" in message and "h3" in message
        assert app.containers(stopped_too=True) == []

        app.cluster.orlop("volume", "forget", f"{app.name}_data", "--node", "h2")
        assert "is new" not in up(app).stderr
        assert app.task("db")["node"] == "h3"
        assert app.shell("db", "cat /data/file") == "from compose\n"
    finally:
        compose("down")


def test_f9_unquoted_low_ports(bare_app):
    app, hub = bare_app, bare_app.cluster.lab.hub
    compose = """
        services:
          gate:
            image: web:1
            command: httpd -f -p 22 -h /www
            ports:
              - 2200:22
              - 5353:53/udp
    """
    up(app, compose)
    task = app.task("gate")
    address = task["address"].rpartition(":")[0]
    until(lambda: hub.get(f"http://{address}:2200/") == "hello\n", "an answer over TCP")

    # Busybox has no UDP server, so one of ours is put in the container's network.
    host = app.hosts[task["node"]]
    inside = ["nsenter", "--net", "--target", host.inspect(app.container(task))["State"]["Pid"]]
    with host.popen([*inside, sys.executable, "-c", SHOUTER]) as server:
        try:
            assert until(lambda: hub.call(ask, (address, 5353)), "an answer over UDP") == b"HELLO"
        finally:
            server.kill()


def ask(address):
    with socket.socket(type=socket.SOCK_DGRAM) as client, contextlib.suppress(TimeoutError):
        client.settimeout(0.3)
        client.sendto(b"hello", address)
        return client.recv(100)
