"""Projects in scratch folders, and Docker Compose as the oracle for how they read."""

import json
import shutil
import subprocess
from pathlib import Path
from textwrap import dedent

import pytest

from orlop.compose import ComposeError, load_project, translate
from tests.support import missing

ENVIRON = {"HOME": "/home/someone"}
EVERY_KEY = Path(__file__).parent / "every-key"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())


def load(text, files=None, environ=None, **flags):
    """Loads `text` as the compose.yaml of the current folder."""
    write(Path(), {"compose.yaml": text, **(files or {})})
    return load_project(environ=ENVIRON | (environ or {}), **flags)


def translated(text, files=None, local=False, **flags):
    return translate(load(text, files, **flags), local=local)


def specs(text, files=None, **flags):
    return {spec.name: spec for spec in translated(text, files, **flags).deployment.app.services}


def one_service(keys):
    """A file whose service `web` has these keys, from line 4 on."""
    return "services:\n  web:\n    image: nginx\n" + "".join(
        f"    {line}\n" for line in dedent(keys).strip().split("\n")
    )


def web(keys, rest="", files=None, **flags):
    """The spec of that service. `rest` ends the file."""
    return specs(one_service(keys) + dedent(rest), files, **flags)["web"]


def warnings(text, files=None):
    project = load(text, files)
    return [str(warning) for warning in (*project.warnings, *translate(project, local=False).warnings)]


def problems(function, *args, **kwargs):
    with pytest.raises(ComposeError) as caught:
        function(*args, **kwargs)
    return [str(problem) for problem in caught.value.problems]


def oracle(arguments=()):
    """What Docker Compose makes of the current folder, or None if it refuses it."""
    program = shutil.which("docker-compose", path=Path(__file__).parents[2] / ".tools/compose/bin")
    program = program or shutil.which("docker-compose") or missing("docker-compose")
    command = [program, *arguments, "config", "--format", "json"]
    result = subprocess.run(command, env=ENVIRON, capture_output=True, check=False)
    return None if result.returncode else json.loads(result.stdout)
