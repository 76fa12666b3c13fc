"""Limits through cgroups, version 1 or 2. A task has a cgroup only if it has a limit.

In version 2 a cgroup may hand controllers to its children only while it holds no process itself. The usual
answer, to move out of the unit's cgroup into a leaf, is a trap for a unit whose processes outlive it: systemd
puts the next agent in the unit's cgroup, is refused by the kernel, and leaves the unit down. Some versions do
so in spite of DelegateSubgroup. So the keeper gets a scope of its own, where nothing is started again, and
there it does move into a leaf, beside the tasks.
"""

import os
from contextlib import suppress
from typing import NamedTuple

SCOPE_PREFIX = "orlop-keeper-"
_LEAF = "keeper"
_CPU_PERIOD_US = 100_000


class Cgroup(NamedTuple):
    version: int
    mount: str
    path: str  # Absolute, and at or below `mount`.


def own_cgroups(proc: str = "/proc/self") -> dict[str, Cgroup]:
    """The cgroup of this process for each of `cpu`, `memory` and `pids` that is mounted."""
    memberships = {}
    for line in read(f"{proc}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        memberships.update(dict.fromkeys(controllers.split(","), path))
    found = {}
    for line in read(f"{proc}/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        for controller in ("cpu", "memory", "pids"):
            if kind == "cgroup" and controller in options and controller in memberships:
                version, path = 1, memberships[controller]
            elif kind == "cgroup2" and controller not in memberships and "" in memberships:
                version, path = 2, memberships[""]
            else:
                continue
            below = os.path.relpath(path, root)
            if not below.startswith(".."):
                found[controller] = Cgroup(version, mount, os.path.normpath(f"{mount}/{below}"))
    return found


def wants_scope() -> bool:
    """Whether a keeper started from here could set limits only in a systemd scope of its own."""
    return any(own.version == 2 and _parent_for_tasks(own) is None for own in own_cgroups().values())


def settle_in_scope() -> None:
    """Makes room for the tasks' cgroups, if this process has a scope to itself."""
    for own in set(own_cgroups().values()):
        if own.version == 2 and os.path.basename(own.path).startswith(SCOPE_PREFIX):
            with suppress(OSError):  # `create` explains it to the first task that has a limit.
                os.mkdir(f"{own.path}/{_LEAF}")
                join(f"{own.path}/{_LEAF}")


def create(name: str, limits: dict[str, float], own: dict[str, Cgroup]) -> tuple[list[str], str]:
    """Returns the cgroups that the task must join, and a warning about the limits that will not hold."""
    paths: set[str] = set()
    failures: dict[str, list[str]] = {}
    for controller, amount in limits.items():
        if controller not in own:
            reason = "no cgroup controller for it is mounted"
        elif (parent := _parent_for_tasks(own[controller])) is None:
            reason = "systemd gave the keeper no scope; run the agent as root or as a user unit"
        else:
            path = f"{parent}/{name}"
            try:
                _set_limit(path, own[controller].version, controller, amount)
                paths.add(path)
                continue
            except OSError as error:
                reason = f"the agent cannot set it up in its cgroup ({error.strerror})"
                if path not in paths:
                    remove(path)
        failures.setdefault(reason, []).append(controller)
    warnings = [f"the limit on {', '.join(names)} is not enforced: {why}" for why, names in failures.items()]
    return sorted(paths), "; ".join(warnings)


def join(path: str) -> None:
    _write(f"{path}/cgroup.procs", os.getpid())


def members(path: str) -> list[int]:
    return [int(pid) for pid in read(f"{path}/cgroup.procs").split()]


def ran_out_of_memory(path: str) -> bool:
    lines = (read(f"{path}/memory.events") or read(f"{path}/memory.oom_control")).splitlines()
    return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in lines)


def remove(path: str) -> bool:
    """False while the kernel still counts a dying process in it."""
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not os.path.exists(path)


def read(path: str) -> str:
    """Empty where the kernel has no such file."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _parent_for_tasks(own: Cgroup) -> str | None:
    # The true root, which alone has no cgroup.type, is exempt from the rule about processes.
    if own.version == 1 or not os.path.exists(f"{own.path}/cgroup.type"):
        return own.path
    parent, name = os.path.split(own.path)
    return parent if name == _LEAF and os.path.basename(parent).startswith(SCOPE_PREFIX) else None


def _set_limit(path: str, version: int, controller: str, amount: float) -> None:
    if version == 2:
        _write(f"{os.path.dirname(path)}/cgroup.subtree_control", f"+{controller}")
    os.makedirs(path, 0o755, exist_ok=True)
    if controller == "pids":
        _write(f"{path}/pids.max", int(amount))
    elif controller == "cpu":
        quota_us = max(1000, round(amount * _CPU_PERIOD_US))  # The kernel takes nothing smaller.
        if version == 2:
            _write(f"{path}/cpu.max", f"{quota_us} {_CPU_PERIOD_US}")
        else:
            _write(f"{path}/cpu.cfs_period_us", _CPU_PERIOD_US)
            _write(f"{path}/cpu.cfs_quota_us", quota_us)
    else:
        _write(f"{path}/{'memory.max' if version == 2 else 'memory.limit_in_bytes'}", int(amount))
        swap, most = ("memory.swap.max", 0) if version == 2 else ("memory.memsw.limit_in_bytes", int(amount))
        if os.path.exists(f"{path}/{swap}"):
            _write(f"{path}/{swap}", most)


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())
