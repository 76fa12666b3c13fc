"""Installed as users install it, outside the checkout, it runs the example."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.local.harness import get

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with what is in the checkout now, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("src", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--message", "test"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("ORLOP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")
    for name in ("ORLOP_SERVER", "ORLOP_TOKEN", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    yield
    run(sys.executable, "-m", "orlop", "local", "stop")


def answer_at_the_end_of(output):
    return get(output.split()[-1].removeprefix("http://"))


def test_the_readmes_first_command(clone, environment):
    command = re.search(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
    assert answer_at_the_end_of(run("sh", "-ec", command, cwd=clone)).startswith("Hello from replica")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example(clone, environment, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
        (what,) = (tmp_path / "dist").glob("*.whl")
    else:
        what = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(
        sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-compile", what
    )
    shutil.copytree(clone / "examples/hello", tmp_path / "hello")
    output = run(tmp_path / "venv/bin/orlop", "up", cwd=tmp_path / "hello")
    assert answer_at_the_end_of(output).startswith("Hello from replica")
    assert list((tmp_path / "venv").glob("lib/*/site-packages/orlop/py.typed"))
