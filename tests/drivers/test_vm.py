"""The vm driver under the contract, and in what is its own. All share one daemon, which is slow to start."""

import asyncio
import hashlib
import json
import os
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import msgspec
import pytest
from aiohttp import web

from orlop.agent.config import VmSettings
from orlop.agent.drivers.base import Exit
from orlop.agent.drivers.vm import VmDriver
from orlop.agent.drivers.vm.guest import Guest as HeldGuest
from orlop.agent.drivers.vm.hypervisor import Domain
from orlop.model.errors import Conflict, CouldNotStart, Unavailable
from orlop.model.guest import Asset, Guest
from orlop.model.spec import Limits, Mount, Network
from tests.drivers.contract import (
    PATIENCE_S,
    Lifecycle,
    Output,
    Suspending,
    chunks,
    exit_of,
    finish,
    log_of,
    printed,
    run,
    successor_of,
    surveyed,
    tar_of,
    text_of,
)
from tests.drivers.vm_fixtures import OnLibvirt
from tests.lab import Lab, guests

pytestmark = pytest.mark.libvirt

CHAINED = ("-f", "qcow2", "-u", "-b", "other", "-F", "raw")
DATA = Mount("volume", "/data", "shop_data", disk_bytes=2**22)


@pytest.fixture(scope="module")
def daemon():
    with Lab(0, registry=False) as lab:
        yield guests.Libvirt(lab.hub)


def xml_of(daemon):
    with daemon.connect() as connection:
        (domain,) = connection.listAllDomains()
        return ElementTree.fromstring(domain.XMLDesc())


def image_made(folder, *options):
    subprocess.run(["qemu-img", "create", "-q", *options, "made", "1M"], cwd=folder, check=True)
    return (folder / "made").read_bytes()


class Died(BaseException):
    """Stands for the agent's death, which runs no handler."""


def die(*arguments, **options):
    raise Died


class TestContract(OnLibvirt, Lifecycle, Output, Suspending):
    pass


class TestImages(OnLibvirt):
    @pytest.fixture
    async def web_server(self):
        """Gives the URL of some bytes, and the list of what was asked for."""
        files, asked = {}, []

        async def serve(request):
            asked.append(request.path)
            return (
                web.Response(body=files[request.path]) if request.path in files else web.Response(status=404)
            )

        runner = web.ServerRunner(web.Server(serve))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

        def url_of(data):
            files[f"/{len(files)}"] = data
            return f"http://user:sesame@127.0.0.1:{runner.addresses[0][1]}/{len(files) - 1}"

        yield url_of, asked
        await runner.cleanup()

    async def test_a_qcow2_image_is_fetched_once_and_never_written(
        self, driver, guest, web_server, site, tmp_path
    ):
        url_of, asked = web_server
        (tmp_path / "raw").write_bytes(guests.boot_disk(guests.MARK + guests.POWER_OFF))
        subprocess.run(["qemu-img", "convert", "-O", "qcow2", "raw", "qcow2"], cwd=tmp_path, check=True)
        data = (tmp_path / "qcow2").read_bytes()
        image = Asset(url_of(data), f"sha512:{hashlib.sha512(data).hexdigest()}")
        first, second = (guest(Guest(image, disk_bytes=2**30)) for _ in range(2))
        await asyncio.gather(driver.prepare(first), driver.prepare(second))
        # Each would panic if it found the other's mark.
        assert (await finish(driver, first), await finish(driver, second)) == (Exit(0), Exit(0))
        assert len(asked) == 1
        assert [path.read_bytes() for path in (site.directory / "cache").iterdir()] == [data]
        root = site.directory / "tasks" / first.task_id / "root.qcow2"
        assert (
            json.loads(subprocess.check_output(["qemu-img", "info", "--output=json", root]))["virtual-size"]
            == 2**30
        )

    async def test_a_wrong_checksum_or_a_dead_link_is_named_and_nothing_is_kept(
        self, driver, guest, web_server, site
    ):
        url, checksum = web_server[0](b"x" * 512), f"sha256:{'0' * 64}"
        for source, cause in [(url, hashlib.sha256(b"x" * 512).hexdigest()), (f"{url}0?key=sesame", "404")]:
            with pytest.raises(CouldNotStart, match=cause) as caught:
                await driver.prepare(guest(Guest(Asset(source, checksum))))
            assert "sesame" not in str(caught.value)
        assert not list((site.directory / "cache").iterdir())

    async def test_what_is_no_plain_image_is_refused(self, driver, guest, asset, tmp_path):
        cases = [
            (image_made(tmp_path, *CHAINED), 0, "refers to another file"),
            (image_made(tmp_path, "-f", "qcow2", "-o", "data_file=other"), 0, "refers to another file"),
            (image_made(tmp_path, "-f", "vmdk"), 0, "is a VMDK image"),
            (b"\xfd7zXZ\0" + bytes(600), 0, "compressed with xz"),
            (b"", 0, "has only 0 bytes"),
            (bytes(2**21), 2**20, "is smaller than"),
        ]
        for data, disk_bytes, cause in cases:
            with pytest.raises(CouldNotStart, match=cause):
                await driver.prepare(guest(Guest(asset(data), disk_bytes=disk_bytes)))

    async def test_pruning_keeps_what_is_in_use_or_recent(self, driver, program, site, fetched):
        used, old, recent = (program(says=word) for word in ("used", "old", "recent"))
        await run(driver, used)
        await driver.prepare(old)
        for path in (site.directory / "cache").iterdir():
            os.utime(path, (0, 0))
        await driver.prepare(recent)
        await driver.prune(())
        fetched.clear()
        for launch in (used, old, recent):
            await driver.prepare(launch)
        assert fetched == [old.spec.guest.image.blob]


