"""What every driver must do. A driver's tests subclass `DriverContract` and supply two fixtures:

    make_driver   a function from a Site to a driver that is not yet open
    base_spec     a TaskSpec under which `sh` runs; the tests add the command

The scripts are POSIX sh, and hold for a command that is process 1 of a container, which gets only the
signals that it traps. They find mounts and files under "$ORLOP_ROOT", which is unset in a container.
"""

import asyncio
import io
import posixpath
import tarfile
import time
import uuid
from contextlib import aclosing, suppress
from dataclasses import replace

import msgspec
import pytest

from orlop.agent.drivers.base import STDERR, STDOUT, Command, Exit, Launch, Site
from orlop.model.errors import Conflict, CouldNotStart, NotFound, OrlopError
from orlop.model.spec import File, Mount
from tests.support import until

# A shell runs a trap only between commands, or during `wait`.
IDLE = "(echo ready; exec sleep 600) & wait"
POLITE = f"trap 'exit 0' TERM; {IDLE}"
PATIENCE_S = 60


def unique(kind):
    return f"{kind}-{uuid.uuid4().hex[:12]}"


async def no_blob(digest):
    raise NotFound(f"there is no blob {digest}")
    yield


async def chunks(data):
    for at in range(0, len(data), 1000):
        yield data[at : at + 1000]


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


async def run(driver, launch):
    await driver.prepare(launch)
    return await driver.start(launch)


async def finish(driver, launch):
    await run(driver, launch)
    return await exit_of(driver, launch)


async def exit_of(driver, launch):
    async with asyncio.timeout(PATIENCE_S):
        return await driver.wait(launch.task_id)


async def log_of(driver, launch, *, follow=False, tail=None, after_ns=0):
    async with asyncio.timeout(PATIENCE_S):
        return [
            line async for line in driver.logs(launch.task_id, follow=follow, tail=tail, after_ns=after_ns)
        ]


async def text_of(driver, launch, **options):
    return b"".join(line.data for line in await log_of(driver, launch, **options)).decode()


async def printed(driver, launch, start="ready", after_ns=0):
    """Waits for a line that begins with `start`, and returns it."""
    lines = driver.logs(launch.task_id, follow=True, tail=None, after_ns=after_ns)
    async with asyncio.timeout(PATIENCE_S), aclosing(lines):
        async for line in lines:
            if line.data.startswith(start.encode()):
                return line
    raise AssertionError(f"the task ended without printing {start!r}: {await text_of(driver, launch)!r}")


async def outcome(session):
    """Reads a session to its end, and returns its code, standard output and standard error."""
    streams = {STDOUT: b"", STDERR: b""}
    try:
        async with asyncio.timeout(PATIENCE_S):
            while piece := await session.read():
                streams[piece[0]] += piece[1]
            return await session.wait(), streams[STDOUT].decode(), streams[STDERR].decode()
    finally:
        await session.close()


async def execute(driver, launch, script, **options):
    return await outcome(await driver.execute(launch.task_id, Command(("sh", "-c", script), **options)))


async def surveyed(driver):
    return {found.task_id: found for found in await driver.survey()}


