"""Checks on what is submitted. The API is open to more than our own loader, so none is left to it."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter

from orlop.model.constraints import STRATEGIES, parse_constraint
from orlop.model.errors import Invalid
from orlop.model.guest_rules import check_guest_service
from orlop.model.limits import MAX_CONTENT_BYTES, MAX_REPLICAS, MAX_SERVICES
from orlop.model.spec import Deployment, ServiceSpec, TaskSpec

DRIVERS = ("docker", "process", "vm")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_MAX_AMOUNT = 2**52
_MAX_DURATION_S = 10 * 365 * 86400


def suggestion(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else ""


def check_name(kind: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Invalid(
            f"{name[:140]!r} cannot be the name of {kind}",
            "Use up to 128 letters, digits, dots, hyphens and underscores, and begin with a letter or digit.",
        )


def check_digest(digest: str) -> None:
    if not _DIGEST.fullmatch(digest):
        raise Invalid(f"{digest[:80]!r} is not a SHA-256 digest")


def check_amounts(what: str, amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        if not name:
            raise Invalid(f"{what} is for a resource with no name")
        if not 0 <= amount <= _MAX_AMOUNT:  # Also catches NaN.
            raise Invalid(f"{what} of {name} is {amount}", "An amount must be finite and not negative.")


def check_strategy(strategy: str) -> None:
    if strategy not in STRATEGIES:
        hint = suggestion(strategy, STRATEGIES) or f"Choose from {', '.join(STRATEGIES)}."
        raise Invalid(f"{strategy!r} is not a strategy", hint)


def check_replicas(count: int) -> None:
    if not 0 <= count <= MAX_REPLICAS:
        raise Invalid(f"{count} replicas are asked for", f"A service may have 0 to {MAX_REPLICAS:,}.")


def check_deployment(deployment: Deployment) -> None:
    app = deployment.app
    check_name("an app", app.name)
    if not 0 < len(app.services) <= MAX_SERVICES:
        raise Invalid(f"the app has {len(app.services)} services", f"It may have 1 to {MAX_SERVICES:,}.")
    if len({spec.name for spec in app.services}) < len(app.services):
        raise Invalid("two services have the same name")
    for name, content in deployment.contents.items():
        if len(content) > MAX_CONTENT_BYTES:
            raise Invalid(f"{name} has {len(content):,} bytes", "A secret or config may have up to 1 MiB.")
    for spec in app.services:
        check_name("a service", spec.name)
        try:
            _check_service(spec)
            check_guest_service(spec)
            _check_task(spec.task, deployment.contents)
        except Invalid as error:
            raise Invalid(f"service {spec.name}: {error.message}", error.hint) from error
    _check_order(app.services)


def _check_service(spec: ServiceSpec) -> None:
    check_replicas(spec.replicas)
    if spec.placement.strategy:
        check_strategy(spec.placement.strategy)
    for constraint in spec.placement.constraints:
        parse_constraint(constraint)
    check_autoscale(spec)
    if spec.schedule and not spec.mode.is_job:
        raise Invalid("only a job can have a schedule")
    if spec.placement.gang and (spec.mode.is_global or spec.max_concurrent):
        raise Invalid("a gang starts all at once, so it cannot be global or have max_concurrent")
    numbers = {
        "time_limit": spec.time_limit_s,
        "max_concurrent": spec.max_concurrent,
        "max_replicas_per_node": spec.placement.max_per_node,
        "stop_grace_period": spec.task.stop_grace_s,
        "restart delay": spec.restart.delay_s,
        "restart window": spec.restart.window_s,
        "max_attempts": spec.restart.max_attempts,
        "health interval": spec.task.health.interval_s,
        "health timeout": spec.task.health.timeout_s,
        "health retries": spec.task.health.retries,
        "health start_period": spec.task.health.start_period_s,
        "health start_interval": spec.task.health.start_interval_s,
    }
    for name, policy in (("update", spec.update), ("rollback", spec.rollback)):
        numbers |= {
            f"{name} parallelism": policy.parallelism,
            f"{name} delay": policy.delay_s,
            f"{name} monitor": policy.monitor_s,
            f"{name} max_failure_ratio": policy.max_failure_ratio,
        }
    for name, number in numbers.items():
        if number is not None and not 0 <= number <= _MAX_DURATION_S:
            raise Invalid(f"{name} is {number}, which is out of range")


def check_autoscale(spec: ServiceSpec) -> None:
    rule = spec.autoscale
    if rule is None:
        return
    check_replicas(rule.max_replicas)
    if spec.mode.is_global or spec.mode.is_job or spec.task.driver == "vm":
        raise Invalid("only a replicated service of containers or processes can autoscale")
    if not 1 <= rule.min_replicas <= rule.max_replicas:
        raise Invalid(f"autoscale's min, {rule.min_replicas}, must be from 1 to its max, {rule.max_replicas}")
    if not rule.targets or rule.targets.keys() - {"cpu", "memory"}:
        raise Invalid("autoscale needs a target for cpu, memory or both", "Such as cpu: 70%.")
    if not 0 <= rule.window_s <= 86_400:
        raise Invalid("autoscale's window is at most a day")
    for name, target in rule.targets.items():
        if not 0.01 <= target <= 100:
            raise Invalid(f"autoscale's {name} is {target:.0%}, and must be from 1% to 10000%")
        if not spec.task.allotted(name):
            hint = "Set one under deploy.resources."
            raise Invalid(
                f"autoscale's {name} is a share of a reservation or limit, and it has neither", hint
            )


def _check_task(task: TaskSpec, contents: Mapping[str, bytes]) -> None:
    if task.driver not in DRIVERS:
        raise Invalid(f"{task.driver!r} is not a driver", f"Choose from {', '.join(DRIVERS)}.")
    if task.driver == "docker" and not task.image:
        raise Invalid("it has no image")
    if task.driver == "process" and not (task.command or task.entrypoint):
        raise Invalid("a process needs a command")
    check_amounts("the reservation", task.reservations)
    check_amounts("the limit", {"cpu": task.limits.cpu, "memory": task.limits.memory_bytes})
    for port in task.ports:
        if not (0 < port.target < 65536 and 0 <= port.published < 65536 and 0 <= port.published_end < 65536):
            raise Invalid(f"port {port.published}:{port.target} is out of range")
        if port.balanced and port.protocol == "sctp":
            raise Invalid(f"SCTP port {port.published} cannot be balanced", "Give it `mode: host`.")
    for blob in task.blobs:
        check_digest(blob)
    for mount in task.mounts:
        if mount.kind == "project" and not (mount.blob or mount.local_path):
            raise Invalid(f"the project's {mount.source} was not shipped")
    for file in task.files:
        if file.content not in contents:
            raise Invalid(f"the content of {file.name} was not sent")


def _check_order(services: tuple[ServiceSpec, ...]) -> None:
    """A gang starts as one, so a dependency within it, or out of it and back, could never be met."""
    if not any(spec.depends_on for spec in services):
        return
    unit = {spec.name: f"gang {spec.placement.gang}" for spec in services if spec.placement.gang}
    order = TopologicalSorter[str]()
    for spec in services:
        order.add(unit.get(spec.name, spec.name), *(unit.get(d.service, d.service) for d in spec.depends_on))
    try:
        order.prepare()
    except CycleError as error:
        raise Invalid(f"these wait for each other: {' -> '.join(error.args[1])}") from None
