"""What this machine has to offer, as far as this process may use it."""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orlop.agent.drivers.process.keeper.cgroups import Cgroup, own_cgroups, read
from orlop.agent.drivers.process.keeper.processes import boot_id

__all__ = ["Gpu", "Machine", "boot_id", "detect"]

_NVIDIA_SMI = ("nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits")
_GPU_LINE = re.compile(r"^(\d+), (GPU-\S+), (.*), (.*)$", re.MULTILINE)
_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "armv6l": "arm/v6",
    "armv7l": "arm/v7",
    "i686": "386",
    "loongarch64": "loong64",
}


@dataclass(frozen=True)
class Gpu:
    index: int  # As nvidia-smi counts. CUDA may count in another order, so give a task the uuid.
    uuid: str
    model: str
    memory_bytes: int  # 0 where it reports none of its own.


@dataclass(frozen=True)
class Machine:
    hostname: str
    machine_id: str
    platform: str
    cpus: float
    memory_bytes: int
    gpus: tuple[Gpu, ...] = ()
    warnings: tuple[str, ...] = ()


class _NoAnswer(Exception):
    pass


def detect(*, gpu_timeout_s: float = 15) -> Machine:
    """It blocks while nvidia-smi runs, which takes seconds where the GPUs have to be woken."""
    gpus: tuple[Gpu, ...] = ()
    warnings: tuple[str, ...] = ()
    try:
        gpus = _visible(_list_gpus(gpu_timeout_s), os.environ.get("CUDA_VISIBLE_DEVICES"))
    except _NoAnswer as error:
        warnings = (f"no GPUs are offered, because nvidia-smi {error}. Check the NVIDIA driver.",)
    system, cgroups = os.uname(), own_cgroups()
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine(
        hostname=socket.gethostname(),
        machine_id=_machine_id(),
        platform=f"{system.sysname.lower()}/{_ARCHITECTURES.get(system.machine, system.machine)}",
        cpus=min([len(os.sched_getaffinity(0)), *_cpu_limits(cgroups.get("cpu"))]),
        memory_bytes=min([memory_bytes, *_memory_limits(cgroups.get("memory"))]),
        gpus=gpus,
        warnings=warnings,
    )


def _machine_id() -> str:
    # Hashed, because the system's id is not meant to leave it. The name tells apart clones of one image.
    system_id = read("/etc/machine-id").strip() or read("/var/lib/dbus/machine-id").strip()
    return hashlib.sha256(f"orlop {system_id} {socket.gethostname()}".encode()).hexdigest()[:32]


def _lineage(cgroup: Cgroup | None) -> list[Path]:
    """A cgroup and those above it, whose limits all apply."""
    if cgroup is None:
        return []
    path = Path(cgroup.path)
    return [folder for folder in (path, *path.parents) if folder.is_relative_to(cgroup.mount)]


def _cpu_limits(cgroup: Cgroup | None) -> Iterator[float]:
    for folder in _lineage(cgroup):
        text = read(f"{folder}/cpu.max") or read(f"{folder}/cpu.cfs_quota_us") + read(
            f"{folder}/cpu.cfs_period_us"
        )
        match text.split():
            case [quota_us, period_us] if quota_us.isdigit():
                yield round(int(quota_us) / int(period_us), 3)


def _memory_limits(cgroup: Cgroup | None) -> Iterator[int]:
    for folder in _lineage(cgroup):
        limit = (read(f"{folder}/memory.max") or read(f"{folder}/memory.limit_in_bytes")).strip()
        if limit.isdigit():
            yield int(limit)


def _list_gpus(timeout_s: float) -> list[Gpu]:
    try:
        process = subprocess.Popen(
            _NVIDIA_SMI,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        if shutil.which(_NVIDIA_SMI[0]) is None:
            return []
        raise _NoAnswer(f"could not be run: {error.strerror}") from error
    try:
        output, complaint = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        # We do not wait for it, as subprocess.run would: stuck in a broken driver, it may never die.
        process.kill()
        threading.Thread(target=process.communicate, daemon=True).start()
        raise _NoAnswer(f"did not answer within {timeout_s:g} s") from None
    if process.returncode:
        said = (output + complaint).strip().partition("\n")[0].rstrip(".")
        raise _NoAnswer(f"failed with code {process.returncode}" + (f": {said}" if said else ""))
    gpus = [_gpu(match) for match in _GPU_LINE.finditer(output)]
    if output.strip() and not gpus:
        raise _NoAnswer(f"printed {output.strip().splitlines()[0]!r}")
    return gpus


def _gpu(line: re.Match[str]) -> Gpu:
    index, uuid, model, mebibytes = line.groups()
    return Gpu(int(index), uuid, model, int(mebibytes) * 2**20 if mebibytes.isdigit() else 0)


def _visible(gpus: list[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """As CUDA reads it: indices or the beginnings of UUIDs, up to the first that names no single device."""
    if setting is None:
        return tuple(gpus)
    chosen: list[Gpu] = []
    for name in map(str.strip, setting.split(",")):
        named = [
            gpu
            for gpu in gpus
            if name == str(gpu.index) or (name[:4] == "GPU-" and gpu.uuid.startswith(name))
        ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return tuple(chosen)
