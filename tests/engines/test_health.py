"""Health checks of containers."""

import pytest

from tests.engines.support import WEB, refusal
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]

BRISK = {"interval": "300ms", "retries": 3, "start_period": "30s", "start_interval": "100ms"}
HAS_PAGE = ["CMD", "test", "-f", "/www/index.html"]
SERVES_THEN_IDLES = ["sh", "-c", "httpd -f -h /www; exec sleep 600"]


def checked(kind, lab, web):
    """A service with that kind of check, and a script that makes the check fail."""
    if kind == "image":
        check = {"Test": HAS_PAGE, "Interval": 300_000_000}
        return {"image": lab.push("checked:1", Healthcheck=check, **WEB)}, "rm /www/index.html"
    if kind == "command":
        return {"image": web, "healthcheck": {"test": HAS_PAGE, **BRISK}}, "rm /www/index.html"
    probe = {"http": "/index.html"} if kind == "http" else {"tcp": True}
    service = {"image": web, "command": SERVES_THEN_IDLES, "x-orlop": {"healthcheck": probe | BRISK}}
    return service, "rm /www/index.html" if kind == "http" else "killall httpd"


@pytest.mark.parametrize("kind", ["image", "command", "http", "tcp"])
def test_an_unhealthy_container_is_replaced(app, lab, web, kind):
    service, damage = checked(kind, lab, web)
    app.up({"web": {**service, "ports": ["80"]}})
    task = app.task("web")
    first = app.container(task)
    assert task["health"] == "healthy"

    app.hosts[task["node"]].docker("exec", first, "sh", "-c", damage)

    until(lambda: first not in dict(app.containers(stopped_too=True)).values(), "the container to go")
    until(lambda: [task["health"] for task in app.tasks()] == ["healthy"], "a healthy successor")
    assert app.get(app.task("web")) == "hello\n"
    assert "its health check failed" in app.orlop("events").stdout


def test_a_probe_needs_no_published_port(app, web):
    app.up({"web": {"image": web, "x-orlop": {"healthcheck": {"http": "/", "port": 80}}}})

    assert app.task("web")["health"] == "healthy"


def test_up_fails_with_the_probes_verdict(app, web):
    probe = {"http": "/absent", "interval": "300ms", "retries": 5}
    result = app.up({"web": {"image": web, "ports": ["80"], "x-orlop": {"healthcheck": probe}}}, check=False)

    assert "GET /absent gave 404" in refusal(result)


def test_a_file_can_turn_the_images_check_off(app, lab):
    image = lab.push("ailing:1", Healthcheck={"Test": ["CMD", "false"], "Interval": 100_000_000}, **WEB)
    app.up({"web": {"image": image, "healthcheck": {"disable": True}}})

    assert (app.task("web")["state"], app.task("web")["health"]) == ("running", "")
