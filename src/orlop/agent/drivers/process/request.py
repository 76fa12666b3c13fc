"""From a Launch to what the keeper is asked to start."""

import grp
import os
import pwd
import re
import resource
import signal
from pathlib import Path

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.process.keeper import ROOT_VARIABLE, PortWish, Program, Start, User
from orlop.model.errors import CouldNotStart, Invalid
from orlop.model.spec import Port, TaskSpec
from orlop.model.units import parse_size

_INHERITED = {"PATH", "HOME", "USER", "LANG", "TZ", "TMPDIR"}
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def build_request(launch: Launch, root: Path, bind_address: str) -> Start:
    spec = launch.spec
    wishes, wish_of_entry = _port_wishes(spec.ports)
    log_bytes, log_files = _log_bounds(spec.container.log_options)
    limits = {"cpu": spec.limits.cpu, "memory": spec.limits.memory_bytes, "pids": spec.limits.pids}
    return Start(
        task=launch.task_id,
        run_id=os.urandom(8).hex(),
        program=_program(launch, root, bind_address),
        ports=wishes,
        limits={controller: amount for controller, amount in limits.items() if amount > 0},
        log_bytes=log_bytes,
        log_files=log_files,
        marks={
            "identity": [launch.cluster_id, launch.incarnation, launch.app, launch.service],
            "endpoints": [
                [port.target, port.protocol, wish, port.host_ip]
                for port, wish in zip(spec.ports, wish_of_entry, strict=True)
            ],
            "volumes": [mount.source for mount in spec.mounts if mount.kind == "volume"],
            "stop_signal": signal_number(spec.stop_signal or "SIGTERM"),
            "warning": _mount_warning(spec),
        },
    )


def signal_number(name: str) -> int:
    """Takes TERM, SIGTERM, 15 and SIGRTMIN+3."""
    match = re.fullmatch(r"(\d{1,3})|(?:SIG)?([A-Z][A-Z0-9]*)([+-]\d{1,2})?", name.upper(), re.ASCII)
    if match and (match[1] or f"SIG{match[2]}" in signal.Signals.__members__):
        number = int(match[1]) if match[1] else signal.Signals[f"SIG{match[2]}"] + int(match[3] or 0)
        if 0 < number <= signal.SIGRTMAX:
            return number
    raise CouldNotStart(f"{name!r} is not a signal", "Name one like SIGTERM or SIGINT.")


def find_user(text: str) -> tuple[User | None, dict[str, str]]:
    """The user in NAME[:GROUP], or None if that is who we are, and the variables that describe it."""
    if not text:
        return None, {}
    name, _, group = text.partition(":")
    account = _account(name or str(os.geteuid()))
    uid = account.pw_uid if account else int(name or os.geteuid())
    if os.geteuid() == uid and (not group or _group_id(group) == os.getegid()):
        return None, {}
    if os.geteuid():
        raise CouldNotStart(
            f"cannot run as user {text}, because the agent is not root",
            "Leave out `user`, or run the agent as root.",
        )
    # An unknown uid is its own group. The root group, which Docker would give it, is worth too much here.
    gid = _group_id(group) if group else account.pw_gid if account else uid
    groups = os.getgrouplist(account.pw_name, gid) if account and not group else [gid]
    variables = {"USER": account.pw_name, "HOME": account.pw_dir} if account else {"USER": name, "HOME": "/"}
    return User(uid=uid, gid=gid, groups=groups), variables


def _account(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, ValueError):
        if name.isdecimal() and int(name) < 2**32 - 1:
            return None
        raise CouldNotStart(f"there is no user {name} on this node", "Create it, or give a number.") from None


def _group_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() and int(name) < 2**32 - 1 else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise CouldNotStart(
            f"there is no group {name} on this node", "Create it, or give a number."
        ) from None


def _program(launch: Launch, root: Path, bind_address: str) -> Program:
    spec = launch.spec
    argv = [*(spec.entrypoint or ()), *(spec.command or ())]
    if not argv:
        raise CouldNotStart("a process task needs a command", "Give the service a `command`.")
    user, about_user = find_user(spec.user)
    environment = {"PATH": _DEFAULT_PATH, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {name: os.environ[name] for name in os.environ if name in _INHERITED or name[:3] == "LC_"}
    environment |= about_user | spec.environment | {ROOT_VARIABLE: str(root)}
    if launch.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(launch.gpus)
    if spec.ports:
        environment["ORLOP_BIND_ADDRESS"] = spec.ports[0].host_ip or bind_address
    folder = os.path.normpath(root / spec.working_dir)
    return Program(argv=argv, environment=environment, folder=folder, user=user, ulimits=_ulimits(spec))


def _ulimits(spec: TaskSpec) -> dict[str, tuple[int, int]]:
    # The keeper raises its own limit on open files. Programs that use select() break under a high one.
    ulimits = {"RLIMIT_NOFILE": resource.getrlimit(resource.RLIMIT_NOFILE)}
    for name, amounts in spec.container.ulimits.items():
        if not hasattr(resource, constant := f"RLIMIT_{name.upper()}"):
            raise CouldNotStart(f"there is no ulimit {name} for a process", "Name one like nofile or core.")
        ulimits[constant] = amounts
    return ulimits


def _port_wishes(ports: tuple[Port, ...]) -> tuple[list[PortWish], list[int]]:
    """The ports to allot, and which of them serves each entry."""
    wishes: list[PortWish] = []
    wish_of_entry = []
    by_variable: dict[str, int] = {}
    for port in ports:
        variable = f"PORT_{port.target}" + ("" if port.protocol == "tcp" else f"_{port.protocol.upper()}")
        first = port.published if port.fixed or port.published_end else 0
        if variable in by_variable and not first:  # A target that is published twice is listened on once.
            wish_of_entry.append(by_variable[variable])
            continue
        variables = ([] if wishes else ["PORT"]) + ([] if variable in by_variable else [variable])
        by_variable.setdefault(variable, len(wishes))
        wish_of_entry.append(len(wishes))
        last = max(first, port.published_end)
        wishes.append(
            PortWish(
                protocol=port.protocol, address=port.host_ip, first=first, last=last, variables=variables
            )
        )
    return wishes, wish_of_entry


def _log_bounds(options: dict[str, str]) -> tuple[int, int]:
    size, files = options.get("max-size", "10m"), options.get("max-file", "3")
    try:
        bounds = parse_size(size), int(files)
    except (Invalid, ValueError):
        bounds = 0, 0
    if min(bounds) < 1:
        raise CouldNotStart(
            f"logs cannot be kept with max-size {size!r} and max-file {files!r}",
            "Give a size like 10m, and at least 1 file.",
        )
    return bounds


def _mount_warning(spec: TaskSpec) -> str:
    writable = [f"{mount.target} is not read-only" for mount in spec.mounts if mount.read_only]
    on_disk = [f"{mount.target} is on disk" for mount in spec.mounts if mount.kind == "tmpfs"]
    return f"a process has no real mounts, so {', '.join(writable + on_disk)}" if writable or on_disk else ""
