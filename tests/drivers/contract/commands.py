"""For drivers whose task is a command: its arguments, signals and streams, and other commands beside it.

The scripts are POSIX sh, and hold for a command that is process 1 of a container, which gets only the
signals that it traps.
"""

import asyncio

import pytest

from orlop.agent.drivers.base import STDERR, STDOUT, Command, Exit
from orlop.model.errors import Conflict, CouldNotStart, OrlopError
from orlop.model.spec import Mount
from tests.drivers.contract.support import (
    IDLE,
    PATIENCE_S,
    POLITE,
    DriverFixtures,
    execute,
    exit_of,
    finish,
    log_of,
    outcome,
    printed,
    run,
    text_of,
)
from tests.support import until


class Commands(DriverFixtures):
    async def test_the_command_follows_the_entrypoint_and_sees_the_environment(self, driver, task):
        launch = task(
            "",
            entrypoint=("sh", "-c", 'echo "$GREETING|$1|$2"', "sh"),
            command=("two words", "$x"),
            environment={"GREETING": "grüß dich"},
        )
        await finish(driver, launch)
        assert await text_of(driver, launch) == "grüß dich|two words|$x\n"

    async def test_a_missing_program_could_not_start(self, driver, task):
        launch = task("", command=("no-such-program",))
        with pytest.raises(CouldNotStart, match="no-such-program"):
            await run(driver, launch)
        assert not [found for found in await driver.survey() if found.started and not found.exit]

    async def test_a_missing_bind_source_could_not_start_and_is_not_made(self, driver, task, tmp_path):
        source = tmp_path / "absent"
        with pytest.raises(CouldNotStart, match="absent"):
            await run(driver, task(POLITE, mounts=(Mount("bind", "/data", str(source)),)))
        assert not source.exists()

    async def test_stop_sends_the_named_signal(self, driver, task):
        launch = task(f"trap 'exit 1' TERM; trap 'exit 9' USR1; {IDLE}")
        await run(driver, launch)
        await printed(driver, launch)
        await driver.stop(launch.task_id, "SIGUSR1", PATIENCE_S)
        assert await exit_of(driver, launch) == Exit(9)

    async def test_the_next_driver_learns_how_a_task_ended_meanwhile(self, open_driver, site, task, tmp_path):
        post = tmp_path / "post"
        post.mkdir()
        launch = task(
            'cd "$ORLOP_ROOT/post"; until test -e go; do sleep 0.05; done; echo alone; : > gone; exit 8',
            mounts=(Mount("bind", "/post", str(post)),),
        )
        first = await open_driver(site)
        started = await run(first, launch)
        await first.close()
        (post / "go").touch()
        await asyncio.to_thread(until, (post / "gone").exists, "the task to end")

        second = await open_driver(site)
        assert await exit_of(second, launch) == Exit(8)
        [found] = await second.survey()
        assert (found.started.run_id, found.exit) == (started.run_id, Exit(8))
        assert await text_of(second, launch) == "alone\n"

    async def test_logs_tell_the_streams_apart_and_keep_an_unfinished_line(self, driver, task):
        launch = task("echo out; echo err >&2; printf end")
        await finish(driver, launch)
        lines = await log_of(driver, launch)
        assert [line.data for line in lines if line.stream == STDOUT] == [b"out\n", b"end"]
        assert [line.data for line in lines if line.stream == STDERR] == [b"err\n"]

    async def test_a_long_line_arrives_whole_even_if_in_parts(self, driver, task):
        launch = task('x=x; while test ${#x} -lt 100000; do x=$x$x; done; echo "$x"')
        await finish(driver, launch)
        assert await text_of(driver, launch) == "x" * 2**17 + "\n"

    async def test_only_a_guest_can_be_suspended(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        with pytest.raises(Conflict, match="only a guest"):
            await driver.suspend(launch.task_id)

    async def test_execute_in_a_paused_task_is_refused(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        await driver.pause(launch.task_id)
        with pytest.raises(Conflict, match="is paused"):
            await execute(driver, launch, "true")

    async def test_execute_has_the_environment_of_the_task_and_its_own(self, driver, task):
        launch = task(POLITE, environment={"A": "task", "B": "task"})
        await run(driver, launch)
        script = 'echo "$A $B"; echo oops >&2; exit 3'
        assert await execute(driver, launch, script, environment={"B": "own"}) == (3, "task own\n", "oops\n")
        assert "oops" not in await text_of(driver, launch)

    async def test_execute_reads_its_input_to_the_end(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        session = await driver.execute(launch.task_id, Command(("cat",), stdin=True))
        await session.write(b"there and back\n")
        await session.close_input()
        assert await outcome(session) == (0, "there and back\n", "")

    async def test_execute_gives_a_terminal_only_when_asked(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        assert (await execute(driver, launch, "test -t 1", tty=True))[0] == 0
        assert (await execute(driver, launch, "test -t 1"))[0] == 1

    async def test_execute_in_a_task_that_has_ended_is_refused(self, driver, task):
        launch = task("true")
        await finish(driver, launch)
        with pytest.raises(OrlopError, match="not running"):
            await execute(driver, launch, "true")
