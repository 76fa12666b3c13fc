"""What `up` gathers on the user's machine: logins, project folders and the order of builds."""

import base64
import json
import os
from types import SimpleNamespace

import pytest

from orlop.cli import building, shipping
from orlop.cli.building import build_order
from orlop.cli.logins import find_logins
from orlop.cli.preparing import narrowed
from orlop.client import AppSpec, Dependency, Deployment, File, Invalid, Mount, RegistryLogin
from orlop.compose import Build, Translation
from tests.control.harness import service


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "absent"))
    return tmp_path / "config.json"


def auth(text):
    return {"auth": base64.b64encode(text.encode()).decode()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_logins_of_the_projects_registries_are_taken(docker_config, encoding):
    auths = {
        "https://index.docker.io/v1/": auth("hub:a:b"),
        "one.test": auth("me:é"),
        "two.test": auth("x:y"),
    }
    docker_config.write_text(json.dumps({"auths": auths}), encoding)
    assert find_logins(["redis", "one.test/web:1", "three.test/web"]) == {
        "redis": RegistryLogin("hub", "a:b"),
        "one.test/web:1": RegistryLogin("me", "é"),
    }


def test_a_credential_helper_is_asked(docker_config, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-test"
    helper.write_text("""#!/bin/sh\nprintf '{"Username": "<token>", "Secret": "for %s"}' "$(cat)"\n""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    docker_config.write_text(json.dumps({"credHelpers": {"one.test": "test"}}))
    assert find_logins(["one.test/web"]) == {"one.test/web": RegistryLogin(identity_token="for one.test")}


@pytest.mark.parametrize("text", ["{", "[1]", '{"auths": 1}', '{"credsStore": "not-installed"}'])
def test_logins_that_cannot_be_read_are_a_warning(docker_config, capsys, text):
    docker_config.write_text(text)
    assert find_logins(["redis"]) == {}
    assert "left out" in capsys.readouterr().err


def blob_of(project, **fields):
    spec = service("web", mounts=(Mount("project", "/www", "site"),), files=fields.pop("files", ()))
    (shipped,) = shipping.with_shipped_files(None, Deployment(AppSpec("app", (spec,)), **fields), project)
    return shipped.task.mounts[0].blob


@pytest.fixture
def page(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/page").write_text("s3cret")
    return tmp_path / "site/page"


def test_a_fresh_clone_ships_the_same_bytes_and_a_change_does_not(tmp_path, page):
    first = blob_of(tmp_path)
    os.utime(page, (1, 1))
    assert blob_of(tmp_path) == first
    page.chmod(0o755)
    assert blob_of(tmp_path) != first


def test_a_folder_past_the_limit_is_refused_unread(tmp_path, page):
    os.truncate(page, 2**40)
    with pytest.raises(Invalid, match="site has more than 100 MiB"):
        blob_of(tmp_path)


def test_a_link_to_itself_ships_as_a_missing_folder_does(tmp_path):
    missing = blob_of(tmp_path)
    (tmp_path / "site").symlink_to("site")
    assert blob_of(tmp_path) == missing


def test_shipping_a_secrets_own_file_draws_a_warning(tmp_path, page, capsys):
    blob_of(tmp_path, files=(File("key", "/key", "key", secret=True),), contents={"key": b"s3cret"})
    warning = capsys.readouterr().err
    assert "holds the secret key" in warning and "s3cret" not in warning


def test_an_image_is_built_after_those_that_it_may_be_built_on():
    specs = service("web", depends_on=(Dependency("base"),)), service("tools"), service("base")
    builds = {
        "web": Build("."),
        "tools": Build(".", additional_contexts={"x": "service:web"}),
        "base": Build("."),
    }
    assert build_order(specs, builds) == ["base", "web", "tools"]
    builds["web"] = Build(".", additional_contexts={"x": "service:tools"})
    with pytest.raises(Invalid, match="cycle"):
        build_order(specs, builds)


def test_one_service_is_built_on_its_own_bases_which_no_node_gets(monkeypatch):
    builds = {
        "web": Build(".", additional_contexts={"x": "service:tools"}),
        "tools": Build(".", additional_contexts={"x": "service:base"}),
        "base": Build("."),
        "other": Build("."),
    }
    whole = Translation(Deployment(AppSpec("app", tuple(map(service, builds)))), builds)
    part = narrowed(whole, ["web"], with_dependencies=True)
    built, delivered = [], []
    monkeypatch.setattr(building, "_build", lambda name, *_: built.append(name) or name)
    monkeypatch.setattr(building, "_on_this_engine", lambda image_id, _: delivered.append(image_id) or {})
    client = SimpleNamespace(cluster=lambda: SimpleNamespace(local=True))
    building.with_built_images(client, "app", part.deployment.app.services, part.builds, upload=True)
    assert (built, delivered) == (["base", "tools", "web"], ["web"])