class TestDomains(OnLibvirt):
    async def test_it_gets_what_was_asked_for_and_text_stays_text(self, driver, guest, asset, daemon):
        cmdline = """a="</cmdline>" & <disk type='block'/> ]]> &amp; é"""
        # QEMU takes anything with this signature for an old kernel.
        boots = Guest(kernel=asset(guests.boot_disk(b"")), cmdline=cmdline)
        launch = guest(boots, limits=Limits(2, 24 * 2**20), networks=(Network("shop_default"),))
        started = await run(driver, replace(launch, service="a<b>&'\"/c"))
        domain = xml_of(daemon)
        assert domain.findtext("os/cmdline") == f"console=ttyS0 {cmdline}"
        assert (domain.findtext("vcpu"), domain.findtext("memory")) == ("2", str(24 * 1024))
        assert [disk.findtext("serial") for disk in domain.iter("disk")] == ["orlop-seed"]
        assert domain.find("devices/interface").get("type") == "user" and "can call out" in started.warning

    async def test_a_domain_that_is_not_ours_is_never_touched_even_under_our_name(
        self, driver, program, daemon
    ):
        launch = program(exits=0)
        await finish(driver, launch)
        ours = xml_of(daemon)
        ours.remove(ours.find("metadata"))
        with daemon.connect() as connection:
            theirs = connection.defineXML(ElementTree.tostring(ours, encoding="unicode"))
            try:
                before = theirs.XMLDesc()
                with pytest.raises(CouldNotStart, match="not this task's"):
                    await driver.start(launch)
                await driver.stop(launch.task_id, "", 0)
                await driver.remove(launch.task_id)
                assert theirs.XMLDesc() == before
            finally:
                theirs.undefine()

    async def test_guests_outlive_the_daemon(self, driver, program, daemon):
        launch = program()
        await run(driver, launch)
        waiting = asyncio.create_task(exit_of(driver, launch))
        await asyncio.to_thread(daemon.stop)
        try:
            with pytest.raises(Unavailable, match="libvirt does not answer"):
                await driver.volumes()
        finally:
            await asyncio.to_thread(daemon.start)
        await printed(driver, launch)
        assert not waiting.done()
        await driver.stop(launch.task_id, "", PATIENCE_S)
        assert await waiting == Exit(0)

    async def test_kvm_is_not_given_up_in_silence(self, site, daemon):
        driver = VmDriver(site, VmSettings(daemon.uri))
        with pytest.raises(Unavailable, match=r"cannot use KVM.*--vm-emulate"):
            await driver.open()
        await driver.close()


