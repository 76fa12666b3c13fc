import json

import pytest
from click.testing import CliRunner

from orlop.cli.config import config
from tests.compose.support import load, write

TEXT = "version: '3'\nservices: {web: {image: 'nginx:${TAG:-1}'}, debug: {image: x, profiles: [dev]}}"


@pytest.fixture
def run(folder):
    write(
        folder, {"compose.yaml": TEXT, "prod.env": "TAG=2", "other/more.yaml": "services: {web: {build: .}}"}
    )
    return lambda *words, **options: CliRunner().invoke(config, words, catch_exceptions=False, **options)


def test_results_go_to_stdout_and_warnings_to_stderr(run):
    result = run("--format", "json")
    assert json.loads(result.stdout)["services"]["web"]["image"] == "nginx:1"
    assert result.stderr == "warning: compose.yaml:1: version: is obsolete and ignored. Remove it.\n"


def test_the_default_is_yaml_that_loads_again(run):
    printed = run().stdout
    assert printed.startswith("name: shop\nservices:\n")
    assert load(TEXT).config() == load(printed).config()


def test_the_flags_choose_the_project(run, folder):
    words = "-f compose.yaml -f other/more.yaml -p app --env-file prod.env --project-directory other"
    printed = json.loads(run(*words.split(), "--format", "json").stdout)
    web = printed["services"]["web"]
    assert (printed["name"], web["image"], web["build"]["context"]) == (
        "app",
        "nginx:2",
        str(folder / "other"),
    )


def test_services(run):
    assert run("--services", "--profile", "dev").stdout == "web\ndebug\n"


def test_quiet(run):
    result = run("--quiet")
    assert (result.exit_code, result.stdout) == (0, "")


def test_standard_input(run):
    assert run("-f", "-", "--services", input="services: {piped: {image: x}}").stdout == "piped\n"
