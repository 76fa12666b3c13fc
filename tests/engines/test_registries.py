"""Built images that go through a registry, and registries that want a login."""

import base64
import json

import pytest

from tests.engines.support import WEB, on_node, refusal
from tests.lab import LOGIN

pytestmark = [pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def private(lab):
    lab.start_private_registry()
    return lab.private_registry


def logged_in(folder, registry, password=LOGIN[1]):
    auth = base64.b64encode(f"{LOGIN[0]}:{password}".encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {registry: {"auth": auth}}}))
    return {"DOCKER_CONFIG": str(folder)}


def test_a_build_goes_through_the_registry_that_its_image_names(app, lab, web, private, tmp_path):
    policy = {"replicas": 3, "update_config": {"parallelism": 0, "monitor": "0s"}}
    services = {"web": {"build": ".", "image": f"{private}/built:dev", "ports": ["80"], "deploy": policy}}
    options = {"on": app.hosts["h1"], "env": logged_in(tmp_path, private)}

    def deploy(text):
        files = {"Dockerfile": f"FROM {web}\nCOPY index.html /www/\n", "index.html": text}
        assert "Uploading" not in app.up(services, files, **options).stderr
        return {task["node"]: app.get(task) for task in app.tasks()}

    assert deploy("one") == dict.fromkeys(app.hosts, "one")
    before = app.runs()
    deploy("one")
    assert app.runs() == before
    assert deploy("two") == dict.fromkeys(app.hosts, "two")
    assert "dev" in json.loads(lab.hub.get(f"http://{lab.registry}/v2/built/tags/list"))["tags"]

    app.orlop("rollback", "web")
    assert [app.get(task) for task in app.tasks()] == ["one"] * 3


def test_a_private_image_is_pulled_with_the_users_login(app, lab, private, tmp_path):
    lab.push("secretive:1", **WEB)
    services = {"web": {"image": f"{private}/secretive:1", "ports": ["80"], "deploy": {"replicas": 1}}}

    assert "docker login" in refusal(app.up(services, check=False))
    wrong = app.up(services, env=logged_in(tmp_path, private, "wrong"), check=False)
    assert "refused the login" in refusal(wrong)

    app.up(services, env=logged_in(tmp_path, private))
    app.orlop("scale", "web=3")  # Other nodes pull it too, from a shell that has no login.
    assert {task["node"] for task in app.serving(3)} == set(app.hosts)

    stored = b"".join(path.read_bytes() for path in app.cluster.server.directory.rglob("*") if path.is_file())
    assert LOGIN[1].encode() not in stored + app.orlop("inspect", "web").stdout.encode()


def test_a_push_that_is_refused_deploys_nothing(app, web, private):
    services = {"web": {"build": ".", "image": f"{private}/unpushed:dev"}}
    result = app.up(services, {"Dockerfile": f"FROM {web}\nENV A=1\n"}, on=app.hosts["h1"], check=False)

    assert f"docker login {private}" in refusal(result)
    assert app.cluster.json("ls") == []
    assert ":orlop-" not in app.hosts["h1"].docker(
        "images", "--format", "{{.Repository}}:{{.Tag}}", f"{private}/unpushed"
    )


def test_a_built_image_that_a_node_has_lost_is_sent_again(app, web):
    services = {"web": {"build": ".", "ports": ["80"], **on_node("h2")}}
    app.up(services, {"Dockerfile": f"FROM {web}\nENV A=2\n"}, on=app.hosts["h1"])
    host, container = app.hosts["h2"], app.container(app.task("web"))

    image = host.inspect(container)["Image"]
    app.cluster.agents["h2"].kill()
    host.docker("rm", "-f", container)
    host.docker("rmi", "-f", image)
    app.cluster.start_agents("h2")

    app.serving(1)
    assert host.inspect(app.container(app.task("web")))["Image"] == image
