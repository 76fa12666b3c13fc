"""Cgroup limits and ulimits."""

import os
from pathlib import Path

import pytest

from orlop.agent.drivers.base import Exit
from orlop.agent.drivers.process.keeper import cgroups
from orlop.agent.drivers.process.keeper.cgroups import Cgroup
from orlop.model.container import ContainerOptions
from orlop.model.errors import CouldNotStart
from orlop.model.spec import Limits
from tests.drivers.contract import POLITE, execute, exit_of, finish, run, text_of
from tests.drivers.test_process import ProcessFixtures, eventually

LIMITS = Limits(cpu=0.5, memory_bytes=32 * 2**20, pids=20)


async def run_limited(driver, launch):
    started = await run(driver, launch)
    if started.warning:
        pytest.skip(f"needs cgroups: {started.warning}")
    return started


def setting(cgroup, *names):
    return next(text for name in names if (text := cgroups.read(f"{cgroup.path}/{name}"))).split()[0]


class TestLimits(ProcessFixtures):
    async def test_a_task_and_its_commands_are_in_cgroups_that_go_with_it(self, driver, task):
        launch = task(POLITE, limits=LIMITS)
        started = await run_limited(driver, launch)
        own = cgroups.own_cgroups(f"/proc/{started.pid}")
        assert setting(own["cpu"], "cpu.max", "cpu.cfs_quota_us") == "50000"
        assert setting(own["memory"], "memory.max", "memory.limit_in_bytes") == str(32 * 2**20)
        assert setting(own["pids"], "pids.max") == "20"
        _, membership, _ = await execute(driver, launch, "cat /proc/self/cgroup")
        assert membership == Path(f"/proc/{started.pid}/cgroup").read_text()
        await driver.stop(launch.task_id, "", 0)
        await eventually(lambda: not any(os.path.exists(it.path) for it in own.values()), "the cgroups to go")

    async def test_running_out_of_memory_is_reported_for_that_run_only(self, driver, task):
        script = "test -e again && exit 1; : > again; x=x; while test ${#x} -lt 99999999; do x=$x$x; done"
        launch = task(script, limits=Limits(memory_bytes=16 * 2**20))
        await run_limited(driver, launch)
        assert await exit_of(driver, launch) == Exit(137, out_of_memory=True)
        assert await finish(driver, launch) == Exit(1)

    async def test_a_limit_is_either_enforced_or_warned_of(self, driver, task):
        started = await run(driver, task(POLITE, limits=Limits(pids=20)))
        enforced = "/orlop-task-" in Path(f"/proc/{started.pid}/cgroup").read_text()
        assert enforced != ("the limit on pids is not enforced" in started.warning)

    async def test_ulimits_are_set_or_refused(self, driver, task):
        launch = task("ulimit -Sn; ulimit -Hn", container=ContainerOptions(ulimits={"nofile": (100, 200)}))
        await finish(driver, launch)
        assert await text_of(driver, launch) == "100\n200\n"
        with pytest.raises(CouldNotStart, match="cannot set the ulimit nofile"):
            await run(driver, task("true", container=ContainerOptions(ulimits={"nofile": (200, 100)})))


def version_2(path):
    """A plain folder in the place of a cgroup that is not the root."""
    path.mkdir(parents=True)
    (path / "cgroup.type").write_text("domain\n")
    return dict.fromkeys(("cpu", "memory", "pids"), Cgroup(2, str(path.parent), str(path)))


def test_in_version_2_tasks_are_beside_the_keeper_in_its_scope(tmp_path):
    scope, limits = tmp_path / "orlop-keeper-1.scope", {"cpu": 1.5, "memory": 4096, "pids": 7}
    assert cgroups.create("task", limits, version_2(scope / "keeper")) == ([f"{scope}/task"], "")
    written = {path.name: path.read_text() for path in (scope / "task").iterdir()}
    assert written == {"cpu.max": "150000 100000", "memory.max": "4096", "pids.max": "7"}


def test_in_version_2_a_unit_s_cgroup_is_left_fit_for_the_next_agent(tmp_path):
    paths, warning = cgroups.create("task", {"cpu": 1, "pids": 7}, version_2(tmp_path / "orlop.service"))
    assert paths == [] and warning.startswith("the limit on cpu, pids is not enforced: systemd")
    assert [path.name for path in tmp_path.rglob("*")] == ["orlop.service", "cgroup.type"]


@pytest.mark.parametrize(
    ("membership", "mounts", "expected"),
    [
        pytest.param(
            "0::/system.slice/orlop.service",
            "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate",
            Cgroup(2, "/sys/fs/cgroup", "/sys/fs/cgroup/system.slice/orlop.service"),
            id="version 2",
        ),
        pytest.param(
            "3:cpu,cpuacct:/a\n0::/b",
            "37 36 0:33 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            "46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw",
            Cgroup(1, "/cg/cpu,cpuacct", "/cg/cpu,cpuacct/a"),
            id="both versions",
        ),
        pytest.param(
            "3:cpu:/docker/abc",
            "37 36 0:33 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu",
            Cgroup(1, "/cg/cpu", "/cg/cpu"),
            id="a container that sees only its part",
        ),
        pytest.param("3:cpu:/a", "24 1 8:1 / / rw - ext4 /dev/sda1 rw", None, id="not mounted"),
    ],
)
def test_the_cgroup_of_a_process_is_found(tmp_path, membership, mounts, expected):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(mounts)
    assert cgroups.own_cgroups(str(tmp_path)).get("cpu") == expected
