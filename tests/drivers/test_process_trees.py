"""All that a task starts ends with it, and nothing else does. These tasks have no cgroup to help."""

import asyncio
import os
import signal

import pytest

from orlop.agent.drivers.base import Command, Exit
from tests.drivers.contract import IDLE, POLITE, execute, exit_of, outcome, printed, run, text_of
from tests.drivers.test_process import ProcessFixtures, eventually, is_running, printed_pid

# An orphan with a session of its own and no environment, which ignores SIGTERM.
ESCAPE = """(env -i setsid sh -c 'trap "" TERM; echo pid $$; exec sleep 600' &)"""


class TestTrees(ProcessFixtures):
    async def test_the_pid_is_the_command_s_and_leads_a_session(self, driver, task):
        launch = task("echo pid $$; exec sleep 600")
        started = await run(driver, launch)
        assert await printed_pid(driver, launch) == started.pid
        assert os.getsid(started.pid) == os.getpgid(started.pid) == started.pid

    async def test_a_signal_from_elsewhere_is_in_the_code(self, driver, task):
        launch = task("", command=("sleep", "600"))
        os.kill((await run(driver, launch)).pid, signal.SIGPIPE)  # Which Python, and so the keeper, ignores.
        assert await exit_of(driver, launch) == Exit(128 + signal.SIGPIPE)

    async def test_stop_kills_a_child_that_escaped(self, driver, task):
        launch = task(f"{ESCAPE}; sleep 600")
        await run(driver, launch)
        escaped = await printed_pid(driver, launch)
        await driver.stop(launch.task_id, "", 0.05)
        assert not is_running(escaped)

    async def test_leftovers_end_with_the_command_and_those_of_others_do_not(self, driver, task):
        ending, lasting = task(f"{ESCAPE}; exec sleep 600"), task(f"{ESCAPE}; exec sleep 600")
        started, _ = await run(driver, ending), await run(driver, lasting)
        leftover, bystander = await printed_pid(driver, ending), await printed_pid(driver, lasting)
        os.kill(started.pid, signal.SIGKILL)
        assert await exit_of(driver, ending) == Exit(137)
        assert (is_running(leftover), is_running(bystander)) == (False, True)

    async def test_a_child_keeps_its_grace_when_the_shell_around_it_dies_at_once(self, driver, task):
        launch = task(
            'sh -c "$WORK"; true', environment={"WORK": f"trap 'sleep 0.1; echo saved' TERM; {IDLE}"}
        )
        await run(driver, launch)
        await printed(driver, launch)
        await driver.stop(launch.task_id, "", 600)
        assert await text_of(driver, launch) == "ready\nsaved\n"

    async def test_a_second_stop_shortens_the_grace(self, driver, task):
        launch = task(f"trap '' TERM; {IDLE}")
        await run(driver, launch)
        await printed(driver, launch)
        await asyncio.gather(driver.stop(launch.task_id, "", 600), driver.stop(launch.task_id, "", 0))
        assert await exit_of(driver, launch) == Exit(137)

    @pytest.mark.parametrize("name", ["usr1", str(int(signal.SIGUSR1))])
    async def test_the_usual_signal_is_the_spec_s(self, driver, task, name):
        launch = task(f"trap 'exit 9' USR1; {IDLE}", stop_signal=name)
        await run(driver, launch)
        await printed(driver, launch)
        await driver.stop(launch.task_id, "", 600)
        assert await exit_of(driver, launch) == Exit(9)

    async def test_closing_a_session_kills_all_of_its_command_and_spares_the_task(self, driver, task):
        launch = task(POLITE)
        started = await run(driver, launch)
        session = await driver.execute(launch.task_id, Command(("sh", "-c", f"{ESCAPE}; sleep 600")))
        escaped = int((await session.read())[1].split()[1])
        await session.close()
        await eventually(lambda: not is_running(escaped), "the command's child to die")
        assert is_running(started.pid)

    async def test_what_a_command_leaves_behind_lasts_as_long_as_its_task(self, driver, task):
        launch, other = task(POLITE), task("true")
        await run(driver, launch)
        _, output, _ = await execute(driver, launch, f"{ESCAPE} | head -n 1")
        daemon = int(output.split()[1])
        await run(driver, other)
        await exit_of(driver, other)
        assert is_running(daemon)
        await driver.stop(launch.task_id, "", 0)
        assert not is_running(daemon)

    async def test_a_command_ends_with_its_task(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        session = await driver.execute(launch.task_id, Command(("sleep", "600")))
        await driver.stop(launch.task_id, "", 600)
        assert await outcome(session) == (143, "", "")

    async def test_a_terminal_has_a_size_and_passes_on_an_interrupt(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        script = "read line; stty size; exec sleep 600"
        session = await driver.execute(launch.task_id, Command(("sh", "-c", script), tty=True, stdin=True))
        await session.resize(31, 97)
        await session.write(b"\n")
        seen = b""
        while b"31 97" not in seen:
            seen += (await session.read())[1]
        await session.write(b"\x03")
        assert (await outcome(session))[0] == 130

    async def test_input_and_output_larger_than_a_pipe_flow_together(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        session = await driver.execute(launch.task_id, Command(("cat",), stdin=True))
        reading = asyncio.create_task(outcome(session))
        await session.write(b"x" * 2**20)
        await session.close_input()
        assert await reading == (0, "x" * 2**20, "")
