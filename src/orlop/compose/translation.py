"""A loaded project to the deployment that the server takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orlop.compose import networking, policies, storage, support
from orlop.compose.build import Build, build_of
from orlop.compose.extension import extension_of
from orlop.compose.guest import warn_about_user_data
from orlop.compose.problems import Problem, Report, quote
from orlop.compose.project import Project
from orlop.compose.task import durations, task_of
from orlop.compose.tree import Map
from orlop.model.limits import MAX_REPLICAS
from orlop.model.spec import AppSpec, Dependency, Deployment, Mode, ServiceSpec
from orlop.model.validation import check_autoscale

_CONDITIONS: dict[str, Any] = {
    "service_started": "started",
    "service_healthy": "healthy",
    "service_completed_successfully": "completed",
}


@dataclass(frozen=True)
class Translation:
    deployment: Deployment = field(repr=False)
    builds: dict[str, Build]  # By service.
    warnings: tuple[Problem, ...] = ()  # Besides the project's own.
    directory: Path = Path()  # What the sources of project mounts are relative to.


def translate(project: Project, *, local: bool) -> Translation:
    """Raises `ComposeError` for what cannot be scheduled. `local`: the nodes see the project's folder.

    Built images, shipped folders and registry logins are the caller's to add.
    """
    report = Report()
    services = project.model.map("services")
    if not services:
        hint = "Choose a profile with --profile." if project.inactive else ""
        raise report.fatal(services.place, "there is no service to deploy", hint)
    support.warn_about_file(project.model, report)
    aliases = networking.link_aliases(services)
    awaited = {
        name
        for service in services.values()
        for name, dependency in service.map("depends_on").items()
        if _CONDITIONS[dependency["condition"]] == "completed"
    }
    specs = {
        name: _service(name, project, aliases.get(name, []), name in awaited, local, report)
        for name in sorted(services)
    }
    _check_health_is_known(services, specs, report)
    for name, spec in specs.items():
        support.warn_about_routes(services[name], spec, report)
    builds = {
        name: build_of(services[name], project.model, report)
        for name, spec in specs.items()
        if services[name].get("build") and spec.task.driver == "docker"
    }
    _check_bases_are_built(services, builds, report)
    used = {file.content for spec in specs.values() for file in spec.task.files}
    contents = storage.contents(used, project.model, report)
    for name, spec in specs.items():
        if spec.task.guest:
            warn_about_user_data(spec.task, extension_of(services[name]), contents, report)
    report.raise_errors()
    app = AppSpec(project.name, storage.join_written_folders(tuple(specs.values()), project.directory))
    return Translation(
        Deployment(app, contents, keep=project.inactive), builds, report.warnings, project.directory
    )


def _service(
    name: str, project: Project, aliases: list[str], awaited: bool, local: bool, report: Report
) -> ServiceSpec:
    services = project.model["services"]
    service = services[name]
    deploy, extension = service.map("deploy"), extension_of(service)
    support.warn_about_service(service, report)
    if "provider" in service:
        report.error(service.at("provider"), "Orlop runs no providers", "Give the service an image instead.")
    mode = _mode(deploy, extension, report)
    update, rollback = policies.update_policies(deploy, report)
    spec = ServiceSpec(
        name=name,
        task=task_of(service, extension, project, aliases, local, report),
        mode=mode,
        replicas=_replicas(service, mode, report),
        restart=policies.restart_policy(service, is_job=mode.is_job, is_awaited=awaited, report=report),
        update=update,
        rollback=rollback,
        placement=policies.placement(name, service, extension, project, report),
        depends_on=tuple(
            Dependency(other, _CONDITIONS[dependency["condition"]], **dependency.pick("required restart"))
            for other, dependency in sorted(service.map("depends_on").items())
            if other in services
        ),
        endpoint_mode=policies.choice(deploy, "endpoint_mode", ("vip", "dnsrr"), report),
        schedule=policies.schedule(extension, report),
        autoscale=policies.autoscale(extension, report),
        **deploy.pick("labels"),
        **extension.pick("never_twice max_concurrent"),
        **durations(extension, report, time_limit_s="time_limit"),
    )
    if spec.autoscale:
        with report.catching(extension.at("autoscale")):
            check_autoscale(spec)
    return spec


def _mode(deploy: Map, extension: Map, report: Report) -> Mode:
    mode = Mode(policies.choice(deploy, "mode", tuple(mode.value for mode in Mode), report))
    if "schedule" in extension:
        return Mode.GLOBAL_JOB if mode.is_global else Mode.REPLICATED_JOB
    if extension.get("max_concurrent") and not mode.is_job:
        report.error(extension.at("max_concurrent"), "is only for jobs", "Set deploy.mode to replicated-job.")
    return mode


def _replicas(service: Map, mode: Mode, report: Report) -> int:
    owner, key = (service, "scale") if "scale" in service else (service.map("deploy"), "replicas")
    replicas: int = owner.get(key, 1)
    if replicas > MAX_REPLICAS:
        report.error(owner.at(key), f"{replicas:,} replicas are more than the limit of {MAX_REPLICAS:,}")
    elif mode.is_global and key in owner:
        report.error(owner.at(key), "a global service has one task on each node", "Remove this, or the mode.")
    return replicas


def _check_bases_are_built(services: Map, builds: dict[str, Build], report: Report) -> None:
    """The engine would look for one that is not in a registry, and might find a stranger's image."""
    for name, build in builds.items():
        for key, base in build.bases.items():
            if base not in builds:
                at = services[name].map("build", "additional_contexts").at(key)
                hint = (
                    "It is not a container." if base in services else "Activate its profile with --profile."
                )
                report.error(at, f"the service {quote(base)} will not be built", hint)


def _check_health_is_known(services: Map, specs: dict[str, ServiceSpec], report: Report) -> None:
    for name, spec in specs.items():
        for dependency in spec.depends_on:
            task = specs[dependency.service].task
            unchecked = task.health.kind == "none" or (
                task.health.kind == "image" and task.driver == "process"
            )
            if dependency.condition == "healthy" and dependency.required and unchecked:
                at = services[name]["depends_on"].at(dependency.service)
                message = f"{quote(dependency.service)} has no health check to wait for"
                report.error(at, message, "Give it one, or wait for service_started.")
