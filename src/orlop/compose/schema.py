"""Every key of a Compose file, and the shape of its value."""

import re
from collections.abc import Hashable
from operator import itemgetter

from orlop.compose import entries, short_forms
from orlop.compose.extension import SERVICE_EXTENSION, STORAGE_EXTENSION
from orlop.compose.problems import not_one_of, quote
from orlop.compose.shapes import List, Pairs, Record, Shape, Table, Text, nullable, shown_empty
from orlop.compose.tree import Map
from orlop.compose.values import (
    Boolean,
    Command,
    Duration,
    FileMode,
    HealthTest,
    Integer,
    LocalPath,
    Number,
    Size,
    one_of,
)
from orlop.model.errors import Invalid

_PULL_POLICIES = ("always", "never", "missing", "if_not_present", "build", "refresh", "daily", "weekly")


def _pull_policy(text: str) -> str:
    if text not in _PULL_POLICIES and not re.fullmatch(r"every_(\d+[wdhms])+", text):
        raise not_one_of(text, (*_PULL_POLICIES, "every_12h"))
    return "missing" if text == "if_not_present" else text


def _container_name(text: str) -> str:
    if not re.search(r"[a-zA-Z0-9][a-zA-Z0-9_.-]", text):
        raise Invalid(f"{quote(text)} is not a container's name", "Use two or more letters or digits.")
    return text


def _port_identity(port: Map) -> Hashable:
    return port.get("host_ip", "0.0.0.0"), port.get("published"), port["target"], port["protocol"]


def _before_equals(text: str) -> str:
    return text.partition("=")[0]


TEXT = Text()
LOOSE_TEXT = Text(loose=True)
BOOLEAN = Boolean()
INTEGER = Integer()
COUNT = Integer(0)
TRUNCATED = Integer(truncates=True)
NUMBER = Number()
SIZE = Size()
DURATION = Duration()
PATH = LocalPath()
PATH_OR_URL = LocalPath(or_remote=True)
TEXTS = List(TEXT)
SET = List(TEXT, identity=str)
ONE_OR_SET = List(TEXT, identity=str, single=True)
LABELS = Pairs()
ENVIRONMENT = entries.Environment(bare=None)
OPTIONS = Table(LOOSE_TEXT)
EXTRA_HOSTS = entries.ExtraHosts(TEXT, identity=str, expand=short_forms.extra_host)
ULIMITS = Table(entries.Ulimit())


def _all(shape: Shape, keys: str) -> dict[str, Shape]:
    return dict.fromkeys(keys.split(), shape)


_FILE_USE = {**_all(TEXT, "source target uid gid"), "mode": shown_empty(FileMode())}
_CONFIG_USE = Record(_FILE_USE, required=("source",), short=lambda name: {"source": name})
_SECRET_USE = Record(_FILE_USE, ("source",), short=_CONFIG_USE.short, check=entries.check_secret_use)

BUILD = Record(
    {
        "context": PATH_OR_URL,
        **_all(TEXT, "dockerfile dockerfile_inline target network isolation"),
        **_all(TEXTS, "cache_from cache_to entitlements platforms"),
        **_all(BOOLEAN, "no_cache pull privileged"),
        **_all(LOOSE_TEXT, "provenance sbom"),
        "additional_contexts": Pairs(value=PATH_OR_URL),
        "args": ENVIRONMENT,
        "extra_hosts": EXTRA_HOSTS,
        "labels": LABELS,
        "no_cache_filter": ONE_OR_SET,
        "secrets": List(_CONFIG_USE),
        "shm_size": SIZE,
        "ssh": entries.SshKeys(value=PATH),
        "tags": SET,
        "ulimits": ULIMITS,
    },
    short=lambda context: {"context": context},
    check=entries.check_build,
)

_DEVICE_REQUEST = {
    **_all(SET, "capabilities device_ids"),
    "count": entries.DeviceCount(),
    "driver": TEXT,
    "options": LABELS,
}
_GENERIC_RESOURCE = Record(
    {"discrete_resource_spec": Record({"kind": TEXT, "value": shown_empty(TRUNCATED)})}
)
_MEMORY = Size(text_only=True)
_RESOURCES = Record(
    {
        "limits": Record({"cpus": NUMBER, "memory": _MEMORY, "pids": INTEGER}),
        "reservations": Record(
            {
                "cpus": NUMBER,
                "memory": _MEMORY,
                "devices": List(
                    Record(_DEVICE_REQUEST, ("capabilities",), check=entries.check_device_request)
                ),
                "generic_resources": List(_GENERIC_RESOURCE),
            }
        ),
    }
)
_UPDATE = Record(
    {
        "parallelism": shown_empty(COUNT),
        **_all(DURATION, "delay monitor"),
        "failure_action": TEXT,
        "max_failure_ratio": NUMBER,
        "order": one_of("start-first", "stop-first"),
    }
)
_DEPLOY = Record(
    {
        **_all(TEXT, "mode endpoint_mode"),
        "replicas": shown_empty(COUNT),
        "labels": LABELS,
        **_all(_UPDATE, "update_config rollback_config"),
        "resources": _RESOURCES,
        "restart_policy": Record(
            {
                "condition": TEXT,
                "max_attempts": shown_empty(COUNT),
                **_all(shown_empty(DURATION), "delay window"),
            }
        ),
        "placement": Record(
            {
                "constraints": TEXTS,
                "preferences": List(Record({"spread": TEXT})),
                "max_replicas_per_node": COUNT,
            }
        ),
        "x-orlop": SERVICE_EXTENSION,
    },
    defaults={"resources": {}, "placement": {}},
)

