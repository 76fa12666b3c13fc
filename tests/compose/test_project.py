"""Which files, variables, name and services make up a project."""

from pathlib import Path

import pytest

from orlop.compose import load_project
from tests.compose.support import load, one_service, problems, translated, write

PLAIN = one_service("user: ${WHO:-nobody}")
PROFILES = """
    services:
      web: {image: x, depends_on: {debug: {condition: service_started, required: false}}}
      debug: {image: x, profiles: [dev]}
      seed: {image: x, profiles: [data, dev2]}
"""


def user(project):
    return project.config()["services"]["web"]["user"]


def test_the_file_is_found_from_a_folder_below(folder, monkeypatch):
    write(folder, {"docker-compose.yml": PLAIN, ".env": "WHO=sam", "src/empty": ""})
    monkeypatch.chdir("src")
    project = load_project(environ={})
    assert (project.name, project.directory, user(project)) == ("shop", folder, "sam")


def test_no_file(folder):
    assert problems(load_project, environ={}) == [
        f"there is no compose.yaml or docker-compose.yml in {folder} or above it. Name a file with -f."
    ]


def test_a_current_folder_that_was_removed(folder):
    folder.rmdir()
    assert "no longer exists" in problems(load_project, environ={})[0]


def test_the_override_is_used_only_when_no_file_is_named():
    assert user(load(PLAIN, {"compose.override.yaml": "services: {web: {user: dev}}"})) == "dev"
    assert user(load_project([Path("compose.yaml")], environ={})) == "nobody"


def test_a_second_candidate_draws_a_warning():
    [warning] = load(PLAIN, {"docker-compose.yml": ""}).warnings
    assert str(warning) == "docker-compose.yml: is ignored, since compose.yaml is there too"


def test_paths_start_from_the_first_file_or_the_given_folder(folder):
    write(folder, {"a/one.yaml": PLAIN, "b/two.yaml": "services: {web: {build: ./src}}"})
    files = [Path("a/one.yaml"), Path("b/two.yaml")]
    for directory, context in ((None, "a/src"), (Path("b"), "b/src")):
        config = load_project(files, directory=directory, environ={}).config()
        assert config["services"]["web"]["build"]["context"] == str(folder / context)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "dotenv"),
        ({"environ": {"WHO": "shell"}}, "shell"),
        ({"env_files": [Path("a.env"), Path("b.env")]}, "b"),
        ({"environ": {"COMPOSE_ENV_FILES": "b.env,a.env"}}, "a"),
        ({"environ": {"COMPOSE_DISABLE_ENV_FILE": "1"}}, "nobody"),
    ],
)
def test_where_variables_come_from(flags, expected):
    assert user(load(PLAIN, {".env": "WHO=dotenv", "a.env": "WHO=a", "b.env": "WHO=b"}, **flags)) == expected


def test_a_missing_env_file():
    assert problems(load, PLAIN, env_files=[Path("prod.env")]) == ["prod.env does not exist"]


def test_a_virtual_environment_named_dot_env_is_passed_over():
    assert user(load(PLAIN, {".env/pyvenv.cfg": ""})) == "nobody"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"name": "flag", "environ": {"COMPOSE_PROJECT_NAME": "variable"}}, "flag"),
        ({"environ": {"COMPOSE_PROJECT_NAME": "variable"}}, "variable"),
        ({}, "myshop"),
    ],
)
def test_the_name(flags, name):
    project = load(one_service("user: $COMPOSE_PROJECT_NAME") + "name: _My Shop", **flags)
    assert project.name == user(project) == name


def test_a_given_name_is_not_mended():
    assert "'My Shop' is not a valid name" in problems(load, PLAIN, name="My Shop")[0]


@pytest.mark.parametrize(
    ("flags", "active"),
    [
        ({}, ["web"]),
        ({"profiles": ["dev"], "environ": {"COMPOSE_PROFILES": "data"}}, ["web", "debug"]),
        ({"environ": {"COMPOSE_PROFILES": "data"}}, ["web", "seed"]),
        ({"profiles": ["*"]}, ["web", "debug", "seed"]),
        ({"services": ["seed"]}, ["web", "seed"]),
    ],
)
def test_profiles(flags, active):
    assert list(load(PROFILES, **flags).config()["services"]) == active


def test_inactive_services_are_kept_and_not_waited_for():
    deployment = translated(PROFILES).deployment
    assert (deployment.keep, deployment.app.services[0].depends_on) == (("debug", "seed"), ())


def test_a_required_dependency_must_be_active():
    [problem] = problems(load, PROFILES.replace("false", "true"))
    assert "compose.yaml:2:" in problem and "--profile dev" in problem


def test_a_named_service_must_exist():
    assert problems(load, PROFILES, services=["sead"]) == ["there is no service 'sead'. Did you mean 'seed'?"]


def test_services_that_extend_one_base_do_not_share_what_is_added_later():
    text = """
        services:
          base: {image: x, environment: {A: 1}, depends_on: [db]}
          one: {extends: base, env_file: one.env, links: [other]}
          db: {image: x}
          other: {image: x}
    """
    services = load(text, {"one.env": "B=2"}).config()["services"]
    assert (services["one"]["environment"], list(services["one"]["depends_on"])) == (
        {"A": "1", "B": "2"},
        ["db", "other"],
    )
    assert (services["base"]["environment"], list(services["base"]["depends_on"])) == ({"A": "1"}, ["db"])
