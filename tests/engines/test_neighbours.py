"""A Podman node beside a Docker one, and two clusters on one engine."""

import pytest

from tests.engines.support import WEB, App, on_node
from tests.lab import Lab
from tests.lab.cluster import Cluster
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def lab():
    with Lab(["docker", "podman"]) as lab:
        yield lab


@pytest.fixture(scope="module")
def web(lab):
    return lab.push("web:1", **WEB)


@pytest.fixture(scope="module")
def cluster(lab):
    with Cluster(lab) as cluster:
        yield cluster


def test_a_podman_node_runs_what_docker_built(app, cluster, web):
    service = {
        "build": ".",
        "command": ["sh", "-c", "echo begun; exec httpd -f -h /www"],
        "ports": ["80"],
        "volumes": ["./site:/www/site:ro", "data:/data"],
        "secrets": ["key"],
        "healthcheck": {"test": "test -f /www/index.html"},
        **on_node("h2"),
    }
    files = {"Dockerfile": f"FROM {web}\nCOPY key /www/built\n", "site/page": "shipped", "key": "text"}
    app.up(
        {"web": service}, files, on=app.hosts["h1"], volumes={"data": {}}, secrets={"key": {"file": "key"}}
    )

    task = app.task("web")
    assert (task["node"], task["health"]) == ("h2", "healthy")
    assert [app.get(task, "built"), app.get(task, "site/page")] == ["text", "shipped"]
    assert (
        app.orlop("exec", "web", "sh", "-c", "cat - /run/secrets/key | tee /data/file", input="in ").stdout
        == "in text"
    )
    assert app.orlop("logs").stdout == "web.1 | begun\n"

    before = app.runs()
    cluster.agents["h2"].kill()
    cluster.start_agents("h2")
    assert app.shell("web", "cat /data/file") == "in text"
    assert app.runs() == before

    app.hosts["h2"].docker("kill", app.container(task))
    until(lambda: app.task("web")["attempt"] == 1, "the restart")
    app.serving(1)
    app.orlop("down")
    assert app.containers(stopped_too=True) == []


def test_a_one_off_on_podman_leaves_no_volume(app, lab):
    image = lab.push("declares:1", Volumes={"/declared": {}}, **WEB)
    folder = app.folder({"tool": {"image": image, "volumes": ["/scratch"], **on_node("h2")}})
    before = app.hosts["h2"].docker("volume", "ls", "-q")

    result = app.orlop("run", "--rm", "tool", "sh", "-c", "cat /proc/mounts; exit 3", cwd=folder, check=False)

    assert result.returncode == 3 and {"/declared", "/scratch"} <= set(result.stdout.split()), result.stderr
    until(lambda: not app.containers(stopped_too=True), "the container to go")
    until(lambda: app.hosts["h2"].docker("volume", "ls", "-q") == before, "its volumes to go")


def test_two_clusters_share_an_engine(app, lab, web):
    host = app.hosts["h1"]
    bystander = host.docker("run", "-d", web)
    services = {"web": {"image": web, "ports": ["80"], **on_node("h1")}}
    app.up(services)
    first = app.runs()

    with Cluster(lab, hosts=[host], port=7401) as other:
        twin = App(other, app.name)
        twin.up(services)
        assert len(app.containers()) == 2
        assert app.serving(1)[0]["address"] != twin.serving(1)[0]["address"]
        assert app.shell("web", "nslookup -type=a web. | grep -c ^Name") == "1\n"

        other.agents["h1"].kill()
        other.start_agents("h1")
        assert other.nodes()["h1"]["strangers"] == app.cluster.nodes()["h1"]["strangers"] == []
        other.orlop("node", "prune", "h1")
        twin.orlop("down")

    assert app.runs() == first
    assert app.get(app.task("web")) == "hello\n"
    assert host.inspect(bystander)["State"]["Running"]
    host.docker("rm", "-f", bystander)
