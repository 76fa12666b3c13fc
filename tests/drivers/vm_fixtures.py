"""A base class for tests of the vm driver, and the daemon that they share."""

import hashlib
import shutil
import tempfile
from pathlib import Path

import pytest

from orlop.agent.config import VmSettings
from orlop.agent.drivers.base import Exit, Launch, Site
from orlop.agent.drivers.vm import VmDriver
from orlop.model.guest import Asset, Guest
from orlop.model.spec import Limits, TaskSpec
from tests.drivers.contract import DriverFixtures, Program, unique
from tests.lab import guests


def steps_of(program):
    def ending(code):
        return guests.PANIC if code else guests.POWER_OFF

    steps = program.says.encode() + guests.MARK * program.marks
    if program.exits is not None:
        return steps + ending(program.exits)
    if program.ticks:
        return b"tick\r\n" + guests.TICK
    if program.on_stop is None:
        return steps + b"ready\r\n"
    return steps + b"ready\r\n" + guests.AWAIT_BUTTON + program.last_words.encode() + ending(program.on_stop)


class OnLibvirt(DriverFixtures):
    @pytest.fixture
    def folder(self, daemon):
        """Not pytest's, which QEMU's user may not enter."""
        folder = Path(tempfile.mkdtemp(dir=daemon.machine.directory))
        folder.chmod(0o711)
        (folder / "shared").mkdir()
        yield folder
        shutil.rmtree(folder)

    @pytest.fixture
    def blobs(self):
        return {}

    @pytest.fixture
    def fetched(self):
        return []

    @pytest.fixture
    def new_site(self, folder, blobs, fetched, warnings):
        async def fetch_blob(digest):
            fetched.append(digest)
            yield blobs[digest]

        def new_site():
            owner = unique("owner")
            return Site(owner, folder / owner, "127.0.0.1", fetch_blob, warnings.append)

        return new_site

    @pytest.fixture
    def make_driver(self, daemon, folder):
        return lambda site: VmDriver(site, VmSettings(daemon.uri, True, folder / "shared"))

    @pytest.fixture
    def asset(self, blobs):
        def asset(data):
            digest = hashlib.sha256(data).hexdigest()
            blobs[digest] = data
            return Asset("./guest.img", f"sha256:{digest}")

        return asset

    @pytest.fixture
    def guest(self):
        """Makes a Launch from a Guest and changes to the spec."""

        def guest(boots, **changes):
            spec = TaskSpec(**{"driver": "vm", "guest": boots, "limits": Limits(1, 16 * 2**20), **changes})
            return Launch(unique("task"), "cluster-a", "incarnation-a", "shop", "web", 1, spec)

        return guest

    @pytest.fixture
    def program(self, guest, asset):
        def program(changes=None, **fields):
            return guest(Guest(asset(guests.boot_disk(steps_of(Program(**fields))))), **changes or {})

        return program

    def failure(self, code):
        return Exit(1)  # A guest has no codes: it powers off, or it panics.
