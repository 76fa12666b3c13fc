"""The rules between keys and between services that Compose itself enforces."""

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

from orlop.compose.extension import extension_of
from orlop.compose.implied import references
from orlop.compose.problems import Place, Report, quote, suggest
from orlop.compose.tree import Map

# A key from before `deploy` existed, and the place under `deploy.resources` that says the same.
_TWINS = (
    ("cpus", "limits", "cpus"),
    ("mem_limit", "limits", "memory"),
    ("pids_limit", "limits", "pids"),
    ("mem_reservation", "reservations", "memory"),
)


def check_project(model: Map, inactive: Map, report: Report) -> None:
    services = model.map("services")
    for service in services.values():
        _check_source(service, services, inactive, report)
        _check_references(service, model, report)
        _check_dependencies(service, services, inactive, report)
        _check_twins(service, report)
        _check_targets(service, report)
        if service.get("network_mode") and service.get("networks"):
            report.error(service.at("network_mode"), "cannot be combined with 'networks'")
    _check_container_names(services, report)
    _check_cycles(services, report)


def _check_source(service: Map, services: Map, inactive: Map, report: Report) -> None:
    build, extension = service.map("build"), extension_of(service)
    needs_image = extension.get("driver", "docker") == "docker" and not (service.damaged or extension.damaged)
    if needs_image and not (service.get("image") or build or "provider" in service):
        hint = "Give it one, or run its command as a process with `x-orlop: {driver: process}`."
        report.error(service.place, "has neither 'image' nor 'build'", hint)
    if build.get("platforms") and service.get("platform") not in (None, "", *build["platforms"]):
        report.error(build.at("platforms"), f"lacks the service's platform {quote(service['platform'])}")
    contexts = build.map("additional_contexts")
    for key, context in contexts.items():
        name = context.removeprefix("service:")
        if name != context and "build" not in (services.get(name) or inactive.map(name)):
            report.error(contexts.at(key), f"there is no service {quote(name)} that is built")


def _check_references(service: Map, model: Map, report: Report) -> None:
    for section, name, at in references(service):
        defined = model.map(section)
        if name in defined or defined.damaged or model.damaged or (section, name) == ("networks", "default"):
            continue
        hint = f"Declare it under the top-level `{section}`"
        hint += ", or start a path with ./ to mount a folder." if section == "volumes" else "."
        report.error(at, f"the {section[:-1]} {quote(name)} is not defined", suggest(name, defined, hint))


def _check_dependencies(service: Map, services: Map, inactive: Map, report: Report) -> None:
    dependencies = service.map("depends_on")
    for name, dependency in dependencies.items():
        at = dependencies.at(name)
        if name in inactive:
            if dependency["required"]:
                hint = (
                    f"Activate it with --profile {inactive[name]['profiles'][0]}, or set `required: false`."
                )
                report.error(at, f"the service {quote(name)} is in a profile that is not active", hint)
        elif name not in services and not services.damaged:
            no_such_service(name, at, services, report)


def no_such_service(name: str, at: Place, known: Collection[str], report: Report) -> None:
    report.error(at, f"there is no service {quote(name)}", suggest(name, known))


def _check_twins(service: Map, report: Report) -> None:
    deploy = service.map("deploy")
    for key, group, twin in _TWINS:
        amounts = deploy.map("resources").get(group)
        if service.get(key) and amounts is not None and amounts.get(twin) != service[key]:
            message = f"differs from deploy.resources.{group}.{twin}"
            report.error(service.at(key), message, "Set it in one place, under deploy.")
    if "scale" in service and deploy.get("replicas", service["scale"]) != service["scale"]:
        report.error(service.at("scale"), "differs from deploy.replicas", "Keep one of them.")


def _check_targets(service: Map, report: Report) -> None:
    taken = {mount["target"] for mount in service.seq("volumes")}
    for entry, at in service.seq("tmpfs").placed():
        target = entry.partition(":")[0]
        if target in taken:
            report.error(at, f"something else is mounted at {quote(target)}")
        taken.add(target)


def _check_container_names(services: Map, report: Report) -> None:
    owners: dict[str, str] = {}
    for name, service in services.items():
        if container := service.get("container_name"):
            at = service.at("container_name")
            if owners.setdefault(container, name) != name:
                report.error(at, f"{quote(container)} is taken by the service {quote(owners[container])}")
            if service.get("scale", service.map("deploy").get("replicas", 1)) > 1:
                report.error(at, "several replicas cannot share one name", "Remove it.")


def _check_cycles(services: Map, report: Report) -> None:
    try:
        TopologicalSorter({name: service.map("depends_on") for name, service in services.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        at = services[cycle[0]]["depends_on"].at(cycle[1])
        report.error(at, f"services depend on each other: {' -> '.join(cycle)}")
