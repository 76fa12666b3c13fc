"""For drivers whose tasks see the node's folders: files and volumes.

The scripts find them under "$ORLOP_ROOT", which is unset in a container.
"""

import io
import posixpath
import tarfile
from dataclasses import replace

import pytest

from orlop.agent.drivers.base import Exit
from orlop.model.errors import Conflict, NotFound
from orlop.model.spec import File, Mount
from tests.drivers.contract.support import POLITE, DriverFixtures, chunks, finish, run, tar_of, text_of


class Folders(DriverFixtures):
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
