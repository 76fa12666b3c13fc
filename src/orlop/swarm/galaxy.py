"""Galaxy's containers_conf.yml, or one entry of it, as our settings."""

import logging
import os
from pathlib import Path
from typing import Any

from msgspec import field

from orlop.model.errors import Invalid
from orlop.model.scaling import Group, Scaling, check_scaling
from orlop.model.settings_file import Document
from orlop.model.spec import Spec
from orlop.model.validation import suggestion
from orlop.swarm.settings import DEFAULT_LOG_FORMAT, Settings

_DEFAULT_ENTRY = "_default_"
_UNLIMITED = 2**53  # Galaxy's own way to say so is sys.maxsize.
_NOTHING = "/bin/true"
# These say how Galaxy makes its services, which remains its business.
_GALAXYS_OWN = {
    *("auto_remove", "command_template", "executable", "ignore_volumes", "image"),
    *("manager_autostart", "memory", "resolve_image_digest"),
}


class _Limit(Spec, frozen=True):
    constraints: tuple[str, ...] = ()
    slots_min_limit: float | None = None
    slots_max_limit: float | None = None
    slots_min_spare: float | None = None
    node_idle_limit_s: float | None = None


class _ManagerConf(Spec, frozen=True):
    service_wait_count_limit: int = 0
    service_wait_time_limit_s: float = 5
    slots_min_limit: float = 0
    slots_max_limit: float = _UNLIMITED
    slots_min_spare: float = 0
    node_idle_limit_s: float = 120
    limits: tuple[_Limit, ...] = ()
    spawn_wait_time_s: float = 30
    spawn_command: str | tuple[str, ...] = _NOTHING
    destroy_command: str | tuple[str, ...] = _NOTHING
    list_command: str | tuple[str, ...] | None = None
    command_failure_command: str | tuple[str, ...] | None = None
    command_retries: int = 0
    command_retry_wait_s: float = 10
    command_timeout_s: float = 600
    terminate_when_idle: bool = True
    pid_file: str = ""
    log_file: str = ""
    log_level: str = "INFO"
    log_format: str = DEFAULT_LOG_FORMAT
    log_environment_variables: tuple[str, ...] = ()


class _Entry(Spec, frozen=True):
    type: str = "docker_swarm"
    managed: bool = True
    host: str | tuple[str, ...] = ()
    force_tlsverify: bool = False
    cpus: float | None = None
    node_prefix: str = ""
    name_prefix: str = "galaxy_"
    service_create_image_constraint: bool = False
    service_create_cpus_constraint: bool = False
    manager_conf: _ManagerConf = field(default_factory=_ManagerConf)


def is_galaxys(document: Document) -> bool:
    return isinstance(document.data, dict) and not {"containers", "manager_conf"}.isdisjoint(document.data)


def from_galaxy_file(document: Document, name: str | None = None) -> Settings:
    key, data = _choose(document, name)
    entry = document.convert({k: v for k, v in data.items() if k not in _GALAXYS_OWN}, _Entry, key)
    conf, warnings = entry.manager_conf, list[str]()
    try:
        _check(entry)
        scaling = _scaling(entry, warnings)
        check_scaling(scaling)
    except Invalid as error:
        raise document.error(key, error.message, error.hint) from None
    if entry.cpus is None:
        warnings.append("cpus is not set, so a slot is one CPU")
    if conf.spawn_command == _NOTHING:
        warnings.append("spawn_command is not set, so no node will be added")
    hosts = (entry.host,) if isinstance(entry.host, str) else entry.host
    return Settings(
        scaling,
        engines=tuple(host if "://" in host else f"tcp://{host}" for host in hosts),
        counted=entry.node_prefix,
        cannot_release="destroy_command is not set" if conf.destroy_command == _NOTHING else "",
        remove_finished=entry.name_prefix,
        terminate_when_idle=conf.terminate_when_idle,
        pid_file=_path(conf.pid_file),
        log_file=_path(conf.log_file),
        log_level=conf.log_level.upper(),
        log_format=conf.log_format,
        log_variables=conf.log_environment_variables,
        warnings=tuple(warnings),
    )