class DriverFixtures:
    """Apart from the contract, so that tests of one driver's own behaviour can use them too."""

    @pytest.fixture
    def warnings(self):
        return []

    @pytest.fixture
    def new_site(self, tmp_path, warnings):
        def new_site():
            owner = unique("owner")
            (tmp_path / owner).mkdir(mode=0o700)
            return Site(owner, tmp_path / owner, "127.0.0.1", no_blob, warnings.append)

        return new_site

    @pytest.fixture
    def site(self, new_site):
        return new_site()

    @pytest.fixture
    def volume_names(self):
        return []

    @pytest.fixture
    def new_volume(self, volume_names):
        """Gives a name for a volume, which is removed after the test."""

        def new_volume():
            volume_names.append(unique("orlop-test"))
            return volume_names[-1]

        return new_volume

    @pytest.fixture
    async def open_driver(self, make_driver, volume_names):
        """Opens a driver on a site. After the test, all that was made there is removed."""
        opened = []

        async def open_driver(site):
            driver = make_driver(site)
            await driver.open()
            opened.append((site, driver))
            return driver

        yield open_driver
        try:
            for site in {site.owner: site for site, _ in opened}.values():
                await _clear(make_driver(site), volume_names)
        finally:
            for _, driver in opened:
                await driver.close()

    @pytest.fixture
    async def driver(self, open_driver, site):
        return await open_driver(site)

    @pytest.fixture
    def task(self, base_spec):
        """Makes a Launch from a shell script and changes to the spec."""

        def task(script, **changes):
            spec = msgspec.structs.replace(base_spec, **{"command": ("sh", "-c", script), **changes})
            return Launch(unique("task"), "cluster-a", "incarnation-a", "shop", "web", 1, spec)

        return task


async def _clear(driver, volume_names):
    await driver.open()
    try:
        await asyncio.gather(*(driver.remove(found.task_id) for found in await driver.survey()))
        for name in volume_names:
            with suppress(NotFound, Conflict):  # Another site that shares the engine may still use it.
                await driver.remove_volume(name)
    finally:
        await driver.close()


