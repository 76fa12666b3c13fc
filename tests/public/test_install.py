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


def test_the_readmes_first_command_and_then_a_wheel_and_a_git_url(clone, environment, tmp_path):
    """One environment serves all three, since installing the dependencies is most of the cost."""
    command = re.search(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
    assert answer_at_the_end_of(run("sh", "-ec", command, cwd=clone)).startswith("Hello from replica")

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", clone)
    shutil.copytree(clone / "examples/hello", tmp_path / "hello")
    venv = clone / ".venv"
    for source in (*(tmp_path / "dist").glob("*.whl"), f"git+{clone.as_uri()}"):
        run(venv / "bin/orlop", "local", "stop")
        shutil.rmtree(tmp_path / "home")
        run(venv / "bin/pip", "uninstall", "--yes", "orlop")
        assert not list(venv.glob("lib/*/site-packages/orlop"))
        run(venv / "bin/pip", "install", source)
        output = run(venv / "bin/orlop", "up", cwd=tmp_path / "hello")
        assert answer_at_the_end_of(output).startswith("Hello from replica")
        for name in ("py.typed", "server/dashboard/static/main.js", "simulation/report.html.jinja"):
            assert list(venv.glob(f"lib/*/site-packages/orlop/{name}"))
