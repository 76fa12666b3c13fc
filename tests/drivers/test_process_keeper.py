"""The keeper's own life: one at a time, and what its death or a reboot does to the tasks."""

import asyncio
import json
import os
import resource
import signal
import subprocess
from dataclasses import replace

import psutil
import pytest

from orlop.agent.drivers.base import Exit
from orlop.agent.drivers.process import ProcessDriver, link
from orlop.agent.drivers.process.keeper import processes, record
from orlop.model.errors import Unavailable
from tests.drivers.contract import IDLE, POLITE, execute, exit_of, finish, printed, run, surveyed, text_of
from tests.drivers.test_process import (
    ProcessFixtures,
    eventually,
    has_keeper,
    is_running,
    keeper_of,
    printed_pid,
)


async def kill_keeper(started, site):
    keeper_of(started).kill()
    await eventually(lambda: not has_keeper(site.directory), "the keeper to die")


class TestKeeper(ProcessFixtures):
    async def test_drivers_that_open_together_share_one(self, open_driver, site, task):
        drivers = await asyncio.gather(*(open_driver(site) for _ in range(3)))
        keepers = {keeper_of(await run(driver, task(POLITE))).pid for driver in drivers}
        assert len(keepers) == 1
        assert os.getsid(*keepers) != os.getsid(0)
        assert (site.directory / "keeper.sock").stat().st_mode & 0o077 == 0

    async def test_a_frozen_one_is_not_waited_for_without_end(self, open_driver, site, task, monkeypatch):
        driver, launch = await open_driver(site), task(POLITE)
        started = await run(driver, launch)
        (keeper := keeper_of(started)).suspend()
        try:
            with monkeypatch.context() as patch, pytest.raises(Unavailable, match="does not answer"):
                patch.setattr(link, "_PATIENCE_S", 0.2)
                await driver.pause(launch.task_id)
        finally:
            keeper.resume()
        await driver.unpause(launch.task_id)
        assert await execute(driver, launch, "echo here") == (0, "here\n", "")
        assert keeper_of(started) == keeper

    async def test_it_works_in_a_folder_too_deep_for_a_socket_s_path(self, open_driver, site, task):
        deep = replace(site, directory=site.directory / ("deep ü" * 30))
        driver, launch = await open_driver(deep), task(POLITE)
        await run(driver, launch)
        assert await execute(driver, launch, "echo here") == (0, "here\n", "")

    async def test_it_exits_after_its_last_task_and_leaves_the_code(self, open_driver, site, task):
        first, launch = await open_driver(site), task(f"trap 'echo bye; exit 3' TERM; {IDLE}")
        started = await run(first, launch)
        await printed(first, launch)
        await first.close()
        os.kill(started.pid, signal.SIGTERM)
        await eventually(lambda: not has_keeper(site.directory), "the keeper to exit")
        second = await open_driver(site)
        assert (await surveyed(second))[launch.task_id].exit == Exit(3)
        assert await text_of(second, launch) == "ready\nbye\n"

    @pytest.mark.slow
    async def test_a_task_outlives_it_and_loses_no_output(self, open_driver, site, task, tmp_path):
        spoke = tmp_path / "spoke"
        first, launch = await open_driver(site), task(f"trap 'echo unheard; : > {spoke}' USR1; {IDLE}; wait")
        started = await run(first, launch)
        await printed(first, launch)
        await first.close()
        await kill_keeper(started, site)
        os.kill(started.pid, signal.SIGUSR1)
        await eventually(spoke.exists, "the task to write")

        second = await open_driver(site)
        assert await second.start(launch) == started
        await printed(second, launch, "unheard")
        await second.stop(launch.task_id, "", 600)
        assert not is_running(started.pid)
        assert await exit_of(second, launch) == Exit(None)

    @pytest.mark.slow
    async def test_a_wait_rides_out_its_death(self, driver, task, warnings):
        launch = task("(setsid sh -c 'echo pid $$; exec sleep 600' &); exec sleep 600")
        started = await run(driver, launch)
        leftover = await printed_pid(driver, launch)
        waiting = asyncio.create_task(exit_of(driver, launch))
        keeper_of(started).kill()
        await eventually(lambda: warnings, "the warning")
        assert (await surveyed(driver))[launch.task_id].exit is None
        assert not waiting.done()
        os.kill(started.pid, signal.SIGKILL)
        assert await waiting == Exit(None)
        assert not is_running(leftover)

    @pytest.mark.slow
    async def test_no_task_runs_twice_or_unknown_when_it_dies_amid_starts(self, driver, task, tmp_path):
        keeper = keeper_of(await run(driver, task(POLITE)))
        launches = [task(f"echo $$ >> {tmp_path}/{number}; exec sleep 600") for number in range(40)]
        starts = [asyncio.create_task(driver.start(launch)) for launch in launches]
        await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
        keeper.kill()
        for number, started in enumerate(await asyncio.gather(*starts)):
            path = tmp_path / str(number)
            await eventually(
                lambda path=path, pid=started.pid: (
                    (path.exists() and path.read_text()) or not is_running(pid)
                ),
                "the task to begin, or to give up at the gate",
            )
            assert not path.exists() or path.read_text() == f"{started.pid}\n"

    @pytest.mark.parametrize("difference", ["boot_id", "start"])
    async def test_a_stranger_with_a_task_s_pid_is_left_alone(self, open_driver, site, task, difference):
        first, launch = await open_driver(site), task("true")
        await finish(first, launch)
        await first.close()
        await eventually(lambda: not has_keeper(site.directory), "the keeper to exit")
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
            folder = site.directory / "tasks" / launch.task_id
            facts, _ = record.load(folder)
            facts |= {"pid": stranger.pid, "start": processes.look_up(stranger.pid).start}
            facts[difference] = "an earlier boot" if difference == "boot_id" else facts["start"] - 1
            record.save(folder, facts)

            second = await open_driver(site)
            assert (await surveyed(second))[launch.task_id].exit == Exit(None)
            await second.remove(launch.task_id)
        assert stranger.returncode == 0

    async def test_a_damaged_record_harms_no_other_task(self, open_driver, site, task):
        first, damaged, whole = await open_driver(site), task("true"), task("exit 2")
        await finish(first, damaged)
        await finish(first, whole)
        await first.close()
        await eventually(lambda: not has_keeper(site.directory), "the keeper to exit")
        (site.directory / "tasks" / damaged.task_id / "run").write_bytes(b"")
        assert [found.exit for found in await (await open_driver(site)).survey()] == [Exit(2)]

    async def test_one_that_speaks_an_unknown_protocol_is_refused(self, site, monkeypatch):
        async def greet(reader, writer):
            await reader.readline()
            writer.write(json.dumps({"id": 0, "protocol": 99, "pid": 4321}).encode() + b"\n")
            writer.close()

        monkeypatch.chdir(site.directory)
        async with await asyncio.start_unix_server(greet, "keeper.sock"):
            with pytest.raises(Unavailable, match=r"protocol 99.*4321"):
                await ProcessDriver(site).open()

    @pytest.mark.slow
    async def test_it_outgrows_the_soft_limit_on_files_and_tasks_do_not(self, open_driver, site, task):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
        try:
            driver = await open_driver(site)
            tasks = await asyncio.gather(*(run(driver, task("exec sleep 600")) for _ in range(100)))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert keeper_of(tasks[0]).num_fds() > 128
        last = psutil.Process(tasks[-1].pid)
        assert last.rlimit(resource.RLIMIT_NOFILE) == (128, hard)
        await eventually(lambda: last.num_fds() == 3, "only the standard streams to be open")
