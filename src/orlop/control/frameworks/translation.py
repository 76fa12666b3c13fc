"""From a Mesos task to a service's spec. What Orlop would not honour is refused, by name."""

import math

import msgspec
from msgspec.structs import replace

from orlop.control.frameworks.resources import Resources, reservations_of
from orlop.model import mesos
from orlop.model.container import ContainerOptions
from orlop.model.errors import Invalid
from orlop.model.records import Framework, Node
from orlop.model.spec import (
    HealthCheck,
    Limits,
    Mode,
    Mount,
    PlacementSpec,
    Port,
    RestartPolicy,
    ServiceSpec,
    TaskSpec,
)

_SHELL = ("/bin/sh", "-c")
# A process's folder is not known until its node has made it.
_WITH_SANDBOX = (*_SHELL, 'export MESOS_SANDBOX="$ORLOP_ROOT"; exec "$@"', "sh")
_PARAMETERS = {"user": "user", "workdir": "working_dir", "hostname": "hostname"}
_GRACE_S = 3.0
_NEVER = 2**31


def translate(
    name: str, info: mesos.TaskInfo, asked: Resources, framework: Framework, node: Node
) -> ServiceSpec:
    if info.executor is not None:
        raise Invalid("Orlop runs no custom executors", "Give the task a command.")
    if info.command is None:
        raise Invalid("it has neither a command nor an executor")
    if info.command.uris:
        raise Invalid("Orlop fetches no uris", "Put the files in an image, or fetch them in the command.")
    if info.check is not None:
        raise Invalid("Orlop runs no `check`", "It does run a health_check.")
    own = {"MESOS_FRAMEWORK_ID": framework.id, "MESOS_TASK_ID": info.task_id.value, "MESOS_AGENT_ID": node.id}
    task = TaskSpec(
        environment=own | _environment(info.command),
        user=info.command.user,
        ports=tuple(Port(n, n, mode="host") for a, b in asked.port_ranges for n in range(a, b + 1)),
        scratch_volumes=True,
        reservations=reservations_of(asked, node),
        health=_health(info.health_check),
        stop_grace_s=seconds(info.kill_policy.grace_period, _GRACE_S),
    )
    task = _contained(task, info.command, info.container) or _process(task, info.command, framework)
    spec = ServiceSpec(
        name,
        replace(task, limits=_limits(info, task)),
        Mode.REPLICATED_JOB,
        restart=RestartPolicy("no"),
        placement=PlacementSpec(pools=(node.pool,), nodes=(node.id,)),
        labels={label.key: label.value for label in info.labels.labels},
        time_limit_s=seconds(info.max_completion_time, 0),
    )
    if b"\\u0000" in msgspec.json.encode(spec.task).replace(b"\\\\", b""):
        raise Invalid("its command, environment or container has a NUL character")
    return spec


def seconds(duration: mesos.Duration | None, default_s: float) -> float:
    return default_s if duration is None else min(duration.nanoseconds / 1e9, mesos.YEAR_S)


def _argv(command: mesos.Command) -> tuple[str, ...]:
    if not command.value:
        raise Invalid("its command has no value")
    return (*_SHELL, command.value) if command.shell else (command.value, *command.arguments[1:])


def _environment(command: mesos.Command) -> dict[str, str]:
    for variable in command.environment.variables:
        if variable.type == "SECRET":
            raise Invalid(
                f"the variable {variable.name[:100]} is a secret, and Orlop has no Mesos secret store"
            )
        if not variable.name or "=" in variable.name:
            raise Invalid(f"{variable.name[:100]!r} cannot be the name of a variable")
    return {variable.name: variable.value for variable in command.environment.variables}


def _process(task: TaskSpec, command: mesos.Command, framework: Framework) -> TaskSpec:
    return replace(
        task,
        driver="process",
        entrypoint=_WITH_SANDBOX,
        command=_argv(command),
        user=task.user or framework.user,
    )


def _contained(task: TaskSpec, command: mesos.Command, container: mesos.Container | None) -> TaskSpec | None:
    """None if it has no image."""
    if container is None:
        return None
    for name in ("network_infos", "linux_info", "rlimit_info", "tty_info"):
        if getattr(container, name):
            raise Invalid(f"Orlop does not support a container's {name}")
    task = replace(task, hostname=container.hostname, mounts=tuple(map(_mount, container.volumes)))
    if container.type == "DOCKER":
        if container.docker is None:
            raise Invalid("its container is of type DOCKER, and has no `docker`")
        return _docker(task, command, container.docker)
    image = container.mesos.image
    if image is None:
        if task.mounts or task.hostname:
            raise Invalid("a container with volumes or a hostname needs an image")
        return None
    if image.docker is None:
        raise Invalid("Orlop runs only Docker images")
    task = replace(
        task, image=image.docker.name, pull="missing" if image.cached else "always", network_mode="host"
    )
    if command.value or command.shell:
        return replace(task, entrypoint=_argv(command), command=())
    return replace(task, command=command.arguments or None)


