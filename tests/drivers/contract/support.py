"""Shorthand for driving a driver, and the fixtures that the contract builds on."""

import asyncio
import io
import tarfile
import uuid
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec
import pytest

from orlop.agent.drivers.base import STDERR, STDOUT, Command, Exit, Launch, Site
from orlop.model.errors import Conflict, NotFound

# A shell runs a trap only between commands, or during `wait`.
IDLE = "(echo ready; exec sleep 600) & wait"
POLITE = f"trap 'exit 0' TERM; {IDLE}"
PATIENCE_S = 60


@dataclass(frozen=True)
class Program:
    """What a task does, in terms that a shell, a guest and the simulator can all act out."""

    says: str = ""  # First of all.
    exits: int | None = None  # At once, with this code. None says `ready` and waits.
    on_stop: int | None = 0  # The code with which it exits when asked to. None takes no notice.
    last_words: str = ""
    ticks: bool = False  # It says `tick` many times a second, for ever.
    marks: bool = False  # It leaves a mark in its own files, and fails if it finds one there.

    @property
    def script(self):
        steps = [f"printf '{self.says}'"]
        if self.marks:
            steps.append('test -e "$ORLOP_ROOT/mark" && exit 5; : > "$ORLOP_ROOT/mark"')
        if self.exits is not None:
            steps.append(f"exit {self.exits}")
        elif self.ticks:
            # In a child, so that to pause only the first process would show.
            steps.append("(while :; do echo tick; sleep 0.05; done) & wait")
        else:
            answer = "" if self.on_stop is None else f"printf '{self.last_words}'; exit {self.on_stop}"
            steps.append(f'trap "{answer}" TERM; {IDLE}')
        return "; ".join(steps)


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
    def program(self, task):
        """Makes a Launch from the fields of a Program."""
        return lambda **fields: task(Program(**fields).script)

    async def ready(self, driver, launch):
        """Returns once a program that waits would hear a request to stop."""
        await printed(driver, launch)

    def failure(self, code):
        """How a program that exits with this code is seen to end."""
        return Exit(code)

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
