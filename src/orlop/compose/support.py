"""The keys that are read but not honoured. None is passed over in silence."""

import re
from collections.abc import Iterator, Mapping

from orlop.compose.problems import Place, Report, quote, suggest
from orlop.compose.tree import Map
from orlop.model import templates, traefik
from orlop.model.errors import Invalid
from orlop.model.spec import ServiceSpec

_WINDOWS = "Only Windows containers have it."
_NO_EFFECT = "It only describes the port."

# From a path of keys to the advice. A path passes through lists, and `*` through every name.
_IGNORED_IN_SERVICE = {
    "attach": "Use `orlop logs` to follow output.",
    "cpu_count": _WINDOWS,
    "cpu_percent": _WINDOWS,
    "credential_spec": _WINDOWS,
    "develop": "Run `orlop up` again after a change.",
    "models": "Run the model as a service, and set its address in `environment`.",
    "networks.*.driver_opts": "",
    "networks.*.gw_priority": "",
    "networks.*.interface_name": "",
    "networks.*.link_local_ips": "",
    "ports.app_protocol": _NO_EFFECT,
    "ports.name": _NO_EFFECT,
    "pre_start": "Make it a service, and depend on it with service_completed_successfully.",
    "pull_refresh_after": "Use `pull_policy: always`.",
    "use_api_socket": "Mount the engine's socket under `volumes`.",
    "volumes.bind.recursive": "",
    "volumes.consistency": "Only Docker Desktop had it.",
    "volumes.image": "",
}
_IGNORED_IN_FILE = {
    "configs.*.labels": "",
    "configs.*.template_driver": "The content is delivered as it is.",
    "networks.*.ipam.config.aux_addresses": "",
    "networks.*.ipam.options": "",
    "secrets.*.driver_opts": "",
    "secrets.*.labels": "",
    "secrets.*.template_driver": "The content is delivered as it is.",
}
_ENGINE_ONLY = """
    annotations blkio_config build cap_add cap_drop cgroup cgroup_parent container_name cpu_period cpu_quota
    cpu_rt_period cpu_rt_runtime cpu_shares cpuset device_cgroup_rules devices dns dns_opt dns_search
    domainname expose external_links extra_hosts group_add hostname image init ipc isolation links
    logging.driver mac_address mem_swappiness memswap_limit network_mode oom_kill_disable oom_score_adj pid
    privileged pull_policy read_only runtime security_opt shm_size stdin_open storage_opt sysctls tmpfs tty
    userns_mode uts volumes_from
"""
_NOT_FOR_GUESTS = """
    annotations blkio_config build cap_add cap_drop cgroup cgroup_parent container_name cpu_period cpu_quota
    cpu_rt_period cpu_rt_runtime cpu_shares cpuset deploy.resources.limits.pids
    deploy.resources.reservations.devices device_cgroup_rules devices dns_opt dns_search domainname
    external_links extra_hosts gpus group_add image init ipc isolation logging mac_address mem_swappiness
    memswap_limit networks.*.ipv4_address networks.*.ipv6_address networks.*.mac_address oom_kill_disable
    oom_score_adj pid pids_limit privileged pull_policy read_only runtime security_opt shm_size stdin_open
    stop_signal storage_opt sysctls tmpfs tty ulimits user userns_mode uts volumes_from working_dir
"""
_PROCESS_LOG_OPTIONS = ("max-size", "max-file")
_TEMPLATE = re.compile(r"\{\{[\s-]*(\.(?:Service|Node|Task)\.[\w.]*)")


def warn_about_file(model: Map, report: Report) -> None:
    _warn_ignored(model, _IGNORED_IN_FILE, report)
    for network in model.map("networks").values():
        if network.get("enable_ipv4") is False:
            report.warn(network.at("enable_ipv4"), "is ignored", "Every network has IPv4.")
        if network.map("ipam").get("driver", "default") != "default":
            report.warn(network["ipam"].at("driver"), "is ignored", "The engine's own is used.")
    for volume in model.map("volumes").values():
        _warn_about_templates(volume["name"], volume.at("name"), report)


def warn_about_service(service: Map, report: Report) -> None:
    _warn_ignored(service, _IGNORED_IN_SERVICE, report)
    for mount in service.seq("volumes"):
        for option in mount["_unknown_options"]:
            report.warn(mount.place, f"the option {quote(option)} is ignored")
    _warn_about_templates(service.get("hostname", ""), service.at("hostname"), report)
    environment = service.map("environment")
    for name, value in environment.items():
        _warn_about_templates(value or "", environment.at(name), report)


def warn_about_routes(service: Map, spec: ServiceSpec, report: Report) -> None:
    try:
        traefik.routes_of(spec)
    except Invalid as error:
        owner = service if service.get("labels") else service.map("deploy")
        report.warn(owner.at("labels"), f"Traefik will not be told of this service: {error.message}")


def warn_about_process(service: Map, report: Report) -> None:
    places = [at for path in _ENGINE_ONLY.split() for at in _find(service, path.split("."))]
    options = service.map("logging", "options")
    places += [options.at(name) for name in options if name not in _PROCESS_LOG_OPTIONS]
    if "networks" in service.places:  # As written, and not just the default network.
        places.append(service.at("networks"))
    for at in places:
        report.warn(at, "is ignored, since the service is a process and not a container")


def warn_about_guest(service: Map, report: Report) -> None:
    for at in (at for path in _NOT_FOR_GUESTS.split() for at in _find(service, path.split("."))):
        report.warn(at, "is ignored, since the service is a guest and not a container")


def _warn_ignored(owner: Map, advice: Mapping[str, str], report: Report) -> None:
    for path, hint in advice.items():
        for at in _find(owner, path.split(".")):
            report.warn(at, "is ignored", hint)


def _find(owner: object, path: list[str]) -> Iterator[Place]:
    if isinstance(owner, list):
        for item in owner:
            yield from _find(item, path)
    elif isinstance(owner, Map):
        for key in owner if path[0] == "*" else owner.keys() & path[:1]:
            if path[1:]:
                yield from _find(owner[key], path[1:])
            else:
                yield owner.at(key)


def _warn_about_templates(text: str, at: Place, report: Report) -> None:
    if "{{" in text:
        for name in _TEMPLATE.findall(templates.expand(text, dict.fromkeys(templates.FIELDS, ""), {})):
            hint = suggest(name, templates.FIELDS, "Only a field on its own, such as {{.Task.Slot}}, is.")
            report.warn(at, f"the template with {quote(name)} is not expanded", hint)
