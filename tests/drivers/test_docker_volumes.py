import io
import tarfile
from dataclasses import replace

import pytest

from orlop.model.errors import Conflict, CouldNotStart, Invalid, NotFound, Unavailable
from orlop.model.node import VolumeReport
from orlop.model.spec import Mount
from orlop.model.volumes import anonymous_name
from tests.drivers.contract import POLITE, chunks, finish, run, tar_of, text_of, unique
from tests.drivers.docker_fixtures import OnBothEngines, OnDocker, leftovers


async def names(driver):
    return [report.name for report in await driver.volumes()]


class TestVolumes(OnBothEngines):
    async def test_the_images_own_volumes_pass_to_the_next_task(self, driver, task, lab, volume_names):
        image = lab.push(f"{unique('db')}:1", {"data/seed": "seed\n"}, Volumes={"/data/": {}, "/cache": {}})
        app = unique("app")
        volume_names.append(name := anonymous_name(app, "web", 1, "/data"))
        script = "echo run >> /data/seed; cat /data/seed"
        for expected in ("seed\nrun\n", "seed\nrun\nrun\n"):
            launch = replace(task(script, image=image, mounts=(Mount("tmpfs", "/cache/"),)), app=app)
            assert (await run(driver, launch)).image_volumes == (name,)
            assert await text_of(driver, launch, follow=True) == expected
            await driver.remove(launch.task_id)

    async def test_a_volume_has_its_options_and_the_labels_of_compose(self, driver, task, host, volume_names):
        volume_names.append(name := f"shop_{(key := unique('data'))}")
        options = {"type": "tmpfs", "device": "tmpfs", "o": "mode=755"}
        mount = Mount("volume", "/data", name, read_only=True, driver_options=options, labels={"keep": "yes"})
        launch = task("grep ' /data ' /proc/mounts | cut -d, -f1", mounts=(mount,))
        await finish(driver, launch)
        assert await text_of(driver, launch) == "tmpfs /data tmpfs ro\n"
        assert host.inspect(name, "volume")["Labels"] == {
            "com.docker.compose.project": "shop",
            "com.docker.compose.volume": key,
            "keep": "yes",
        }

    async def test_a_missing_external_volume_is_refused_and_not_made(self, driver, task, new_volume):
        launch = task("true", mounts=(Mount("volume", "/data", name := new_volume(), external=True),))
        for step in (driver.prepare, driver.start):
            with pytest.raises(CouldNotStart, match=f"external volume {name} is not on the node"):
                await step(launch)
        assert name not in await names(driver)

    async def test_the_report_names_strangers_and_omits_their_anonymous_volumes(
        self, driver, task, host, lab, new_volume
    ):
        ours, theirs, stranger = new_volume(), new_volume(), unique("stranger")
        before = set(await driver.volumes())
        await run(driver, task(POLITE, mounts=(Mount("volume", "/data", ours),)))
        mounts = ["-v", f"{theirs}:/data", "-v", "/anonymous"]
        host.docker("run", "-d", "--network=none", "--name", stranger, *mounts, lab.image, "sh", "-c", POLITE)
        try:
            assert set(await driver.volumes()) - before == {
                VolumeReport(ours),
                VolumeReport(theirs, stranger),
            }
            with pytest.raises(Conflict, match=stranger):
                await driver.remove_volume(theirs)
        finally:
            host.docker("rm", "-fv", stranger)

    async def test_a_copy_keeps_owners_and_modes(self, driver, task, new_volume, host, site):
        original, copy = new_volume(), new_volume()
        script = "cd /data; echo x > note; chown 12:34 note; chmod 640 note; chown 56:78 .; chmod 750 ."
        await finish(driver, task(script, mounts=(Mount("volume", "/data", original),)))
        await driver.import_volume(copy, driver.export_volume(original))
        exported = b"".join([chunk async for chunk in driver.export_volume(copy)])
        with tarfile.open(fileobj=io.BytesIO(exported)) as tar:
            assert not [name for name in tar.getnames() if name.startswith("/")]
        launch = task("stat -c '%u %g %a' /data/note /data", mounts=(Mount("volume", "/data", copy),))
        await finish(driver, launch)
        note, top = (await text_of(driver, launch)).splitlines()
        assert note == "12 34 640"
        assert top == "56 78 750" or host.engine == "podman"
        assert host.docker("ps", "-aq", "-f", f"label=orlop.helper={site.owner}") == ""

    async def test_a_broken_import_leaves_nothing(self, driver, new_volume, host, site):
        tar = tar_of({"big": bytes(300_000), "last": b"x"})

        async def broken():
            yield tar[:200_000]
            raise Unavailable("the client went away")

        name = new_volume()
        with pytest.raises(Unavailable, match="the client went away"):
            await driver.import_volume(name, broken())
        with pytest.raises(Invalid, match="cut short"):
            await driver.import_volume(name, chunks(tar[:200_000]))
        with pytest.raises(Invalid, match="not a tar"):
            await driver.import_volume(name, chunks(b"words " * 200))
        assert name not in await names(driver)
        assert leftovers(host, site) == []

    async def test_a_broken_import_into_an_empty_volume_says_what_it_left(self, driver, new_volume, host):
        host.docker("volume", "create", name := new_volume())
        with pytest.raises(Invalid, match=f"cut short.*{name} may now hold a part of the data"):
            await driver.import_volume(name, chunks(tar_of({"big": b"x" * 300_000})[:200_000]))
        assert name in await names(driver)

    async def test_a_name_means_that_volume_only(self, driver, new_volume):
        await driver.import_volume(name := new_volume(), chunks(tar_of({"note": b"x"})))
        for other in (name[:-1], f"x/../{name}", f"{name}?force=1", f"{name}#"):
            with pytest.raises(NotFound):
                await driver.remove_volume(other)
        with pytest.raises(Invalid):
            await driver.import_volume("a/b", chunks(tar_of({})))
        assert name in await names(driver)


class TestOnDocker(OnDocker):
    async def test_the_helper_of_a_dead_agent_is_cleared_away(self, open_driver, site, new_volume, host):
        first = await open_driver(site)
        await first.import_volume(name := new_volume(), chunks(tar_of({"big": bytes(2**20)})))
        export = first.export_volume(name)
        await anext(export)
        await first.close()
        await export.aclose()
        assert leftovers(host, site) != []
        await (await open_driver(site)).remove_volume(name)
        assert leftovers(host, site) == []
