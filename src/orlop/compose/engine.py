"""The settings that only a container engine understands."""

import json
from pathlib import Path
from typing import Any

from orlop.compose import files, short_forms
from orlop.compose.problems import Report, not_one_of
from orlop.compose.resources import gpu_capabilities, handed_over
from orlop.compose.tree import Map
from orlop.model.container import BlockIo, ContainerOptions, Device
from orlop.model.errors import Invalid

_AS_WRITTEN = """
    annotations cap_add cap_drop cgroup cgroup_parent container_name cpu_period cpu_quota cpu_rt_period
    cpu_rt_runtime cpu_shares cpuset device_cgroup_rules dns dns_opt dns_search domainname external_links
    group_add init ipc isolation mac_address mem_swappiness memswap_limit oom_kill_disable oom_score_adj pid
    privileged read_only runtime shm_size stdin_open storage_opt sysctls tty userns_mode uts
"""


def container_options(service: Map, directory: Path, report: Report) -> ContainerOptions:
    return ContainerOptions(
        blkio_config=_block_io(service["blkio_config"]) if service.get("blkio_config") else None,
        device_requests=handed_over(service),
        devices=tuple(
            Device(**device.pick("source target permissions")) for device in service.seq("devices")
        ),
        expose=_exposed(service, report),
        extra_hosts=extra_hosts(service),
        gpu_capabilities=gpu_capabilities(service),
        security_opt=_security_options(service, directory, report),
        tmpfs=dict(entry.partition(":")[::2] for entry in service.seq("tmpfs")),
        ulimits=ulimits(service),
        volumes_from=tuple(
            source if source.startswith("container:") else f"service:{source}"
            for source in service.seq("volumes_from")
        ),
        **service.map("logging").pick(log_driver="driver", log_options="options"),
        **service.pick(_AS_WRITTEN),
    )


def process_options(service: Map) -> ContainerOptions:
    options = service.map("logging", "options")
    return ContainerOptions(
        device_requests=handed_over(service),
        log_options=options.pick("max-size max-file"),
        ulimits=ulimits(service),
    )


def extra_hosts(owner: Map) -> tuple[str, ...]:
    return tuple(entry.replace("=", ":", 1) for entry in owner.seq("extra_hosts"))


def ulimits(owner: Map) -> dict[str, tuple[int, int]]:
    return {
        name: (limit["soft"], limit["hard"]) if isinstance(limit, Map) else (limit, limit)
        for name, limit in owner.map("ulimits").items()
    }


def _block_io(config: Map) -> BlockIo:
    by_path: dict[str, Any] = {
        key: {device["path"]: device.get("rate", device.get("weight")) for device in devices}
        for key, devices in config.items()
        if key in BlockIo.__struct_fields__ and key != "weight"
    }
    return BlockIo(weight=config.get("weight", 0), **by_path)


def _exposed(service: Map, report: Report) -> tuple[str, ...]:
    exposed: list[str] = []
    for entry, at in service.seq("expose").placed():
        ports, _, protocol = entry.lower().partition("/")
        with report.catching(at):
            if protocol not in ("", *short_forms.PROTOCOLS):
                raise not_one_of(protocol, short_forms.PROTOCOLS)
            numbers = short_forms.port_range(ports)
            report.grow(at, len(numbers))
            exposed += (f"{number}/{protocol or 'tcp'}" for number in numbers)
    return tuple(dict.fromkeys(exposed))


def _security_options(service: Map, directory: Path, report: Report) -> tuple[str, ...]:
    """An engine takes a seccomp profile itself, and not the name of its file."""
    options = []
    for option, at in service.seq("security_opt").placed():
        profile = option[len("seccomp=") :]
        if option.startswith(("seccomp=", "seccomp:")) and profile not in ("unconfined", "builtin"):
            with report.catching(at):
                option = "seccomp=" + _compact_json(directory / profile)
                report.grow(at, 0, len(option))
        options.append(option)
    return tuple(options)


def _compact_json(path: Path) -> str:
    text = files.read_text(path)
    try:
        return json.dumps(json.loads(text), separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{files.shown(path)} is not JSON: {error}") from error