_MOUNT = entries.MountEntry(
    {
        "type": one_of("bind", "volume", "tmpfs", "cluster", "npipe", "image"),
        **_all(TEXT, "source target consistency"),
        "read_only": BOOLEAN,
        "bind": entries.BindOptions(
            {
                "propagation": TEXT,
                "create_host_path": BOOLEAN,
                "recursive": one_of("enabled", "disabled", "writable", "readonly"),
                "selinux": one_of("z", "Z"),
            }
        ),
        "volume": Record({"labels": LABELS, "nocopy": BOOLEAN, "subpath": TEXT}),
        "tmpfs": Record({"size": SIZE, "mode": FileMode(shown_in_octal=False)}),
        "image": Record({"subpath": TEXT}),
        "x-orlop": STORAGE_EXTENSION,
    },
    required=("type", "target"),
    check=entries.check_mount,
)
_PORT = Record(
    {
        **_all(TEXT, "name mode protocol app_protocol"),
        "host_ip": Text(short_forms.ip_address),
        "target": Integer(1),
        "published": LOOSE_TEXT,
    },
    required=("target",),
    defaults={"mode": "ingress", "protocol": "tcp"},
)
_ATTACHMENT = Record(
    {
        **_all(TEXT, "interface_name ipv4_address ipv6_address mac_address"),
        **_all(SET, "aliases link_local_ips"),
        **_all(TRUNCATED, "priority gw_priority"),
        "driver_opts": OPTIONS,
    }
)
_DEPENDENCY = Record(
    {
        "condition": one_of("service_started", "service_healthy", "service_completed_successfully"),
        "restart": BOOLEAN,
        "required": shown_empty(BOOLEAN),
    },
    required=("condition",),
    defaults={"required": True},
)
_HOOK_KEYS = {
    "command": Command(),
    **_all(TEXT, "user working_dir"),
    "privileged": BOOLEAN,
    "environment": ENVIRONMENT,
}
_HOOK = entries.Hook(_HOOK_KEYS, required=("command",))
_RATES = List(entries.BlockDevice({"path": shown_empty(TEXT), "rate": shown_empty(SIZE)}, ("path", "rate")))
_WEIGHTS = List(
    entries.BlockDevice({"path": shown_empty(TEXT), "weight": shown_empty(COUNT)}, ("path", "weight"))
)
_WATCH = Record(
    {
        "path": PATH,
        "action": one_of("rebuild", "sync", "restart", "sync+restart", "sync+exec"),
        "target": TEXT,
        **_all(ONE_OR_SET, "ignore include"),
        "exec": _HOOK,
        "initial_sync": BOOLEAN,
    },
    required=("path", "action"),
    defaults={"exec": {}},
    check=entries.check_watch,
)
_ENV_FILE = Record(
    {"path": PATH, "format": one_of("raw"), "required": BOOLEAN},
    required=("path",),
    defaults={"required": True},
    short=lambda path: {"path": path},
)