def _choose(document: Document, name: str | None) -> tuple[str, dict[str, Any]]:
    if "containers" not in document.data:
        return "", document.data
    entries = document.convert(document.data["containers"], dict[str, dict[str, Any]], "containers")
    swarms = [key for key, entry in entries.items() if str(entry.get("type")).startswith("docker_swarm")]
    name = name or (swarms[0] if len(swarms) == 1 else _DEFAULT_ENTRY)
    if name not in swarms:
        hint = suggestion(name, swarms) or (
            f"Choose from {', '.join(swarms)} with --swarm." if swarms else ""
        )
        raise document.error("containers", f"there is no entry {name} of the type docker_swarm", hint)
    return f"containers.{name}", entries[name]


def _check(entry: _Entry) -> None:
    conf = entry.manager_conf
    if not entry.type.startswith("docker_swarm"):
        raise Invalid(f"its type is {entry.type}, and not docker_swarm")
    if not entry.managed:
        raise Invalid("managed is false", "Set it to true, and manager_autostart to false.")
    if entry.force_tlsverify and not os.environ.get("DOCKER_TLS_VERIFY"):
        raise Invalid(
            "force_tlsverify is set", "Give the keys with DOCKER_TLS_VERIFY=1 and DOCKER_CERT_PATH."
        )
    is_constrained = entry.service_create_image_constraint or entry.service_create_cpus_constraint
    if is_constrained and (conf.slots_min_limit or conf.slots_min_spare) and not conf.limits:
        raise Invalid(
            "slots are to be kept, but every service will ask for labels that such nodes would not have",
            "Say which labels under limits, or turn the service_create_*_constraint keys off.",
        )
    if conf.log_level.upper() not in logging.getLevelNamesMapping():
        raise Invalid(f"log_level is {conf.log_level!r}", "Use DEBUG, INFO, WARNING or ERROR.")
    try:
        logging.Formatter(conf.log_format).format(logging.makeLogRecord({}))
    except (ValueError, TypeError) as error:
        raise Invalid(f"log_format cannot be used: {error}") from None


def _scaling(entry: _Entry, warnings: list[str]) -> Scaling:
    conf = entry.manager_conf
    commands = ("spawn_command", "destroy_command", "list_command", "command_failure_command")
    settings = {key: getattr(conf, key) for key in (*commands, "command_retries")}
    settings |= {"command_retry_wait": conf.command_retry_wait_s, "command_timeout": conf.command_timeout_s}
    plain = [limit for limit in conf.limits if not limit.constraints]
    return Scaling(
        "command",
        settings,
        slot={"cpu": 1 if entry.cpus is None else entry.cpus},
        wait_count=conf.service_wait_count_limit,
        wait_time_s=conf.service_wait_time_limit_s,
        boot_timeout_s=conf.spawn_wait_time_s,
        groups=tuple(
            Group(e.constraints, **_bounds(conf, e, warnings)) for e in conf.limits if e.constraints
        ),
        label_on_demand=True,
        consolidate=False,
        **_bounds(conf, plain[-1] if plain else _Limit(), warnings),
    )


def _bounds(conf: _ManagerConf, limit: _Limit, warnings: list[str]) -> dict[str, Any]:
    """In Galaxy the maximum wins a conflict, which our own files are refused for."""

    def value(key: str) -> float:
        own: float | None = getattr(limit, key)
        return float(getattr(conf, key)) if own is None else own

    most, whose = value("slots_max_limit"), f" for {', '.join(limit.constraints)}" * bool(limit.constraints)
    for key in ("slots_min_limit", "slots_min_spare"):
        if value(key) > most:
            warnings.append(f"{key}{whose} is above slots_max_limit, so it is taken as {most:g}")
    return {
        "min_slots": min(value("slots_min_limit"), most),
        "spare_slots": min(value("slots_min_spare"), most),
        "max_slots": min(most, _UNLIMITED),
        "idle_time_s": value("node_idle_limit_s"),
    }


def _path(text: str) -> Path | None:
    data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(text.replace("{xdg_data_home}", data_home))).absolute() if text else None
