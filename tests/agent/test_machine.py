"""GPUs are tested against a stand-in for nvidia-smi that prints what the real one does."""

import os
from pathlib import Path

import psutil
import pytest

from orlop.agent import machine
from orlop.agent.drivers.process.keeper.cgroups import Cgroup
from orlop.agent.machine import Gpu, boot_id, detect

LISTING = """\
0, GPU-513536b6-7d19-9063-b049-1e69664bb298, NVIDIA A100-SXM4-80GB, 81920
1, GPU-5e375e7e-b41f-155b-dcdc-534524c356fc, Tesla T4, 15360
2, GPU-d8594bd4-0fc3-8595-e355-7c98138f3b95, NVIDIA GB10, [N/A]
"""


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    """There is none until this is called with its script."""
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nPATH='{path}'\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_a_machine_without_nvidia_smi_has_no_gpus_and_no_complaint():
    found = detect()
    assert (found.gpus, found.warnings) == ((), ())
    assert found.platform.startswith("linux/") and "x86_64" not in found.platform
    assert 0 < found.memory_bytes <= psutil.virtual_memory().total
    assert found == detect()


def test_the_boot_id_is_the_kernel_s():
    assert boot_id() + "\n" == Path("/proc/sys/kernel/random/boot_id").read_text()


def test_cpus_are_those_that_this_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert 0 < detect().cpus <= 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (
            2,
            {
                "cpu.max": "25000 100000",
                "a/cpu.max": "max 100000",
                "memory.max": "max",
                "a/memory.max": "4096",
            },
        ),
        (
            1,
            {
                "cpu.cfs_quota_us": "-1",
                "cpu.cfs_period_us": "100000",
                "a/cpu.cfs_quota_us": "12500",
                "a/cpu.cfs_period_us": "50000",
                "memory.limit_in_bytes": "4096",
                "a/memory.limit_in_bytes": "9223372036854771712",
            },
        ),
    ],
)
def test_the_tightest_cgroup_above_us_counts(tmp_path, monkeypatch, version, files):
    (tmp_path / "a").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    own = Cgroup(version, str(tmp_path), str(tmp_path / "a"))
    monkeypatch.setattr(machine, "own_cgroups", lambda: {"cpu": own, "memory": own})
    assert (detect().cpus, detect().memory_bytes) == (0.25, 4096)


def test_gpus_are_listed(nvidia_smi):
    query = "--query-gpu=index,uuid,name,memory.total --format=csv,noheader,nounits"
    nvidia_smi(f"test \"$*\" = '{query}' && printf '{LISTING}'")
    first, _, last = detect().gpus
    assert first == Gpu(0, "GPU-513536b6-7d19-9063-b049-1e69664bb298", "NVIDIA A100-SXM4-80GB", 80 * 2**30)
    assert (last.model, last.memory_bytes) == ("NVIDIA GB10", 0)


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        ("", []),
        ("-1", []),
        ("2,0", [2, 0]),
        ("1,7,0", [1]),
        ("GPU-d8, 1", [2, 1]),
        ("GPU-5", []),
        ("1,1", [1]),
    ],
)
def test_the_agent_s_own_cuda_visible_devices_holds(nvidia_smi, monkeypatch, setting, indices):
    nvidia_smi(f"printf '{LISTING}'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.index for gpu in detect().gpus] == indices


@pytest.mark.parametrize(
    ("script", "timeout_s", "cause"),
    [
        (
            "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
            60,
            "version mismatch",
        ),
        ("echo surprise", 60, "printed 'surprise'"),
        ("exec sleep 600", 0.1, "did not answer within 0.1 s"),
    ],
)
def test_a_failing_nvidia_smi_is_a_warning(nvidia_smi, script, timeout_s, cause):
    nvidia_smi(script)
    found = detect(gpu_timeout_s=timeout_s)
    assert found.gpus == () and cause in found.warnings[0]