SERVICE = Record(
    {
        **_all(TEXT, "cgroup_parent cpuset domainname hostname image ipc isolation mac_address network_mode"),
        **_all(
            TEXT, "platform pull_refresh_after restart runtime stop_signal user userns_mode uts working_dir"
        ),
        **_all(BOOLEAN, "oom_kill_disable privileged read_only stdin_open tty use_api_socket"),
        **_all(shown_empty(BOOLEAN), "attach init"),
        **_all(TRUNCATED, "cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares pids_limit"),
        **_all(SIZE, "mem_limit mem_reservation mem_swappiness memswap_limit shm_size"),
        **_all(SET, "cap_add cap_drop device_cgroup_rules dns_opt external_links links profiles"),
        **_all(SET, "security_opt volumes_from"),
        **_all(List(LOOSE_TEXT, identity=str), "expose group_add"),
        **_all(LABELS, "annotations labels sysctls"),
        **_all(Command(), "command entrypoint"),
        **_all(List(_HOOK), "post_start pre_stop"),
        "blkio_config": Record(
            {
                "weight": Integer(0, 65535),
                "weight_device": _WEIGHTS,
                **_all(_RATES, "device_read_bps device_write_bps device_read_iops device_write_iops"),
            }
        ),
        "build": BUILD,
        "cgroup": one_of("host", "private"),
        "configs": List(_CONFIG_USE, identity=lambda use: use.get("target", f"/{use['source']}")),
        "container_name": Text(_container_name),
        "cpu_count": COUNT,
        "cpu_percent": Integer(0, 100),
        "cpus": NUMBER,
        "credential_spec": Record(_all(TEXT, "config file registry")),
        "depends_on": Table(_DEPENDENCY, listed=lambda: {"condition": "service_started", "required": True}),
        "deploy": nullable(_DEPLOY),
        "develop": nullable(Record({"watch": List(_WATCH)})),
        "devices": List(
            Record(_all(TEXT, "source target permissions"), ("source", "target"), short=short_forms.device),
            identity=itemgetter("target"),
        ),
        "dns": entries.NameServers(TEXT, identity=str, single=True),
        "dns_search": ONE_OR_SET,
        "env_file": List(_ENV_FILE, identity=itemgetter("path"), single=True),
        "environment": ENVIRONMENT,
        "extends": Record(
            {"service": TEXT, "file": PATH_OR_URL}, ("service",), short=lambda name: {"service": name}
        ),
        "extra_hosts": EXTRA_HOSTS,
        "gpus": entries.Gpus(Record(_DEVICE_REQUEST, check=entries.check_device_request)),
        "healthcheck": Record(
            {
                "test": HealthTest(),
                "disable": BOOLEAN,
                "retries": shown_empty(COUNT),
                **_all(shown_empty(DURATION), "interval timeout start_period start_interval"),
            }
        ),
        "label_file": List(PATH, single=True),
        "logging": entries.Logging({"driver": TEXT, "options": LABELS}),
        "models": Table(nullable(Record(_all(TEXT, "endpoint_var model_var"))), listed=lambda: None),
        "networks": Table(nullable(_ATTACHMENT), listed=lambda: None),
        "oom_score_adj": Integer(-1000, 1000),
        "pid": nullable(TEXT),
        "ports": List(_PORT, identity=_port_identity, expand=short_forms.ports),
        "pre_start": List(entries.Hook({**_HOOK_KEYS, "image": TEXT, "per_replica": BOOLEAN})),
        "provider": Record({"type": TEXT, "options": Table(entries.OneOrMany(LOOSE_TEXT))}, ("type",)),
        "pull_policy": Text(_pull_policy),
        "scale": shown_empty(COUNT),
        "secrets": List(_SECRET_USE, identity=itemgetter("target")),
        "stop_grace_period": shown_empty(DURATION),
        "storage_opt": OPTIONS,
        "tmpfs": List(TEXT, identity=_before_equals, single=True),
        "ulimits": ULIMITS,
        "volumes": List(_MOUNT, identity=itemgetter("target")),
        "x-orlop": SERVICE_EXTENSION,
    }
)

_RESOURCE = {"name": TEXT, "external": entries.External(), "labels": LABELS}
_DRIVEN = {**_RESOURCE, "driver": TEXT, "driver_opts": OPTIONS}
_SUBNET = Record({**_all(TEXT, "subnet ip_range gateway"), "aux_addresses": Table(TEXT)})
_NETWORK = Record(
    {
        **_DRIVEN,
        **_all(BOOLEAN, "internal attachable"),
        **_all(shown_empty(BOOLEAN), "enable_ipv4 enable_ipv6"),
        "ipam": Record({"driver": TEXT, "config": entries.Subnets(_SUBNET), "options": Table(TEXT)}),
    },
    check=entries.check_resource,
)
_VOLUME = entries.VolumeDefinition({**_DRIVEN, "x-orlop": STORAGE_EXTENSION}, check=entries.check_volume)
_CONTENT = {"file": PATH, "environment": TEXT, "template_driver": TEXT}
_SECRET = Record({**_DRIVEN, **_CONTENT}, check=entries.check_content)
_CONFIG = Record({**_RESOURCE, **_CONTENT, "content": TEXT}, check=entries.check_content)
_MODEL = Record({**_all(TEXT, "name model"), "context_size": INTEGER, "runtime_flags": TEXTS}, ("model",))

INCLUDE = List(
    Record(
        {
            "path": List(PATH_OR_URL, single=True),
            "env_file": List(PATH, single=True),
            "project_directory": PATH,
        },
        required=("path",),
        short=lambda path: {"path": path},
    )
)

SECTIONS = {
    "services": Table(SERVICE, check_name=entries.check_name),
    "networks": Table(nullable(_NETWORK)),
    "volumes": Table(nullable(_VOLUME), check_name=entries.check_name),
    "secrets": Table(_SECRET, check_name=entries.check_name),
    "configs": Table(_CONFIG, check_name=entries.check_name),
    "models": Table(_MODEL),
}

FILE = Record({"version": TEXT, "name": TEXT, "include": nullable(INCLUDE), **SECTIONS})
