"""Chromium, against a real cluster of three nodes. An error in a page fails its test."""

import http.server
import shutil
import signal
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from orlop.client import AppSpec, Client, Deployment, ServiceSpec, TaskSpec
from orlop.client.transport import Transport
from orlop.model.node import NodeFacts
from orlop.model.views import JoinRequest
from orlop.pki.tokens import hash_secret, new_secret
from tests.local.harness import Local, free_port, sleeper
from tests.support import missing, until

pytestmark = pytest.mark.browser

# Chromium would otherwise call its makers as it starts.
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1300, "height": 900}, reduced_motion="reduce") as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
        yield page
        assert not faults


@pytest.fixture
def admin(cluster):
    client = Client(token=(cluster.home / "local/server/admin.token").read_text())
    yield client
    for node in client.nodes():
        client.change_node(node.name, availability="active")
    for app in {service.app for service in client.services()}:
        client.remove(app)
    until(lambda: not client.services(), "the apps to go")


def visit(page, client, path=""):
    page.goto(f"{client.url}/#sign-in={client.sign_in_code()}")
    expect(page.get_by_role("heading", name="Map")).to_be_visible()
    page.goto(f"{client.url}/#/{path}")


def deploy(client, app, replicas=1, cpu=0.1, command=("sleep", "600")):
    task = TaskSpec(driver="process", command=command, reservations={"cpu": cpu})
    client.deploy(Deployment(AppSpec(app, (ServiceSpec("web", task, replicas=replicas),))))


def confirm(page, verb):
    page.get_by_role("dialog").get_by_role("button", name=verb).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_the_link_from_orlop_ui_signs_in_once_and_signing_out_ends_the_session(cluster, admin, page):
    link = cluster.orlop("ui", "--no-open").stdout.strip()
    page.goto(link)
    expect(page.locator(".node-card")).to_have_count(3)
    assert "sign-in" not in page.url and not page.context.cookies()
    page.reload()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in to Orlop")).to_be_visible()
    assert not [token for token in admin.tokens() if token.note == "dashboard"]
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("has been used")


def test_a_pasted_token_is_not_kept_and_buttons_follow_the_role(admin, page):
    deploy(admin, "theirs")
    admin.create_user("ann", role="deployer")
    token = admin.create_token("ann")
    deploy(admin, "hers")
    admin.give_app("hers", "ann")
    page.goto(f"{admin.url}/#/apps/hers/web")
    for text in ("nonsense", token):
        page.get_by_label("Token").fill(text)
        page.keyboard.press("Enter")
        expect(page.get_by_text("not an Orlop token" if text != token else "deployer")).to_be_visible()
    assert token[:46] not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    expect(page.get_by_role("button", name="Scale")).to_be_visible()
    for path, title in (("apps/theirs/web", "web"), ("nodes/node1", "node1")):
        page.goto(f"{admin.url}/#/{path}")
        expect(page).to_have_title(f"{path.partition('/')[2]} · Orlop")
        expect(page.get_by_role("heading", name=title)).to_be_visible()
        assert page.locator(".page-head button").count() == 0

    admin.revoke_token(next(one.id for one in admin.tokens() if one.user == "ann" and not one.note))
    expect(page.get_by_role("alert")).to_have_text("Your session has ended.")


def test_a_rollout_is_shown_as_it_goes_and_can_be_scaled_and_rolled_back(cluster, admin, page):
    gate = cluster.folder / "gate"
    cluster.up("shop", web=sleeper(3))
    visit(page, admin, "apps/shop/web")
    bar, state = page.get_by_role("progressbar"), page.locator(".page-head .badge")
    expect(bar).to_have_attribute("aria-valuetext", "3 ready")

    check = {
        "test": ["CMD", "test", "-e", str(gate)],
        "interval": "200ms",
        "start_period": "10m",
        "start_interval": "200ms",
    }
    cluster.up("shop", "--timeout", "0", check=1, web=sleeper(3, healthcheck=check))
    expect(state).to_have_text("updating")
    expect(page.get_by_role("row").filter(has_text="starting")).to_have_count(1)
    expect(page.get_by_text("on an earlier revision")).to_be_visible()
    gate.touch()
    expect(state).to_have_text("ready")
    expect(page.get_by_text("Revision 2 · replicated")).to_be_visible()

    page.get_by_role("button", name="Scale").click()
    page.get_by_role("spinbutton").fill("100001")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("100,000")
    page.get_by_role("spinbutton").fill("2")
    confirm(page, "Scale")
    expect(bar).to_have_attribute("aria-valuetext", "2 ready")

    assert admin.service("shop", "web").spec["task"]["health"]
    page.get_by_role("button", name="Roll back to revision 1").click()
    confirm(page, "Roll back")
    assert not admin.service("shop", "web").spec["task"]["health"]
    expect(page.get_by_text("Revision 3 · replicated")).to_be_visible()


def test_waiting_work_gives_its_reason_until_it_fits(admin, page):
    visit(page, admin, "waiting")
    expect(page.get_by_text("Nothing is waiting.")).to_be_visible()
    deploy(admin, "big", 4, cpu=1.5)
    expect(page.get_by_text("3 nodes short of cpu")).to_be_visible()
    expect(page.get_by_text("1.5 asked, 0.5 free")).to_be_visible()
    expect(page.get_by_role("link", name="Waiting")).to_have_text("Waiting1")
    admin.scale("big", {"web": 3})
    expect(page.get_by_text("Nothing is waiting.")).to_be_visible()


