"""A service that is a virtual machine: `x-orlop.vm`, and what Compose's own keys mean for one."""

import math
import os
import re
from collections.abc import Callable, Mapping

import yaml
from msgspec.structs import replace

from orlop.compose import files, support
from orlop.compose.problems import Place, Report, quote
from orlop.compose.project import Project
from orlop.compose.tree import Map
from orlop.model.container import ContainerOptions
from orlop.model.errors import Invalid
from orlop.model.guest import (
    USER_DATA,
    Asset,
    Guest,
    as_unix_text,
    check_checksum,
    check_guest,
    check_url,
    is_url,
)
from orlop.model.guest_rules import check_disks, check_size
from orlop.model.limits import MAX_NESTING
from orlop.model.spec import File, HealthCheck, Limits, TaskSpec

_USUAL_MEMORY_BYTES = 512 * 2**20
_USUAL_GRACE_S = 60.0  # An operating system takes longer to stop than a program.
_KNOWN_TO_CLOUD_INIT = re.compile(
    rb"#(!|cloud-|include|part-handler|# template:)|content-type:|mime-version:|\x1f\x8b", re.IGNORECASE
)
_ASSETS = ("image", "kernel", "initrd")
_COMMAND_KEYS = ("command", "entrypoint", "post_start", "pre_stop")


def as_guest(task: TaskSpec, service: Map, extension: Map, project: Project, report: Report) -> TaskSpec:
    """`task` is the service as a container would take it."""
    settings = extension.map("vm")
    support.warn_about_guest(service, report)
    _refuse_what_cannot_be(task, service, report)
    image, kernel, initrd = (
        _asset(settings[role], project, report) if role in settings else None for role in _ASSETS
    )
    guest = Guest(image, kernel, initrd, **settings.pick("cmdline", disk_bytes="disk_size"))
    limits = Limits(math.ceil(task.limits.cpu) or 1, task.limits.memory_bytes or _USUAL_MEMORY_BYTES)
    if task.limits.cpu % 1:
        report.warn(
            _size_at(service, "cpus", "cpus"), f"is taken as {limits.cpu}, since a guest has whole cores"
        )
    task = replace(
        task,
        guest=guest,
        image=(guest.image or guest.kernel or Asset("")).shown,
        pull="never",
        limits=replace(limits, cpu=float(limits.cpu)),
        reservations={"cpu": float(limits.cpu), "memory": float(limits.memory_bytes)} | task.reservations,
        files=(*task.files, *_user_data(settings, project.model, report)),
        stop_grace_s=task.stop_grace_s if "stop_grace_period" in service else _USUAL_GRACE_S,
        health=HealthCheck("none") if task.health.kind == "image" else task.health,
        container=ContainerOptions(dns=task.container.dns, expose=task.container.expose),
        user="",
        working_dir="",
        stop_signal="",
    )
    checks: list[tuple[Place, Callable[[], None]]] = [
        (extension.at("vm" if "vm" in extension else "driver"), lambda: check_guest(guest)),
        (service.place, lambda: check_size(task)),
        (service.at("volumes"), lambda: check_disks(task)),
    ]
    for at, check in checks:
        with report.catching(at):
            check()
    return task


def warn_about_user_data(
    task: TaskSpec, extension: Map, contents: Mapping[str, bytes], report: Report
) -> None:
    """cloud-init tells only its own log of these, in a guest that then lets nobody in."""
    given = b"".join(contents.get(file.content, b"") for file in task.files if file.target == USER_DATA)
    data, at = as_unix_text(given).lstrip(), extension.map("vm").at("user_data")
    if data and not _KNOWN_TO_CLOUD_INIT.match(data):
        report.warn(
            at, "cloud-init will ignore it", "Its first line must be #cloud-config, or #! for a script."
        )
    elif data.startswith(b"#cloud-config"):
        try:
            _parse(data)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            report.warn(at, f"is not valid YAML{f', near its line {mark.line + 1}' if mark else ''}")


def _parse(data: bytes) -> None:
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:  # The parser slows down with each level.
            raise yaml.YAMLError


def _refuse_what_cannot_be(task: TaskSpec, service: Map, report: Report) -> None:
    no_commands = "Orlop runs no commands inside a guest"
    for key in filter(service.get, _COMMAND_KEYS):
        report.error(service.at(key), no_commands, "Put them in its cloud-init user data.")
    if task.health.kind == "command":
        report.error(service.at("healthcheck"), no_commands, "Probe a port with x-orlop.healthcheck.")
    if task.network_mode not in ("", "none"):
        report.error(service.at("network_mode"), "a guest has a network of its own, or `none`")
    for port in task.ports:
        if not port.balanced:
            message = f"port {port.target} of a guest can only be published on every node, under one number"
            report.error(
                service.at("ports"), message, f"Write it like 8080:{port.target}, with no `mode: host`."
            )
    for key in ("update_config", "rollback_config"):
        if (policy := service.map("deploy", key)).get("order") == "start-first":
            report.error(policy.at("order"), "a guest must stop first, since its successor takes its address")


def _size_at(service: Map, key: str, older_key: str) -> Place:
    declared = service.map("deploy", "resources", "limits")
    return declared.at(key) if key in declared else service.at(older_key)


def _asset(entry: Map, project: Project, report: Report) -> Asset:
    source, checksum = entry["source"], entry.get("checksum", "").strip().lower()
    with report.catching(entry.at("checksum")):
        if checksum:
            check_checksum(checksum)
    with report.catching(entry.place):
        if is_url(source):
            check_url(source)
            if not checksum:
                raise Invalid("a URL needs a checksum", "Write it like {source: URL, checksum: sha256:HEX}.")
        elif "://" in source or not os.path.isabs(source):
            raise Invalid(f"{quote(source)} is neither a path nor an http or https URL")
        elif not os.path.isfile(source):
            raise Invalid(f"{files.shown(project.directory / source)} is not a file")
        else:
            source = os.path.relpath(source, project.directory)
    return Asset(source, checksum)


def _user_data(settings: Map, model: Map, report: Report) -> list[File]:
    if (name := settings.get("user_data")) is None:
        return []
    sections = [section for section in ("configs", "secrets") if name in model.map(section)]
    if len(sections) == 1:
        return [File(name, USER_DATA, f"{sections[0]}/{name}", secret=sections == ["secrets"])]
    if sections:
        report.error(settings.at("user_data"), f"{quote(name)} is both a config and a secret", "Rename one.")
    else:
        hint = (
            "It names an entry under the top-level `configs` or `secrets`, which gives the file or the text."
        )
        report.error(
            settings.at("user_data"),
            f"there is no config or secret {quote(name)}",
            hint,
        )
    return []
