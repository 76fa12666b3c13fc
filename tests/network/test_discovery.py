"""What Traefik and Prometheus are told."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orlop.control import discovery, doctor
from orlop.model import traefik
from orlop.model.errors import Invalid
from orlop.model.spec import Port
from tests.compose.support import warnings
from tests.control.harness import CHECKED, service
from tests.local.harness import free_port, get
from tests.network.simulated import Networked, on
from tests.network.support import tool
from tests.support import until

RULE = {"traefik.http.routers.web.rule": "Host(`a.example`)"}


def routed(labels, name="web", replicas=1, **fields):
    return service(name, replicas, **{"networks": on("proxy"), "ports": (Port(80),), **fields}, labels=labels)


def document(cluster, via_nodes=False):
    return discovery.for_traefik(cluster.state, via_nodes=via_nodes).document


def urls(cluster, name="app:web", **options):
    return [
        each["url"]
        for each in document(cluster, **options)["http"]["services"][name]["loadbalancer"]["servers"]
    ]


def test_nothing_routed_is_an_empty_document():
    cluster = Networked(1)
    cluster.up(routed({}), routed(RULE | {"traefik.enable": "False"}, "off"))
    assert document(cluster) == {}


def test_only_healthy_tasks_are_listed_each_by_its_own_revisions_port():
    cluster, port = Networked(2), "traefik.http.services.web.loadbalancer.server.port"
    cluster.up(routed(RULE, replicas=2, health=CHECKED))
    before = urls(cluster)
    assert before == [f"http://{task.status.ip}:80" for task in cluster.tasks("web")]

    cluster.submit(routed(RULE | {port: "81"}, replicas=2, health=CHECKED, image="slow"))
    cluster.advance(5)
    assert len(cluster.tasks("web")) == 3 and urls(cluster) == before
    cluster.until(lambda: cluster.view("web").settled)
    assert urls(cluster) == [f"http://{task.status.ip}:81" for task in cluster.tasks("web")]


def test_a_proxy_outside_the_cluster_gets_nodes_ports():
    cluster = Networked(1)
    cluster.up(routed(RULE, ports=(Port(80, 8080, mode="host"),)))
    (task,) = cluster.tasks("web")
    assert urls(cluster, via_nodes=True) == [f"http://10.0.0.1:{task.status.endpoints[0].port}"]


def test_apps_keep_their_own_names_and_share_those_that_only_one_has():
    cluster = Networked(1)
    uses = {"traefik.http.routers.web.middlewares": "zip, login@docker,other@file"}
    for app in ("one", "two"):
        cluster.up(routed(RULE | uses | {"traefik.http.middlewares.zip.compress": "true"}), app=app)
    cluster.up(routed({"traefik.http.middlewares.login.basicAuth.users": "a:x,b:y"}), app="edge")

    found = document(cluster)["http"]
    assert found["routers"]["two:web"] == {
        "rule": "Host(`a.example`)",
        "service": "two:web",
        "middlewares": ["two:zip", "edge:login", "other@file"],
    }
    assert found["middlewares"]["edge:login"] == {"basicauth": {"users": ["a:x", "b:y"]}}


def test_a_wrong_label_costs_only_its_own_service():
    cluster = Networked(1)
    cluster.up(routed(RULE), routed({"traefik.http.routers.bad.rul": "x"}, "bad"))
    assert list(document(cluster)["http"]["routers"]) == ["app:web"]
    assert "app/bad is left out" in doctor.check_cluster(cluster.state)[0].message


@pytest.mark.parametrize(
    ("label", "value", "words"),
    [
        ("traefik.frontend.rule", "Host:a", "no such field"),
        ("traefik.http.routers.a.priority", "high", "whole number"),
        ("traefik.http.routers.a.tls", "yes", "true or false"),
        ("traefik.http.routers.a", "x", "which has fields"),
        ("traefik.http.routers.a.rule.x", "x", "takes a value"),
        ("traefik.http.routers.a.tls.domains.main", "x", "no such field"),
        ("traefik.http.middlewares.a.retry.initialinterval", "soon", "a time"),
        ("traefik.http.services.a.loadbalancer.server.port", "70000", "needs a port"),
        ("traefik.http.middlewares.a.plugin" + ".x" * 50, "1", "too many parts"),
    ],
)
def test_wrong_labels_are_named(label, value, words):
    with pytest.raises(Invalid, match=words):
        traefik.routes_of(routed({label: value}))


def test_a_wrong_label_is_warned_of_with_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (warning,) = warnings("services:\n  web:\n    image: x\n    labels: [traefik.http.routers.a.rul=x]\n")
    assert "compose.yaml:4" in warning and "traefik.http.routers.a.rul has 'rul'" in warning


def test_prometheus_hears_of_running_tasks_that_ask_for_it():
    cluster = Networked(1)
    labels = {"prometheus.io/scrape": "true", "prometheus.io/port": "9100", "prometheus.io/path": "/m"}
    cluster.submit(routed(labels, health=CHECKED, image="slow"), routed({}, "quiet"))
    cluster.advance(5)
    (task,), (group,) = cluster.tasks("web"), discovery.for_prometheus(cluster.state, via_nodes=False)
    assert group["targets"] == [f"{task.status.ip}:9100"]
    assert group["labels"].items() >= {"app": "app", "slot": "1", "__metrics_path__": "/m"}.items()
    assert group["labels"]["__meta_orlop_label_prometheus_io_port"] == "9100"


def every_label(fields, path):
    values = {"text": "x", "flag": "true", "number": "80", "time": "1m30s", "many": "a,b", "free": "a"}
    if isinstance(fields, list):
        yield from every_label(fields[0], f"{path}[0]")
    elif isinstance(fields, str):
        yield path, values[fields]
    for name, kind in fields.items() if isinstance(fields, dict) else ():
        yield from [(path, "true")] if name == "?" else every_label(kind, f"{path}.{name.replace('*', 'x')}")


@pytest.mark.slow
def test_a_real_traefik_takes_every_field(tmp_path):
    """All in one document, and each switch by itself. It would reject the whole for any one of them."""
    labels = dict(every_label(traefik.FIELDS, "traefik"))
    switches = {k: v for k, v in labels.items() if any(other.startswith(f"{k}.") for other in labels)}
    cluster = Networked(1)
    cluster.up(routed(labels, replicas=0), app="all")
    cluster.up(routed(switches | {"traefik.tcp.routers.x.rule": "HostSNI(`*`)"}, replicas=0), app="switches")
    cluster.up(
        routed({"traefik.udp.routers.x.entrypoints": ""}, replicas=0, ports=(Port(53, protocol="udp"),))
    )
    assert discovery.for_traefik(cluster.state, via_nodes=False).problems == {}
    body, port = json.dumps(document(cluster)).encode(), free_port()

    class Provider(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with HTTPServer(("127.0.0.1", 0), Provider) as provider:
        threading.Thread(target=provider.serve_forever).start()
        flags = f"""
            --api.insecure --global.checknewversion=false --log.nocolor
            --entrypoints.traefik.address=127.0.0.1:{port} --entrypoints.web.address=127.0.0.1:{free_port()}
            --providers.http.endpoint=http://127.0.0.1:{provider.server_port}
            --providers.http.pollinterval=100ms --providers.providersthrottleduration=10ms"""
        with subprocess.Popen([tool("traefik"), *flags.split()], cwd=tmp_path) as process:
            try:
                address = f"127.0.0.1:{port}"
                taken = json.loads(until(lambda: get(address, "/api/http/middlewares/all:x@http"), "it", 20))
                router = json.loads(get(address, "/api/http/routers/switches:x@http"))
            finally:
                process.kill()
                provider.shutdown()
    assert taken["basicAuth"]["users"] == ["a", "b"] and taken["retry"]["initialInterval"] == "1m30s"
    assert "tls" in router