class TestDisks(OnLibvirt):
    async def test_a_disk_has_one_guest_at_a_time_and_outlives_it(self, driver, program):
        first, second = (program({"mounts": (DATA,)}) for _ in range(2))
        await run(driver, first)
        for state in ("running", "suspended"):
            with pytest.raises(CouldNotStart, match=f"attached to shop/web .task {first.task_id}"):
                await run(driver, second)
            with pytest.raises(Conflict):
                await driver.remove_volume(DATA.source)
            with pytest.raises(Conflict):
                await anext(driver.export_volume(DATA.source))
            if state == "running":
                assert await driver.suspend(first.task_id) == "", "its memory stays where its disk is"
        await driver.remove(first.task_id)

        exported = b"".join([chunk async for chunk in driver.export_volume(DATA.source)])
        await driver.remove_volume(DATA.source)
        await driver.import_volume("copy", chunks(exported))
        assert [volume.name for volume in await driver.volumes()] == ["copy"]
        await run(driver, program({"mounts": (msgspec.structs.replace(DATA, source="copy", external=True),)}))

    async def test_an_imported_volume_must_be_a_plain_disk(self, driver, program, tmp_path):
        cases = {
            "files": ({"note": b"text"}, "is not a disk"),
            "chained": ({"disk.qcow2": image_made(tmp_path, *CHAINED)}, "refers to another file"),
        }
        for name, (files, cause) in cases.items():
            await driver.import_volume(name, chunks(tar_of(files)))
            with pytest.raises(CouldNotStart, match=cause):
                await driver.prepare(program({"mounts": (msgspec.structs.replace(DATA, source=name),)}))


class TestSuspending(OnLibvirt):
    async def is_ticking(self, driver, launch):
        lines = await log_of(driver, launch)
        return await printed(driver, launch, "tick", after_ns=lines[-1].time_ns if lines else 0)

    async def test_its_own_disk_and_its_log_go_with_it(self, driver, open_driver, new_site, program):
        launch, other = program(marks=True), await open_driver(new_site())
        await run(driver, launch)
        await printed(driver, launch)
        await driver.suspend(launch.task_id)
        successor = successor_of(launch, paused=True)
        assert (await run(other, successor)).paused
        await driver.remove(launch.task_id)
        await other.stop(successor.task_id, "", PATIENCE_S)
        assert await text_of(other, successor) == "ready\n"
        rebooted = replace(successor, paused=False)
        assert await finish(other, rebooted) == Exit(1), "it finds the mark that it left"

    async def test_with_no_room_or_no_folder_to_save_in_it_runs_on(self, driver, program, folder, daemon):
        launch, saved = program(ticks=True), folder / "shared/suspended"
        await run(driver, launch)
        # The daemon alone sees this small disk, so it is the memory that does not fit.
        daemon.machine.shell('mount -t tmpfs -o size=8k tmpfs "$1"; mkdir "$1/$2"', saved, launch.task_id)
        try:
            with pytest.raises(Conflict, match="libvirt says"):
                await driver.suspend(launch.task_id)
        finally:
            daemon.machine.run(["umount", saved])
        assert await self.is_ticking(driver, launch) and not list(saved.iterdir())
        (folder / "shared/orlop-store").unlink()
        with pytest.raises(Conflict, match="no longer there"):
            await driver.suspend(launch.task_id)
        assert await self.is_ticking(driver, launch)

    async def test_a_failed_resume_leaves_it_to_be_resumed_again(self, driver, program, folder, daemon):
        launch = program(ticks=True)
        await run(driver, launch)
        await driver.suspend(launch.task_id)
        memory = folder / "shared/suspended" / launch.task_id / "memory"
        whole = memory.read_bytes()
        memory.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(CouldNotStart, match="libvirt says"):
            await run(driver, successor_of(launch))
        assert daemon.domains() == {} and list(await surveyed(driver)) == [launch.task_id]
        memory.write_bytes(whole)
        await run(driver, successor := successor_of(launch))
        assert await self.is_ticking(driver, successor)

    async def test_an_agent_may_die_at_any_step(self, open_driver, site, program, monkeypatch):
        """Each time, the next one is asked the same again, as its supervisor would."""
        launch = program(ticks=True)
        successor = successor_of(launch)

        async def after_deaths(call, *steps):
            for step in steps:
                driver = await open_driver(site)
                with monkeypatch.context() as patch, pytest.raises(Died):
                    patch.setattr(*step, die)
                    await call(driver)
            driver = await open_driver(site)
            await call(driver)
            return driver

        driver = await after_deaths(lambda d: run(d, launch), (HeldGuest, "let_run"), (Domain, "unpause"))
        assert await self.is_ticking(driver, launch)
        await after_deaths(lambda d: d.suspend(launch.task_id), (Domain, "save"), (Domain, "delete"))
        driver = await after_deaths(
            lambda d: run(d, successor), (HeldGuest, "restore"), (HeldGuest, "let_run")
        )
        assert await self.is_ticking(driver, successor)
