"""`orlop simulate`, as a user runs it."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from orlop.cli.simulate import simulate
from orlop.model.constraints import STRATEGIES
from orlop.model.errors import Invalid
from tests.simulation.support import EXAMPLES

EXAMPLE = ["--nodes", "nodes.yaml", "-f", "compose.yaml", "--trace", "trace.csv", "--faults", "faults.txt"]


@pytest.fixture(autouse=True)
def _among_the_examples(monkeypatch, tmp_path):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setenv("ORLOP_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ORLOP_SERVER", raising=False)
    monkeypatch.delenv("ORLOP_TOKEN", raising=False)


def orlop(*arguments, **variables):
    command = [sys.executable, "-m", "orlop", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def invoke(*arguments):
    result = CliRunner().invoke(simulate, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_one_seed_gives_the_same_output_under_any_hash_seed(tmp_path):
    def outputs(hash_seed):
        path = tmp_path / f"{hash_seed}.html"
        text = orlop("simulate", *EXAMPLE, "--json", "--html", path, PYTHONHASHSEED=hash_seed)
        return text, path.read_text()

    first = outputs("1")
    assert first == outputs("2")
    outcomes = json.loads(first[0])["outcomes"]
    assert [outcome["strategy"] for outcome in outcomes] == list(STRATEGIES)
    assert all(len(outcome["faults"]) == 5 and outcome["moves"] for outcome in outcomes)


def test_the_project_in_this_folder_is_the_work_and_the_table_says_what_waits():
    lines = invoke("--nodes", 2, "--cpus", 12, "--zones", "a,b", "--strategy", "pack,spread").splitlines()
    assert lines[0] == "2 nodes (24 cpu, 64 GiB memory) over 5m"
    assert lines[2].split() == ["PACK", "SPREAD"]
    assert any("in its fullest zone" in line for line in lines)
    assert lines[-1].startswith("spread: ") and " left waiting: " in lines[-1]


def test_the_report_loads_nothing_and_keeps_text_as_text(tmp_path):
    markup, report = "<script>go()</script>", tmp_path / "report.html"
    trace = tmp_path / "<img src=x>.csv"
    trace.write_text(f"cpus,resource.{markup}\n1,1\n99,\n")
    nodes = ["--nodes", 2, "--resource", f"{markup}=2", "--label", f"k={markup}"]
    invoke(*nodes, "--trace", trace, "--fault", f"1m drain k={markup}", "--html", report)
    page = Page(report.read_text())
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert "url(" not in page.text and "@import" not in page.text
    assert all(
        text in page.text for text in (trace.name, f"Reserved {markup}", f"k={markup}", "Left waiting")
    )
    assert page.tags.count("polyline") == 4 * len(STRATEGIES)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "there are no nodes to simulate"),
        (["--nodes", "absent.csv"], "absent.csv: No such file"),
        (["--nodes", "nodes.yaml", "--cpus", "4"], "Say how many with --nodes N"),
        (["--nodes", "2", "--strategy", "pak"], "Did you mean pack"),
        (["--nodes", "2", "--until", "0"], "lasts from a second"),
        (["--nodes", "2", "--fault", "1m kill wbe"], "there is no service wbe"),
        (["--nodes", "2", "--html", "absent/report.html"], "there is no folder absent"),
    ],
)
def test_bad_usage_is_refused(arguments, error):
    with pytest.raises(Invalid, match=error):
        invoke(*arguments)


@pytest.mark.slow
def test_a_live_cluster_is_simulated_and_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "compose.yaml").write_text(
        "name: live\nservices:\n  worker:\n    command: [sleep, '600']\n    x-orlop: {driver: process}\n"
        "    deploy: {replicas: 2, resources: {reservations: {cpus: '0.5'}}}\n"
    )
    orlop("local", "start", "--nodes", 2, "--cpus", 2)
    try:
        orlop("up")
        tasks = orlop("ps", "--json")
        fault = f"1m lose {json.loads(tasks)[0]['node']}"
        copied = json.loads(invoke("--snapshot", "-f", "compose.yaml", "--fault", fault, "--json"))
        (tmp_path / "nodes.json").write_text(orlop("node", "ls", "--json"))
        assert orlop("ps", "--json") == tasks
    finally:
        orlop("local", "stop")
    current = copied["outcomes"][0]
    assert (current["strategy"], current["placed"], current["moves"]) == ("current", 0, 1)
    listed = json.loads(invoke("--nodes", "nodes.json", "--json"))
    assert (listed["resources"], listed["outcomes"][0]["placed"]) == (copied["resources"], 2)
