"""Stops every task of an agent that is not running. They start again with it, as after a reboot.

The `local` provider, which lives in a server, runs this as a program: DIRECTORY FORWARDER_DIRECTORY DRIVER...
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from orlop.agent.config import Config
from orlop.agent.drivers.base import Driver
from orlop.agent.identity import load_identity
from orlop.agent.inventory import make_drivers
from orlop.agent.memory import LocalTask, MemoryFiles
from orlop.agent.publishing import Publisher
from orlop.model.errors import Unavailable
from orlop.model.files import claim_folder
from orlop.model.spec import ServiceSpec


async def halt(config: Config) -> None:
    identity = load_identity(config.directory)
    if identity is None:
        return
    with claim_folder(config.directory, "agent"):
        Publisher(config.forwarder_directory or config.directory / "forwarder", identity.name).withdraw()
        files = MemoryFiles(config.directory)
        memory, bundles = files.load()
        known = {key: task for key, task in memory.tasks.items() if not task.is_stranger}
        specs = {
            key: bundles[task.revision].spec for key, task in memory.tasks.items() if task.revision in bundles
        }
        for name, driver in make_drivers(config, identity.owner, "127.0.0.1", no_blob).items():
            try:
                await driver.open()
                found = [item.task_id for item in await driver.survey()]
                await asyncio.gather(
                    *(_halt_task(driver, key, known.get(key), specs.get(key)) for key in found)
                )
            except Unavailable:
                if any(task.driver == name and not task.finished for task in memory.tasks.values()):
                    raise
            finally:
                await driver.close()
        memory.tasks = {key: replace(task, boot_id="") for key, task in known.items()}
        files.save(files.unsaved(memory, bundles))


async def _halt_task(driver: Driver, task_id: str, task: LocalTask | None, spec: ServiceSpec | None) -> None:
    await driver.stop(task_id, *((spec.task.stop_signal, spec.task.stop_grace_s) if spec else ("", 10)))
    # Jobs keep their logs, as do processes, whose remains clutter nobody's engine. Guests keep their disks.
    if not (task and spec and (spec.mode.is_job or task.driver != "docker")):
        await driver.remove(task_id)


def no_blob(digest: str) -> AsyncIterator[bytes]:
    raise Unavailable("there is no server to fetch from")


if __name__ == "__main__":
    directory, forwarder, *drivers = sys.argv[1:]
    asyncio.run(halt(Config(Path(directory), drivers=tuple(drivers), forwarder_directory=Path(forwarder))))
