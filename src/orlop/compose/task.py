"""A service's task: all that a running replica embodies."""

import os
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from orlop.compose import engine, files, networking, resources, storage, support
from orlop.compose.guest import as_guest
from orlop.compose.problems import Report, not_one_of, quote
from orlop.compose.project import Project
from orlop.compose.tree import Map
from orlop.model.errors import Invalid
from orlop.model.spec import HealthCheck, Hook, Mount, TaskSpec
from orlop.model.validation import DRIVERS

_HEALTH_TIMES = ("interval", "timeout", "start_period", "start_interval")


def task_of(
    service: Map, extension: Map, project: Project, aliases: list[str], local: bool, report: Report
) -> TaskSpec:
    driver = extension.get("driver", "docker")
    if driver not in DRIVERS:
        error = not_one_of(driver, DRIVERS)
        report.error(extension.at("driver"), error.message, error.hint)
    task = TaskSpec(
        driver=driver,
        environment=_environment(service),
        ports=networking.ports(service, report),
        mounts=tuple(storage.mounts(service, project, local, report)),
        files=storage.delivered_files(service, report),
        reservations=resources.reservations(service, extension, report),
        limits=resources.limits(service, report),
        health=_health(service, extension.map("healthcheck"), report),
        post_start=_hooks(service, "post_start", report),
        pre_stop=_hooks(service, "pre_stop", report),
        **service.pick("command entrypoint labels platform stop_signal user working_dir"),
        **durations(service, report, stop_grace_s="stop_grace_period"),
    )
    if driver == "vm":
        return as_guest(
            _as_container(task, service, project, aliases, report), service, extension, project, report
        )
    if "vm" in extension:
        report.error(extension.at("vm"), "is only for guests", "Add `driver: vm` beside it.")
    for mount in service.seq("volumes"):
        for owner in (mount, project.model.map("volumes", mount.get("source") or "")):
            if "size" in owner.map("x-orlop"):
                report.warn(owner["x-orlop"].at("size"), "is ignored", "Only a guest's disk has a size.")
    if driver == "process":
        return _as_process(task, service, project, local, report)
    return _as_container(task, service, project, aliases, report)


def durations(owner: Map, report: Report, **keys: str) -> dict[str, Any]:
    """As `Map.pick`, for lengths of time."""
    for key in keys.values():
        if owner.get(key, 0) < 0:
            report.error(owner.at(key), "is negative")
    return owner.pick(**keys)


def _as_container(
    task: TaskSpec, service: Map, project: Project, aliases: list[str], report: Report
) -> TaskSpec:
    with report.catching(service.at("networks")):
        mode, networks = networking.attachment(service, project.model, aliases)
        task = replace(task, network_mode=mode, networks=networks)
    return replace(
        task,
        pull=_pull(service, report),
        container=engine.container_options(service, project.directory, report),
        **service.pick("image hostname"),
    )


def _as_process(task: TaskSpec, service: Map, project: Project, local: bool, report: Report) -> TaskSpec:
    support.warn_about_process(service, report)
    if not (task.command or task.entrypoint):
        report.error(service.place, "a process needs a 'command'")
    task = replace(task, container=engine.process_options(service))
    if local:
        return replace(task, working_dir=files.absolute(task.working_dir, project.directory))
    if not task.working_dir or os.path.isabs(task.working_dir):
        return task
    folder = os.path.normpath(task.working_dir)
    # The task's root holds its other mounts too, so the whole project needs a folder of its own there.
    inside = "project" if folder == "." else folder
    if any(Path("/", inside).is_relative_to(mount.target) for mount in task.mounts):
        return replace(task, working_dir=inside)
    if folder.split("/")[0] == ".." or not os.path.isdir(project.directory / folder):
        report.error(service.at("working_dir"), f"{quote(folder)} is not a folder in the project")
    shipped = Mount("project", f"/{inside}", folder, read_only=True)
    return replace(task, working_dir=inside, mounts=(shipped, *task.mounts))


def _environment(owner: Map) -> dict[str, str]:
    return {name: value for name, value in owner.map("environment").items() if value is not None}


def _pull(service: Map, report: Report) -> Literal["missing", "always", "never"]:
    match service.get("pull_policy", "missing"):
        case "missing" | "build":
            return "missing"
        case "never":
            return "never"
        case policy:
            if policy != "always":
                report.warn(service.at("pull_policy"), f"{quote(policy)} is taken as 'always'")
            return "always"


def _hooks(service: Map, key: str, report: Report) -> tuple[Hook, ...]:
    hooks = []
    for hook in service.seq(key):
        if hook["command"]:
            hooks.append(
                Hook(environment=_environment(hook), **hook.pick("command user working_dir privileged"))
            )
        else:
            report.error(hook.at("command"), "is empty")
    return tuple(hooks)


def _health(service: Map, probe: Map, report: Report) -> HealthCheck:
    check = service.map("healthcheck")
    settings: dict[str, Any] = {}
    for owner in (check, probe):
        settings |= durations(owner, report, **{f"{key}_s": key for key in _HEALTH_TIMES}) | owner.pick(
            "retries"
        )
    # As on an engine, zero asks for the default.
    health = HealthCheck(**{name: value for name, value in settings.items() if value})
    if probe:
        if check.get("test") or check.get("disable"):
            report.warn(check.at("test"), "is ignored, since x-orlop.healthcheck takes its place")
        with report.catching(probe.place):
            return _probe(health, probe, service)
    kind, *words = check.get("test") or [""]
    if check.get("disable") or kind == "NONE":
        return HealthCheck("none")
    if not kind:
        return health
    if not any(words):
        report.error(check.at("test"), "has no command")
    command = words if kind == "CMD" else ["/bin/sh", "-c", *words]
    return replace(health, kind="command", command=tuple(command))


def _probe(health: HealthCheck, probe: Map, service: Map) -> HealthCheck:
    tcp = probe.get("tcp")
    if ("http" in probe) == bool(tcp):
        raise Invalid("needs either 'http' or 'tcp'")
    port = tcp if type(tcp) is int else probe.get("port", 0)
    if not port and not service.get("ports"):
        raise Invalid("needs a 'port', since the service has no ports")
    if tcp:
        return replace(health, kind="tcp", port=port)
    if not probe["http"].startswith("/") or probe["http"].split() != [probe["http"]]:
        raise Invalid(
            "'http' must be a path that starts with / and holds no space", "Write it like /healthz."
        )
    return replace(health, kind="http", port=port, path=probe["http"])