def test_a_node_is_found_and_drained_by_keyboard_alone(admin, page):
    deploy(admin, "shop", 3)
    visit(page, admin)
    expect(page.locator(".block:not(.hollow)")).to_have_count(3)
    page.keyboard.press("/")
    expect(page.get_by_role("combobox", name="Jump")).to_be_focused()
    page.keyboard.type("node2\n")
    expect(page.get_by_role("heading", name="node2")).to_be_focused()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="Drain node2")).to_be_visible()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_text("Drained.", exact=True)).to_be_visible()
    assert [task.node != "node2" for task in admin.tasks("shop") if task.state == "running"] == [True] * 3
    page.keyboard.type("gm")
    expect(page.locator(".node-card.draining")).to_contain_text("node2")


def test_logs_come_as_they_are_written_and_users_text_stays_text(cluster, admin, page):
    gate = cluster.folder / "speak"
    script = f"echo '{MARKUP}'; until [ -e {gate} ]; do sleep 0.1; done; echo later >&2; exec sleep 600"
    deploy(admin, "talk", command=("sh", "-c", script))
    admin.change_node("node1", labels={"zone": MARKUP})
    visit(page, admin, "logs?app=talk")
    expect(page.locator(".log .text")).to_have_text([MARKUP])
    gate.touch()
    expect(page.locator(".log .stderr .text")).to_have_text("later")
    for path in ("", "nodes", "nodes/node1", "apps/" + MARKUP.replace("/", "%2F")):
        page.goto(f"{admin.url}/#/{path}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0
    admin.change_node("node1", labels={"zone": None})
    # Should a later page try to parse a string, the browser refuses.
    other = page.context.new_page()
    other.goto(admin.url)
    assert other.evaluate("try { document.body.innerHTML = '<b>'; } catch (e) { e.name }") == "TypeError"


def test_the_autoscalers_purchase_shows_with_its_price(cluster, admin, page):
    kind = "{name: big, resources: {cpu: 4}, price: 0.25}"
    settings = f"{{provider: local, wait_time: 0s, idle_time: 1s, types: [{kind}]}}"
    cluster.orlop("pool", "create", "burst", "--scaling", cluster.write("burst.yaml", settings))
    visit(page, admin, "autoscaler")
    expect(page.get_by_role("img", name="Machines: 0 now")).to_be_visible()
    deploy(admin, "heavy", cpu=3)
    expect(page.get_by_role("row").filter(has_text="buying")).to_contain_text("heavy/web")
    expect(page.get_by_role("img", name="Price an hour: 0.25 now")).to_be_visible()
    admin.remove("heavy")
    expect(page.get_by_role("img", name="Machines: 0 now, and at most 1")).to_be_visible(timeout=120_000)


def test_a_request_that_is_never_answered_is_given_up_on(admin, page):
    visit(page, admin)
    page.evaluate("() => { AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 2000); }")
    page.route("**/v1/costs", lambda route: None)
    page.goto(f"{admin.url}/#/autoscaler")
    expect(page.locator("main > .empty")).to_contain_text("cannot be reached")


def test_it_follows_the_systems_theme_unless_told_otherwise(admin, page):
    visit(page, admin)
    light, dark = "rgb(245, 246, 248)", "rgb(14, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Theme: light")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", light)


class OtherApp(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<title>Another app</title><body></body>")


def test_an_app_on_another_port_can_neither_act_as_the_user_nor_frame_the_page(admin, page):
    visit(page, admin)
    other = page.context.new_page()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OtherApp) as neighbour:
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        other.goto(f"http://127.0.0.1:{neighbour.server_port}/")
        neighbour.shutdown()
    options = "{method: 'POST', mode: 'no-cors', credentials: 'include'}"
    with other.expect_response("**/v1/pools/forged") as answer:
        other.evaluate(f"fetch('{admin.url}/v1/pools/forged', {options}).catch(() => 0)")
    assert answer.value.status == 401 and other.evaluate("localStorage.length") == 0
    with other.expect_console_message(lambda said: "frame-ancestors" in said.text):
        other.evaluate(
            f"document.body.append(Object.assign(document.createElement('iframe'), {{src: '{admin.url}'}}))"
        )


def test_a_cluster_with_tls_is_reached_through_the_tunnel_and_its_many_nodes_are_cells(page):
    with Local() as local:
        folder, port = local.folder / "server", free_port()
        server = local.popen("server", "--dir", folder, "--listen", f"127.0.0.1:{port}", "--tls")
        with server, ExitStack() as stack:
            stack.callback(server.terminate)
            assert "listening" in server.stderr.readline()
            joining = Transport("", (folder / "join.token").read_text(), 60)
            for number in range(40):
                request = JoinRequest(
                    f"n{number}", hash_secret(new_secret()), NodeFacts(resources={"cpu": 4})
                )
                joining.write("POST", "/v1/join", dict, request)
            ui = stack.enter_context(
                local.popen("ui", "--no-open", env={"ORLOP_TOKEN": (folder / "admin.token").read_text()})
            )
            stack.callback(ui.send_signal, signal.SIGINT)

            page.goto(ui.stdout.readline().strip())
            page.get_by_role("application").focus()
            page.keyboard.press("End")
            page.keyboard.press("ArrowLeft")
            expect(page.locator(".tip")).to_contain_text("n38")
            page.keyboard.press("Enter")
            expect(page.get_by_role("heading", name="n38")).to_be_visible()
            server.terminate()
            expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        assert ui.returncode == 0
