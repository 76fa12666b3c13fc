"""Builds images with the user's own `docker` or `podman` command, and gets them to where nodes can have them.

A built image is deployed under a tag made from its id. New content is then a new revision, and a rollback
finds the old content under the old tag.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from orlop.cli import shipping
from orlop.cli.logins import registry_of
from orlop.cli.output import say
from orlop.client import Client
from orlop.compose import Build
from orlop.model.errors import Invalid, NotFound, OrlopError, Unavailable
from orlop.model.spec import ServiceSpec

_KEPT_LOCAL_TAGS = 12  # A little over the revisions that a service keeps.


def with_built_images(
    client: Client, app: str, specs: tuple[ServiceSpec, ...], builds: Mapping[str, Build], *, upload: bool
) -> tuple[ServiceSpec, ...]:
    is_local = client.cluster().local
    names = {
        service: build.image or re.sub(r"[^a-z0-9]+", "-", f"{app}-{service}".lower())
        for service, build in builds.items()
    }
    changes: dict[str, dict[str, Any]] = {}
    for service in build_order(specs, builds):
        build, name = builds[service], names[service]
        say(f"Building {service}")
        image_id = _build(service, build, name, names)
        if all(spec.name != service and spec.task.image != name for spec in specs):
            continue  # It is only built on, so no node needs it.
        if registry_of(name) and not is_local:
            changes[service] = _through_registry(image_id, name, upload)
        elif is_local:
            changes[service] = _on_this_engine(image_id, name)
        else:
            changes[service] = _through_orlop(client, app, service, image_id, name, upload)
    # A service may use, by its name, an image that another builds.
    by_image = {names[service]: change for service, change in changes.items()}
    return tuple(
        replace(spec, task=replace(spec.task, **changes.get(spec.name, by_image.get(spec.task.image, {}))))
        for spec in specs
    )


def build_order(specs: tuple[ServiceSpec, ...], builds: Mapping[str, Build]) -> list[str]:
    """Older files say with `depends_on` that one image is built FROM another, so that is followed too."""
    needed = {service: set(build.bases.values()) for service, build in builds.items()}
    hinted = {spec.name: {dependency.service for dependency in spec.depends_on} for spec in specs}
    for graph in (
        {name: hinted.get(name, set()) | needed.get(name, set()) for name in hinted | needed},
        needed,
    ):
        with suppress(CycleError):
            return [service for service in TopologicalSorter(graph).static_order() if service in builds]
    raise Invalid("the services' `additional_contexts` form a cycle, so none can be built first")


def _repository(name: str) -> str:
    return re.sub(r":[^:/]*$", "", name.partition("@")[0])


def _own_tag(image_id: str, name: str) -> str:
    """`localhost` keeps every engine from looking for it in a registry."""
    return f"localhost/orlop/{re.sub(r'[^a-z0-9]+', '-', _repository(name).lower())}:{image_id[:16]}"


def _through_registry(image_id: str, name: str, upload: bool) -> dict[str, Any]:
    image = f"{_repository(name)}:orlop-{image_id[:16]}"
    if upload:
        _engine("tag", image_id, image)
        say(f"Pushing {name}")
        try:
            _engine("push", image)
            _engine("push", name)
        except OrlopError as error:
            raise OrlopError(
                error.message,
                f"Run `docker login {registry_of(name)}` if it wants a login. "
                "With no registry in `image:`, Orlop carries the image itself.",
            ) from error
        finally:
            with suppress(OrlopError):  # This engine may be a node's too, and have a container of it.
                _engine("rmi", image)
    return {"image": image, "pull": "missing"}


def _on_this_engine(image_id: str, name: str) -> dict[str, Any]:
    image = _own_tag(image_id, name)
    _engine("tag", image_id, image)
    tags = _engine("images", "--format", "{{.Repository}}:{{.Tag}}", _repository(image)).split()
    for old in (
        tag for tag in tags[_KEPT_LOCAL_TAGS:] if tag != image and _repository(tag) == _repository(image)
    ):
        with suppress(OrlopError):  # A container still uses it.
            _engine("rmi", old)
    return {"image": image, "pull": "never"}


def _through_orlop(
    client: Client, app: str, service: str, image_id: str, name: str, upload: bool
) -> dict[str, Any]:
    image = _own_tag(image_id, name)
    blob = ""
    with suppress(NotFound):
        # Saving takes long, and need not give the same bytes twice.
        deployed = client.service(app, service).spec["task"]
        if deployed.get("image") == image and client.has_blob(deployed.get("image_blob") or "0" * 64):
            blob = deployed["image_blob"]
    if upload and not blob:
        _engine("tag", image_id, image)
        with tempfile.TemporaryFile() as file:
            _engine("save", image, output=file)
            blob = shipping.upload(client, file, f"the image of {service}")
        with suppress(OrlopError):  # This engine may be a node's too, and have a container of it.
            _engine("rmi", image)
    return {"image": image, "image_blob": blob, "pull": "never"}


def _build(service: str, build: Build, name: str, names: Mapping[str, str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["--iidfile", f"{scratch}/id", "--tag", name, *_flags(build, Path(scratch), names)]
        # With a default attestation, which holds the time, every build would have a new id.
        environment = os.environ | {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        command = [_program(), "build", *arguments, "--", build.context]
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=environment).returncode:
            raise OrlopError(
                f"the build of {service} failed, and nothing was deployed", "Its output is above."
            )
        return Path(scratch, "id").read_text().strip().removeprefix("sha256:")


def _flags(build: Build, scratch: Path, names: Mapping[str, str]) -> Iterator[str]:
    dockerfile = build.dockerfile
    if build.dockerfile_inline:
        dockerfile = str(scratch / "Dockerfile")
        Path(dockerfile).write_text(build.dockerfile_inline, encoding="utf-8")
    secrets = []
    for number, secret in enumerate(build.secrets):
        path = scratch / f"secret-{number}"
        path.write_bytes(Path(secret.file).read_bytes() if secret.file else secret.value.encode())
        secrets.append(f"id={secret.id},src={path}")
    bases = {key: f"docker-image://{names[service]}" for key, service in build.bases.items()}
    values: dict[str, Any] = {
        "file": [dockerfile],
        "target": [build.target],
        "tag": build.tags,
        "build-arg": [f"{key}={value}" for key, value in build.args.items()],
        "label": [f"{key}={value}" for key, value in build.labels.items()],
        "platform": [",".join(build.platforms)],
        "build-context": [f"{key}={place}" for key, place in (build.additional_contexts | bases).items()],
        "secret": secrets,
        "ssh": [f"{key}={path}" if path else key for key, path in build.ssh.items()],
        "cache-from": build.cache_from,
        "cache-to": build.cache_to,
        "no-cache-filter": build.no_cache_filter,
        "network": [build.network],
        "add-host": build.extra_hosts,
        "isolation": [build.isolation],
        "allow": [*build.entitlements, *(["security.insecure"] if build.privileged else [])],
        "shm-size": [build.shm_size],
        "ulimit": [f"{key}={soft}:{hard}" for key, (soft, hard) in build.ulimits.items()],
        "provenance": [build.provenance],
        "sbom": [build.sbom],
    }
    yield from (f"--{flag}={value}" for flag, given in values.items() for value in given if value)
    yield from (flag for flag, is_set in (("--no-cache", build.no_cache), ("--pull", build.pull)) if is_set)


def _program() -> str:
    if program := shutil.which("docker") or shutil.which("podman"):
        return program
    raise Unavailable(
        "`build:` needs the docker or podman command, and neither is here", "Install one, or use `image:`."
    )


def _engine(*arguments: str, output: IO[bytes] | None = None) -> str:
    done = subprocess.run(
        [_program(), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output or subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    if done.returncode:
        raise OrlopError(
            f"`docker {' '.join(arguments)}` failed: {done.stderr.decode(errors='replace').strip()}"
        )
    return (done.stdout or b"").decode(errors="replace")
