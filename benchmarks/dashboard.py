"""What the dashboard and the metrics cost the server and the browser, at 5,000 nodes and 100,000 tasks.

The server is real, and so is Chromium. The agents are stand-ins on TLS streams, which run nothing.
"""

import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks._report import Report, options
from orlop.agent.usage import MEASURE_S
from orlop.client import AppSpec, Client, Deployment, ServiceSpec, TaskSpec
from orlop.client.transport import Transport
from orlop.model.spec import PlacementSpec

PAGES = (
    "",
    "apps",
    "apps/app3",
    "apps/app3/s1",
    "nodes",
    "nodes/n7",
    "waiting",
    "logs",
    "autoscaler",
    "events",
)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MOST_STALL_MS = 250
MOST_PAGE_MS = 500


@contextmanager
def cluster(folder: Path, nodes: int) -> Iterator[psutil.Process]:
    def start(*arguments: object) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", *map(str, arguments)]
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        )
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        # The stand-ins share the machine, and their being slow is not what is measured.
        patience = "--suspect-after", 30, "--lost-after", 300
        server = start("orlop", "server", "--dir", folder, "--listen", "127.0.0.1:0", "--tls", *patience)
        while "listening" not in (folder / "log").read_text():
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        crowd = start("benchmarks._mixed_agents", folder / "admin.token", nodes)
        assert crowd.stdout and crowd.stdout.readline(), (folder / "log").read_text()
        yield psutil.Process(server.pid)


def fill(client: Client, tasks: int) -> None:
    """Apps of twenty services of 100 replicas, and one that fits nowhere."""
    chance = random.Random(1)

    def service(name: str, pool: str, replicas: int = 100, **reserved: float) -> ServiceSpec:
        cpu = chance.choice((0.5, 1, 1, 2, 3))
        task = TaskSpec(
            image=f"example/{name}:1", reservations={"cpu": cpu, "memory": cpu * 3 * 2**30} | reserved
        )
        return ServiceSpec(name, task, replicas=replicas, placement=PlacementSpec(pools=(pool,)))

    for number in range(tasks // 2000):
        pool, more = (
            ("gpu", {"gpu": 0.5}) if number % 50 == 1 else ("batch" if number % 4 == 2 else "default", {})
        )
        client.deploy(
            Deployment(AppSpec(f"app{number}", tuple(service(f"s{n}", pool, **more) for n in range(20))))
        )
    client.deploy(Deployment(AppSpec("giant", (service("train", "gpu", 4, gpu=16),))))
    for number in range(3, 40, 6):
        client.change_node(f"n{number}", availability="cordoned")
    while any(s.app != "giant" and not s.pending and not s.settled for s in client.services()):
        time.sleep(2)


def measure_server(token: str, server: psutil.Process, report: Report) -> None:
    http = Transport("", token, 300)

    def get(path: str, **query: str) -> bytes:
        with http.open("GET", path, query, headers={"Accept-Encoding": "identity"}) as answer:
            return answer.read()

    def cost(name: str, path: str, times: int = 1, **query: str) -> None:
        before = sum(server.cpu_times()[:2])
        for _ in range(times):
            get(path, **query)
        report.figure(name, (sum(server.cpu_times()[:2]) - before) * 1000 / times, "ms of CPU")

    report.section("The server, with heartbeats and measurements going on")
    before = server.memory_info().rss
    cost("the first overview ever", "/v1/overview")
    report.figure("memory that it keeps", (server.memory_info().rss - before) / 2**20, "MiB")
    cost("a new page's overview", "/v1/overview", 5)
    with http.open("GET", "/v1/overview", headers={"Accept-Encoding": "gzip"}) as answer:
        report.figure("its size, compressed", len(answer.read()) / 1024, "KiB")
    cost("a poll that finds no change", "/v1/overview", 20, cursor=Client(token=token).overview().cursor)
    cost("summing what tasks use", "/v1/usage")
    cost("a scrape of /metrics, those sums being fresh", "/metrics")


def stalls(token: str) -> dict[float, float]:
    """How often the server's loop has been late by no more than each bound."""
    with Transport("", token, 300).open("GET", "/metrics") as answer:
        found = re.findall(r'orlop_loop_lag_seconds_bucket\{le="(.*?)"\} (\S+)', answer.read().decode())
    return {float(bound): float(count) for bound, count in found}


def measure_browser(client: Client, shots: Path | None, report: Report) -> None:
    report.section("Chromium, by the CPU time of the page's thread")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 900}, ignore_https_errors=True)
        page.set_default_timeout(120_000)
        meter = page.context.new_cdp_session(page)
        meter.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy_ms() -> float:
            metrics = meter.send("Performance.getMetrics")["metrics"]
            return 1000 * next(one["value"] for one in metrics if one["name"] == "TaskDuration")

        page.goto(f"{client.url}/#sign-in={client.sign_in_code()}")
        page.wait_for_selector(".tiles")
        report.figure("signing in, to the first map", busy_ms(), "ms", at_most=2 * MOST_PAGE_MS)
        for path in (*PAGES[1:], PAGES[0]):
            before = busy_ms()
            show(page, path)
            report.figure(f"going to /{path}", busy_ms() - before, "ms", at_most=MOST_PAGE_MS)
            if shots:
                page.screenshot(path=shots / f"{path.replace('/', '-') or 'map'}.png", full_page=not path)
        before, began = busy_ms(), time.monotonic()
        client.restart("app0")
        page.wait_for_timeout(10_000)
        share = (busy_ms() - before) / 10 / (time.monotonic() - began)
        report.figure("the map, during a rollout of 20 services", share, "% of a core", at_most=25)


def show(page: Page, path: str) -> None:
    shown = page.query_selector("main")
    page.evaluate("path => location.hash = '#/' + path", path)
    assert shown
    shown.wait_for_element_state("hidden")
    page.get_by_text("Loading…").first.wait_for(state="detached")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER", help="keep a picture of each page")
    given, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as name, cluster(Path(name), given.nodes) as server:
        token = (Path(name) / "admin.token").read_text()
        client = Client(token=token, timeout_s=300)
        fill(client, 20 * given.nodes)
        time.sleep(MEASURE_S)
        measure_server(token, server, report)
        before = stalls(token)
        measure_browser(client, given.screenshots, report)
        counts = {bound: count - before[bound] for bound, count in stalls(token).items()}
        longest = min(bound for bound, count in counts.items() if count == max(counts.values()))
        report.figure("the server's loop was never later than", longest * 1000, "ms", at_most=MOST_STALL_MS)
    report.finish(given.check)


if __name__ == "__main__":
    main()