class DriverContract(DriverFixtures):
    # Starting

    async def test_a_started_task_is_found_running_with_its_marks(self, driver, task):
        launch = task(POLITE)
        started = await run(driver, launch)
        [found] = await driver.survey()
        assert (found.task_id, found.app, found.service) == (launch.task_id, "shop", "web")
        assert (found.cluster_id, found.incarnation) == ("cluster-a", "incarnation-a")
        assert started.run_id and found.started.run_id == started.run_id
        assert found.exit is None

    async def test_preparing_creates_no_task(self, driver, task):
        launch = task(POLITE)
        await driver.prepare(launch)
        await driver.prepare(launch)
        assert await driver.survey() == []

    async def test_starting_again_leaves_a_running_task_alone(self, driver, task):
        launch = task(POLITE)
        first = await run(driver, launch)
        await printed(driver, launch)
        assert (await run(driver, launch)).run_id == first.run_id
        assert await text_of(driver, launch) == "ready\n"

    async def test_a_cancelled_start_can_be_repeated(self, driver, task):
        launch = task(POLITE)
        await driver.prepare(launch)
        starting = asyncio.create_task(driver.start(launch))
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        await driver.start(launch)
        await printed(driver, launch)
        assert list(await surveyed(driver)) == [launch.task_id]
        assert await text_of(driver, launch) == "ready\n"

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

    # Ending

    @pytest.mark.parametrize("code", [0, 3])
    async def test_the_exit_code_is_reported_as_often_as_asked(self, driver, task, code):
        launch = task(f"exit {code}")
        assert await finish(driver, launch) == Exit(code)
        assert await exit_of(driver, launch) == Exit(code)
        assert (await surveyed(driver))[launch.task_id].exit == Exit(code)

    async def test_stop_lets_a_task_end_in_its_own_way(self, driver, task):
        launch = task(f"trap 'echo bye; exit 7' TERM; {IDLE}")
        await run(driver, launch)
        await printed(driver, launch)
        async with asyncio.timeout(PATIENCE_S):
            await driver.stop(launch.task_id, "", 600)
        assert (await surveyed(driver))[launch.task_id].exit == Exit(7)
        assert await text_of(driver, launch) == "ready\nbye\n"
        await driver.stop(launch.task_id, "", 600)
        assert await exit_of(driver, launch) == Exit(7)

    async def test_stop_sends_the_named_signal(self, driver, task):
        launch = task(f"trap 'exit 1' TERM; trap 'exit 9' USR1; {IDLE}")
        await run(driver, launch)
        await printed(driver, launch)
        await driver.stop(launch.task_id, "SIGUSR1", PATIENCE_S)
        assert await exit_of(driver, launch) == Exit(9)

    async def test_stop_kills_after_the_grace_and_the_signal_is_in_the_code(self, driver, task):
        launch = task(f"trap '' TERM; {IDLE}")
        await run(driver, launch)
        await printed(driver, launch)
        clock = asyncio.get_running_loop().time
        began = clock()
        await driver.stop(launch.task_id, "", 0.3)
        assert clock() - began >= 0.3
        assert (await surveyed(driver))[launch.task_id].exit == Exit(128 + 9)

    async def test_a_cancelled_wait_does_not_disturb_another(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        dropped, kept = (asyncio.create_task(exit_of(driver, launch)) for _ in range(2))
        await printed(driver, launch)
        dropped.cancel()
        assert not kept.done()
        await driver.stop(launch.task_id, "", PATIENCE_S)
        assert await kept == Exit(0)

    async def test_a_restart_is_a_new_run_with_the_same_log(self, driver, task):
        launch = task("echo once; exit 4")
        first = await run(driver, launch)
        await exit_of(driver, launch)
        second = await driver.start(launch)
        assert await exit_of(driver, launch) == Exit(4)
        assert first.run_id != second.run_id == (await surveyed(driver))[launch.task_id].started.run_id
        assert await text_of(driver, launch) == "once\nonce\n"

    async def test_a_restart_keeps_what_the_task_wrote_unless_it_is_fresh(self, driver, task):
        launch = task('test -e "$ORLOP_ROOT/mark" && exit 5; : > "$ORLOP_ROOT/mark"')
        assert await finish(driver, launch) == Exit(0)
        assert await finish(driver, launch) == Exit(5)
        assert await finish(driver, replace(launch, fresh=True)) == Exit(0)

    async def test_remove_kills_and_forgets(self, driver, task):
        launch = task(f"trap '' TERM; {IDLE}")
        await run(driver, launch)
        await driver.remove(launch.task_id)
        await driver.remove(launch.task_id)
        assert await driver.survey() == []
        with pytest.raises(NotFound):
            await log_of(driver, launch)

    async def test_an_unknown_task_is_not_found(self, driver, task):
        launch = task("")
        with pytest.raises(NotFound):
            await exit_of(driver, launch)
        with pytest.raises(NotFound):
            await execute(driver, launch, "true")

    # Owners

    async def test_the_next_driver_adopts_a_running_task(self, open_driver, site, task):
        launch = task(f"trap 'exit 6' TERM; {IDLE}")
        first = await open_driver(site)
        started = await run(first, launch)
        await first.close()

        second = await open_driver(site)
        [found] = await second.survey()
        assert (found.started.run_id, found.started.pid, found.exit) == (started.run_id, started.pid, None)
        assert (await second.start(launch)).run_id == started.run_id
        await printed(second, launch)
        await second.stop(launch.task_id, "", PATIENCE_S)
        assert await exit_of(second, launch) == Exit(6)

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

    async def test_an_owner_neither_sees_nor_touches_the_tasks_of_another(
        self, driver, open_driver, new_site, task
    ):
        launch = task(POLITE)
        await run(driver, launch)
        stranger = await open_driver(new_site())
        assert await stranger.survey() == []
        with suppress(NotFound):
            await stranger.stop(launch.task_id, "SIGKILL", 0)
        await stranger.remove(launch.task_id)
        assert (await surveyed(driver))[launch.task_id].exit is None

    # Logs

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

    @pytest.mark.parametrize(("tail", "expected"), [(0, ""), (2, "b\nc\n"), (9, "a\nb\nc\n")])
    async def test_tail_gives_the_last_lines(self, driver, task, tail, expected):
        launch = task("echo a; echo b; echo c")
        await finish(driver, launch)
        assert await text_of(driver, launch, tail=tail) == expected

    async def test_after_ns_resumes_behind_a_line(self, driver, task):
        launch = task(f"trap 'echo later; exit' TERM; {IDLE}")
        began_ns = time.time_ns()
        await run(driver, launch)
        ready = await printed(driver, launch)
        assert began_ns < ready.time_ns < time.time_ns()
        await driver.stop(launch.task_id, "", PATIENCE_S)
        assert await text_of(driver, launch, after_ns=ready.time_ns) == "later\n"

    async def test_following_gives_lines_as_they_come_and_ends_with_the_run(self, driver, task):
        launch = task(f"trap 'echo last; exit' TERM; {IDLE}")
        await run(driver, launch)
        lines = driver.logs(launch.task_id, follow=True, tail=None, after_ns=0)
        async with asyncio.timeout(PATIENCE_S), aclosing(lines):
            assert (await anext(lines)).data == b"ready\n"
            await driver.stop(launch.task_id, "", PATIENCE_S)
            assert [line.data async for line in lines] == [b"last\n"]
        assert await text_of(driver, launch, follow=True) == "ready\nlast\n"

    # Commands inside a task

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

    # Files and volumes

    async def test_files_appear_at_their_targets_with_their_modes(self, driver, task):
        launch = task(
            'cat "$ORLOP_ROOT/run/secrets/key"; "$ORLOP_ROOT/opt/hello"',
            files=(
                File("key", "/run/secrets/key", "k", secret=True),
                File("hello", "/opt/hello", "h", mode=0o555),
            ),
        )
        launch = replace(launch, contents={"k": b"sesame\n", "h": b"#!/bin/sh\necho hello\n"})
        assert await finish(driver, launch) == Exit(0)
        assert await text_of(driver, launch) == "sesame\nhello\n"

    async def test_a_volume_outlives_its_task(self, driver, task, new_volume):
        mounts = (Mount("volume", "/var/data", name := new_volume()),)
        writer = task('echo kept > "$ORLOP_ROOT/var/data/note"', mounts=mounts)
        await finish(driver, writer)
        await driver.remove(writer.task_id)
        assert name in [volume.name for volume in await driver.volumes()]
        reader = task('cat "$ORLOP_ROOT/var/data/note"', mounts=mounts)
        await finish(driver, reader)
        assert await text_of(driver, reader) == "kept\n"

    async def test_an_exported_volume_can_be_imported_under_another_name(self, driver, task, new_volume):
        original, copy = new_volume(), new_volume()
        script = 'cd "$ORLOP_ROOT/data"; mkdir sub; echo deep > sub/note; ln -s sub/note link'
        await finish(driver, task(script, mounts=(Mount("volume", "/data", original),)))
        exported = b"".join([chunk async for chunk in driver.export_volume(original)])
        with tarfile.open(fileobj=io.BytesIO(exported)) as tar:
            assert {posixpath.normpath(name) for name in tar.getnames()} - {"."} == {
                "sub",
                "sub/note",
                "link",
            }

        await driver.import_volume(copy, chunks(exported))
        reader = task('cat "$ORLOP_ROOT/data/link"', mounts=(Mount("volume", "/data", copy),))
        await finish(driver, reader)
        assert await text_of(driver, reader) == "deep\n"

    async def test_import_does_not_overwrite_data(self, driver, new_volume):
        name = new_volume()
        await driver.import_volume(name, chunks(tar_of({"note": b"first"})))
        with pytest.raises(Conflict):
            await driver.import_volume(name, chunks(tar_of({"note": b"second"})))
        assert b"first" in b"".join([chunk async for chunk in driver.export_volume(name)])

    async def test_a_volume_is_removed_only_when_unused(self, driver, task, new_volume):
        launch = task(POLITE, mounts=(Mount("volume", "/data", name := new_volume()),))
        await run(driver, launch)
        with pytest.raises(Conflict):
            await driver.remove_volume(name)
        await driver.remove(launch.task_id)
        await driver.remove_volume(name)
        assert name not in [volume.name for volume in await driver.volumes()]
        with pytest.raises(NotFound):
            await anext(driver.export_volume(name))