def _docker(task: TaskSpec, command: mesos.Command, docker: mesos.Docker) -> TaskSpec:
    if docker.network == "USER" or docker.volume_driver:
        raise Invalid("Orlop supports neither the USER network nor a volume_driver")
    if docker.port_mappings and docker.network != "BRIDGE":
        raise Invalid("port mappings need the BRIDGE network")
    if command.shell:
        task = replace(task, entrypoint=_argv(command), command=())
    else:  # As with Mesos's Docker containerizer, all of it goes to the image's entry point.
        task = replace(task, command=(*filter(None, [command.value]), *command.arguments) or None)
    task = replace(
        task,
        image=docker.image,
        pull="always" if docker.force_pull_image else "missing",
        network_mode={"HOST": "host", "NONE": "none"}.get(docker.network, ""),
        ports=_mapped(task.ports, docker.port_mappings),
        container=ContainerOptions(privileged=docker.privileged),
    )
    for parameter in docker.parameters:
        task = _with_parameter(task, parameter)
    return task


def _mapped(reserved: tuple[Port, ...], mappings: tuple[mesos.PortMapping, ...]) -> tuple[Port, ...]:
    """A reserved port that is mapped to nothing still gets an entry, which is what keeps it from others."""
    numbers = {port.published for port in reserved}
    mapped = []
    for mapping in mappings:
        if mapping.host_port not in numbers:
            raise Invalid(f"it maps the port {mapping.host_port}, which is not among its resources")
        if (protocol := mapping.protocol.lower()) not in ("tcp", "udp"):
            raise Invalid(f"{mapping.protocol!r} is not tcp or udp")
        port = Port(mapping.container_port, mapping.host_port, mode="host")
        mapped.append(replace(port, protocol=protocol))
    taken = {port.published for port in mapped}
    return (*dict.fromkeys(mapped), *(port for port in reserved if port.published not in taken))


def _with_parameter(task: TaskSpec, parameter: mesos.Pair) -> TaskSpec:
    name, _, value = parameter.value.partition("=")
    if parameter.key == "label" and name:
        return replace(task, labels=task.labels | {name: value})
    if parameter.key == "env" and name:
        return replace(task, environment=task.environment | {name: value})
    if parameter.key in _PARAMETERS:
        return replace(task, **{_PARAMETERS[parameter.key]: parameter.value})
    raise Invalid(
        f"Orlop does not support the Docker parameter {parameter.key[:100]}",
        f"It takes label, env, {', '.join(_PARAMETERS)}.",
    )


def _mount(volume: mesos.Volume) -> Mount:
    if volume.image or volume.source or not (volume.host_path[:1] == volume.container_path[:1] == "/"):
        raise Invalid(f"the volume {volume.container_path} is not one absolute path mounted on another")
    return Mount("bind", volume.container_path, volume.host_path, read_only=volume.mode == "RO")


def _limits(info: mesos.TaskInfo, task: TaskSpec) -> Limits:
    """As in Mesos, a container's memory is limited to what it reserves, unless it names a limit."""
    amounts = {"cpus": 0.0, "mem": task.reservations.get("memory", 0) / 2**20 if task.image else 0}
    for name, limit in info.limits.items():
        if name not in amounts or not (0 < limit.value < 2**30 or limit.value == math.inf):
            raise Invalid(f"it cannot have a limit of {limit.value} on {name[:100]}")
        amounts[name] = 0 if limit.value == math.inf else limit.value
    return Limits(amounts["cpus"], int(amounts["mem"] * 2**20))


def _health(check: mesos.HealthCheck | None) -> HealthCheck:
    if check is None:
        return HealthCheck("none")
    if (
        min(check.delay_seconds, check.grace_period_seconds, check.timeout_seconds) < 0
        or check.interval_seconds <= 0
    ):
        raise Invalid("its health check has a time that is out of range")
    timing = HealthCheck(
        interval_s=check.interval_seconds,
        timeout_s=check.timeout_seconds or mesos.YEAR_S,
        retries=check.consecutive_failures or _NEVER,
        start_period_s=min(max(check.delay_seconds, check.grace_period_seconds), mesos.YEAR_S),
        start_interval_s=check.interval_seconds,
    )
    if check.command:
        return replace(timing, kind="command", command=_argv(check.command))
    if check.http and check.http.scheme == "http":
        return replace(timing, kind="http", port=check.http.port, path=check.http.path or "/")
    if check.tcp:
        return replace(timing, kind="tcp", port=check.tcp.port)
    raise Invalid("its health check is not a command, plain HTTP or TCP")
