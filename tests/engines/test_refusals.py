"""A deploy that cannot start gets one message, and changes nothing."""

import socket

import pytest

from tests.engines.support import App, on_node, refusal
from tests.lab.cluster import Cluster

pytestmark = [pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def app(cluster, web):
    app = App(cluster, "steady")
    app.up({"web": {"image": web, "ports": ["8090:80"]}})
    yield app
    app.orlop("down")


@pytest.fixture
def refused(app, web):
    """Adds a service beside a change to the good one, neither of which may take effect."""

    def attempt(**service):
        before = app.tasks(), app.runs(), app.containers(stopped_too=True)
        good = {"image": web, "ports": ["8090:80"], "environment": {"NEW": "1"}}
        message = refusal(app.up({"web": good, "bad": {"image": web, **service}}, check=False))
        assert (app.tasks(), app.runs(), app.containers(stopped_too=True)) == before
        assert [(s["name"], s["revision"]) for s in app.cluster.json("ls", "-p", app.name)] == [("web", 1)]
        return message

    return attempt


def test_a_missing_image(refused, lab):
    message = refused(image=f"{lab.registry}/web:404")

    assert "web:404" in message and "no such image" in message and "Check its name" in message


@pytest.mark.parametrize("mode", ["host", "ingress"])
def test_a_port_that_another_program_has(refused, app, mode):
    with app.hosts["h2"].call(socket.create_server, ("", 8091)):
        message = refused(ports=[{"target": 80, "published": 8091, "mode": mode}], **on_node("h2"))

    assert "8091" in message and "h2" in message and "another port" in message


def test_a_balanced_port_that_is_taken_where_no_task_goes(refused, app):
    with app.hosts["h3"].call(socket.create_server, ("", 8091)):
        message = refused(ports=["8091:80"], **on_node("h2"))

    assert "8091" in message and "h3" in message


def test_a_port_that_another_service_has(refused, app):
    message = refused(ports=["8090:80"])

    assert "8090" in message and f"{app.name}/" in message


def test_a_missing_bind_source_is_never_made(refused, lab):
    source = lab.directory / "not-there"

    assert f"{source}, to be mounted at /data, is not on the node" in refused(volumes=[f"{source}:/data"])
    assert not source.exists()


def test_no_engine(lab, web):
    nowhere = f"unix://{lab.directory}/none.sock"
    with Cluster(lab, hosts=lab.hosts[:1], port=7410, agent_flags=["--engine", nowhere]) as cluster:
        message = refusal(App(cluster, "nowhere").up({"web": {"image": web}}, check=False))

        assert "no node has the docker driver" in message and "none.sock" in message
        assert cluster.json("ls") == []
