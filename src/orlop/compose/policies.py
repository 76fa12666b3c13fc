"""When and where a service's tasks run: restarts, updates, placement and schedules."""

import re
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from orlop.compose.consistency import no_such_service
from orlop.compose.implied import companions
from orlop.compose.problems import Report, not_one_of, quote, suggest
from orlop.compose.project import Project
from orlop.compose.task import durations
from orlop.compose.tree import Map
from orlop.model.constraints import STRATEGIES, parse_constraint
from orlop.model.errors import Invalid
from orlop.model.spec import Autoscale, PlacementSpec, RestartPolicy, Schedule, UpdatePolicy

_JOB_RETRIES = 3
_CONDITIONS = {
    "no": "no",
    "none": "no",
    "on-failure": "on-failure",
    "any": "any",
    "always": "any",
    "unless-stopped": "any",
}
_CRON_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def choice(owner: Map, key: str, choices: tuple[str, ...], report: Report) -> Any:
    """The value of a key that Compose does not check. The first choice is the default."""
    value = owner.get(key) or choices[0]
    if value in choices:
        return value
    error = not_one_of(value, choices)
    report.error(owner.at(key), error.message, error.hint)
    return choices[0]


def restart_policy(service: Map, *, is_job: bool, is_awaited: bool, report: Report) -> RestartPolicy:
    policy = RestartPolicy("on-failure", max_attempts=_JOB_RETRIES) if is_job else RestartPolicy()
    if is_awaited and not is_job:
        policy = RestartPolicy("no")
    at = service.at("restart")
    if service.get("restart"):
        with report.catching(at):
            policy = _short_restart(service["restart"])
    declared = service.map("deploy", "restart_policy")
    if declared.get("condition"):
        at = declared.at("condition")
        condition: Any = _CONDITIONS[choice(declared, "condition", tuple(_CONDITIONS), report)]
        policy = RestartPolicy(condition)
    if "max_attempts" in declared:
        policy = replace(policy, max_attempts=declared["max_attempts"] or None)  # To Swarm, 0 is no limit.
    if policy.condition == "any" and (is_job or is_awaited):
        report.warn(at, "is taken as on-failure, since the service is meant to finish")
        policy = replace(policy, condition="on-failure")
    return replace(policy, **durations(declared, report, delay_s="delay", window_s="window"))


def _short_restart(text: str) -> RestartPolicy:
    if match := re.fullmatch(r"on-failure:(\d{1,9})", text):
        return RestartPolicy("on-failure", max_attempts=int(match[1]) or None)
    if text not in _CONDITIONS:
        raise not_one_of(text, ("no", "always", "unless-stopped", "on-failure", "on-failure:3"))
    condition: Any = _CONDITIONS[text]
    return RestartPolicy(condition)


def update_policies(deploy: Map, report: Report) -> tuple[UpdatePolicy, UpdatePolicy]:
    """For updates, and for rolling them back."""
    update = _update_policy(
        UpdatePolicy(), deploy.map("update_config"), ("pause", "continue", "rollback"), report
    )
    defaults = UpdatePolicy(parallelism=update.parallelism, order=update.order)
    config = deploy.map("rollback_config")
    if config.get("failure_action") == "rollback":
        # Files often give both configs one anchor.
        report.warn(config.at("failure_action"), "a rollback that fails is paused, and not rolled back")
        config = config.clone()
        del config["failure_action"]
    return update, _update_policy(defaults, config, ("pause", "continue"), report)


def _update_policy(
    defaults: UpdatePolicy, config: Map, actions: tuple[str, ...], report: Report
) -> UpdatePolicy:
    if not 0 <= config.get("max_failure_ratio", 0) <= 1:
        report.error(config.at("max_failure_ratio"), f"{config['max_failure_ratio']} is not from 0 to 1")
    return replace(
        defaults,
        failure_action=choice(config, "failure_action", actions, report),
        **config.pick("parallelism max_failure_ratio order"),
        **durations(config, report, delay_s="delay", monitor_s="monitor"),
    )


def placement(name: str, service: Map, extension: Map, project: Project, report: Report) -> PlacementSpec:
    declared = service.map("deploy", "placement")
    constraints = [*declared.seq("constraints").placed(), *extension.seq("constraints").placed()]
    for constraint, at in constraints:
        with report.catching(at):
            parse_constraint(constraint)
    _check_neighbours(extension, project, report)
    spread = [
        *(preference.get("spread", "") for preference in declared.seq("preferences")),
        *extension.seq("spread"),
    ]
    affinity = [*extension.seq("affinity"), *(other for other, _, _ in companions(service))]
    gang = extension.get("gang") or ""
    return PlacementSpec(
        strategy=choice(extension, "strategy", tuple(STRATEGIES), report) if "strategy" in extension else "",
        constraints=tuple(dict.fromkeys(constraint for constraint, _ in constraints)),
        spread=tuple(
            dict.fromkeys(key.removeprefix("node.labels.") for key in spread if key not in ("", "auto"))
        ),
        infer_domains="auto" in extension.seq("spread"),
        affinity=tuple(dict.fromkeys(affinity)),
        gang=name if gang is True else gang,
        **declared.pick(max_per_node="max_replicas_per_node"),
        **extension.pick("pools nodes target target_fallback anti_affinity priority preemptible"),
    )


def _check_neighbours(extension: Map, project: Project, report: Report) -> None:
    services = project.model.map("services")
    for key in ("affinity", "anti_affinity"):
        for other, at in extension.seq(key).placed():
            if "/" not in other and other not in services and other not in project.inactive:
                no_such_service(other, at, services, report)
            if key == "anti_affinity" and other in extension.seq("affinity"):
                report.error(at, f"{quote(other)} is under affinity too")
    if extension.get("target_fallback") and not extension.get("target"):
        report.error(extension.at("target_fallback"), "needs a 'target'")


def schedule(extension: Map, report: Report) -> Schedule | None:
    if "schedule" not in extension:
        return None
    declared = extension["schedule"]
    cron = _CRON_WORDS.get(declared["cron"].lower(), declared["cron"])
    with report.catching(declared.at("cron")):
        _check_cron(cron)
    with report.catching(declared.at("time_zone")):
        _check_time_zone(declared.get("time_zone", "UTC"))
    return Schedule(cron, **declared.pick("time_zone overlap"))


def autoscale(extension: Map, report: Report) -> Autoscale | None:
    if "max" not in (declared := extension.map("autoscale")):
        return None
    return Autoscale(
        targets={name: declared[name] / 100 for name in ("cpu", "memory") if name in declared},
        **declared.pick(max_replicas="max", min_replicas="min"),
        **durations(declared, report, window_s="window"),
    )


def _check_cron(cron: str) -> None:
    from cronsim import CronSim, CronSimError  # Few files have a schedule, and every `up` loads this module.

    hint = "Give minute, hour, day, month and weekday, such as '30 2 * * *', or a word such as @daily."
    try:
        first = next(CronSim(cron, datetime.now(UTC)), None)
    except (CronSimError, ValueError) as error:
        raise Invalid(f"{quote(cron)} is not a schedule: {str(error).lower()}", hint) from error
    if first is None:
        raise Invalid(f"{quote(cron)} never comes", hint)


def _check_time_zone(name: str) -> None:
    import zoneinfo

    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        hint = suggest(name, zoneinfo.available_timezones(), "Write it like Europe/Paris.")
        raise Invalid(f"{quote(name)} is not a time zone", hint) from error
