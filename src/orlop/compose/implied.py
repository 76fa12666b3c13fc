"""What a project means without saying so: names, the default network, dependencies and files of variables."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from orlop.compose.dotenv import read_env_file
from orlop.compose.extension import extension_of
from orlop.compose.problems import Place, Report
from orlop.compose.tree import Map

RESOURCES = ("networks", "volumes", "secrets", "configs")


def companions(service: Map) -> Iterator[tuple[str, str, Place]]:
    """The services whose namespaces or volumes this one joins, each with the key that says so."""
    for key in ("network_mode", "ipc", "pid", "uts"):
        if (service.get(key) or "").startswith("service:"):
            yield service[key].removeprefix("service:"), key, service.at(key)
    for source, at in service.seq("volumes_from").placed():
        if not source.startswith("container:"):
            yield source.partition(":")[0], "volumes_from", at


def references(service: Map) -> Iterator[tuple[str, str, Place]]:
    """The section and name of each top-level definition that a service uses."""
    for section in ("networks", "models"):
        for name in service.map(section):
            yield section, name, service[section].at(name)
    for mount in service.seq("volumes"):
        if mount["type"] == "volume" and mount.get("source"):
            yield "volumes", mount["source"], mount.place
    for section, owner in (("configs", service), ("secrets", service), ("secrets", service.map("build"))):
        for use in owner.seq(section):
            yield section, use["source"], use.place


def complete_service(service: Map, variables: Mapping[str, str], report: Report) -> None:
    if not service.get("networks") and not service.keys() & {"network_mode", "provider"}:
        networks = Map(service.place)
        networks["default"] = None
        service["networks"] = networks
    if build := service.get("build"):
        args = build.map("args")
        for name in [name for name, value in args.items() if value is None]:
            del args[name]
    if "scale" in service and service.get("deploy") is not None:
        service["deploy"].setdefault("replicas", service["scale"])
    for hook in service.seq("pre_start"):
        hook.setdefault("image", service.get("image", ""))
    for link, at in service.seq("links").placed():
        _depend(service, link.partition(":")[0], at, restart=True)
    for name, key, at in companions(service):
        _depend(service, name, at, restart=key != "volumes_from")
    _read_env_files(service, variables, report)
    _read_label_files(service, report)


def _depend(service: Map, name: str, at: Place, *, restart: bool) -> None:
    dependencies = service.setdefault("depends_on", Map(at))
    if name not in dependencies:
        dependency = Map(at)
        dependency.update(condition="service_started", restart=restart, required=True)
        dependencies.put(name, dependency, at)


def _read_env_files(service: Map, variables: Mapping[str, str], report: Report) -> None:
    own = service.map("environment")
    values: dict[str, str] = {}
    for entry in service.pop("env_file", ()):
        if entry["required"] or os.path.exists(entry["path"]):
            outer = {name: value for name, value in own.items() if value is not None} | dict(variables)
            with report.catching(entry.place):
                read_env_file(Path(entry["path"]), values, outer, report, raw="format" in entry)
    _underlay(service, "environment", values)


def _read_label_files(service: Map, report: Report) -> None:
    values: dict[str, str] = {}
    for path, at in service.seq("label_file").placed():
        with report.catching(at):
            read_env_file(Path(path), values, {}, report)
    _underlay(service, "labels", values)


def _underlay(service: Map, key: str, values: Mapping[str, str]) -> None:
    pairs = service[key] = service.map(key)
    for name, value in values.items():
        pairs.setdefault(name, value)


def name_resources(model: Map, project_name: str) -> None:
    """Gives each definition the name that it has on an engine, and drops those that no service uses."""
    model["networks"] = model.map("networks")
    model["networks"].setdefault("default", None)
    used = {reference[:2] for service in model.map("services").values() for reference in references(service)}
    for service in model.map("services").values():
        if name := extension_of(service).map("vm").get("user_data"):
            used |= {("configs", name), ("secrets", name)}
    for section in RESOURCES:
        definitions = model.map(section)
        for key in list(definitions):
            if (section, key) not in used:
                del definitions[key]
                continue
            definition = definitions[key] = definitions.map(key)
            definition.setdefault("name", key if definition.get("external") else f"{project_name}_{key}")
            if section == "networks":
                definition.setdefault("ipam", Map(definition.place))
