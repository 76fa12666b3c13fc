"""The manual's commands and code work as they are written, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.local.harness import Local, as_ordinary_user

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S))


def run(local, *command):
    shutil.copytree(ROOT / "examples", local.folder / "examples")
    for folder in (local.folder / "examples").iterdir():
        folder.chmod(0o777)
    done = subprocess.run(
        as_ordinary_user(list(command)),
        env=local.environment,
        cwd=local.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_tutorial():
    with Local() as local:
        output = run(local, "sh", "-ec", blocks("docs/tutorial.md", "sh"))
    assert "5 of 5 replicas ready" in output and len(re.findall(r"^stop +web", output, re.M)) == 3


@pytest.mark.slow
def test_the_simulations():
    with Local() as local:
        assert "Time to recover" in run(local, "sh", "-ec", blocks("docs/simulation.md", "sh"))
        assert "<svg" in (local.folder / "examples/simulation/report.html").read_text()


@pytest.mark.slow
def test_the_clients_example():
    with Local() as local:
        local.orlop("local", "start")
        assert (
            run(local, sys.executable, "-c", blocks("docs/client.md", "python"))
            == "['running', 'running']\n0\n"
        )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
