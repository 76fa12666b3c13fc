"""The spec of a task for `orlop run`: a service's or an image's, with the flags laid over it."""

import dataclasses
import os
import re
import shlex

from msgspec.structs import replace

from orlop.cli.options import resources
from orlop.cli.preparing import narrowed
from orlop.cli.project import ProjectOptions, load, print_warnings
from orlop.client import Client, home
from orlop.compose import Translation, has_project, translate
from orlop.model.errors import Invalid
from orlop.model.spec import (
    AppSpec,
    Deployment,
    HealthCheck,
    Mode,
    PlacementSpec,
    Port,
    RestartPolicy,
    ServiceSpec,
    TaskSpec,
)

_APP = "run"  # For tasks that belong to no project.
_PORT = re.compile(r"(?:(\d{1,5}):)?(\d{1,5})(?:/(tcp|udp))?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Overrides:
    driver: str | None
    time_limit: float | None
    cpus: float | None
    memory: float | None
    gpus: float | None
    resource: tuple[str, ...]
    constraint: tuple[str, ...]
    pool: tuple[str, ...]
    strategy: str | None
    priority: int | None
    publish: tuple[str, ...]
    env: tuple[str, ...]
    user: str | None
    workdir: str | None
    entrypoint: str | None
    hostname: str | None
    dns: tuple[str, ...]


def one_off(project: ProjectOptions, what: str, command: tuple[str, ...], flags: Overrides) -> Translation:
    is_local = home.is_local_meant() or Client().cluster().local
    base = None if flags.driver else _from_service(project, what, is_local)
    if base is None:
        base = _from_image(project.name or _APP, what, command, flags.driver or "docker", is_local)
        command = ()
    (spec,) = base.deployment.app.services
    once = ServiceSpec(
        spec.name,
        _task(spec.task, command, flags),
        Mode.REPLICATED_JOB,
        restart=RestartPolicy("no"),
        placement=_placement(spec.placement, flags),
        labels=spec.labels,
        time_limit_s=flags.time_limit or spec.time_limit_s,
    )
    deployment = replace(base.deployment, app=AppSpec(base.deployment.app.name, (once,)))
    return dataclasses.replace(base, deployment=deployment)


def _from_service(project: ProjectOptions, name: str, is_local: bool) -> Translation | None:
    if re.search("[:/@]", name) or not (project.files or has_project(project.directory)):
        return None
    loaded = load(project, quiet=True)
    if name not in loaded.config()["services"] and name not in loaded.inactive:
        return None
    translation = translate(load(project, [name]), local=is_local)
    print_warnings(translation.warnings)
    return narrowed(translation, [name], with_dependencies=False)


def _from_image(app: str, what: str, command: tuple[str, ...], driver: str, is_local: bool) -> Translation:
    if driver == "process":
        task = TaskSpec(driver, command=(what, *command), working_dir=os.getcwd() if is_local else "")
    else:
        task = TaskSpec(driver, what, command=command or None)
    name = re.sub(r"[^A-Za-z0-9]+", "-", re.split("[:@]", what.rpartition("/")[2])[0]).strip("-") or "task"
    return Translation(Deployment(AppSpec(app, (ServiceSpec(name[:60], task),))), {})


def _task(task: TaskSpec, command: tuple[str, ...], flags: Overrides) -> TaskSpec:
    """As under `docker compose run`, it takes none of the service's ports, names or addresses."""
    variables = dict(
        item.partition("=")[::2] if "=" in item else (item, os.environ.get(item, "")) for item in flags.env
    )
    try:
        entrypoint = task.entrypoint if flags.entrypoint is None else tuple(shlex.split(flags.entrypoint))
    except ValueError as error:
        raise Invalid(f"--entrypoint cannot be split into words: {error}") from error
    return replace(
        task,
        command=command or task.command,
        entrypoint=entrypoint,
        environment=task.environment | variables,
        user=flags.user or task.user,
        working_dir=flags.workdir or task.working_dir,
        hostname=flags.hostname or task.hostname,
        ports=tuple(map(_port, flags.publish)),
        mounts=tuple(m for m in task.mounts if m.source or m.kind != "volume" or task.driver == "docker"),
        scratch_volumes=True,
        networks=tuple(
            replace(n, aliases=(), ipv4_address="", ipv6_address="", mac_address="") for n in task.networks
        ),
        reservations=task.reservations
        | resources(flags.resource, cpu=flags.cpus, memory=flags.memory, gpu=flags.gpus),
        limits=replace(task.limits, memory_bytes=int(flags.memory or task.limits.memory_bytes)),
        health=HealthCheck("none"),
        container=replace(
            task.container, container_name="", mac_address="", dns=flags.dns or task.container.dns
        ),
    )


def _placement(placement: PlacementSpec, flags: Overrides) -> PlacementSpec:
    return replace(
        placement,
        constraints=placement.constraints + flags.constraint,
        pools=flags.pool or placement.pools,
        strategy=flags.strategy or placement.strategy,
        priority=placement.priority if flags.priority is None else flags.priority,
        gang="",
    )


def _port(text: str) -> Port:
    if not (match := _PORT.fullmatch(text)):
        raise Invalid(f"{text!r} is not a port", "Write it like 80, 8080:80 or 53/udp.")
    return Port(
        int(match[2]), int(match[1] or 0), protocol="udp" if match[3] == "udp" else "tcp", mode="host"
    )
