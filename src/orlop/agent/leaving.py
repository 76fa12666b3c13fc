"""`orlop agent leave`: takes all that an agent added off its machine, except for data and images."""

import shutil
from contextlib import closing
from dataclasses import replace
from typing import IO

from orlop.agent.config import Config
from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.halt import halt, no_blob
from orlop.agent.identity import forget_identity, load_identity
from orlop.agent.inventory import make_drivers
from orlop.agent.memory import MemoryFiles
from orlop.agent.network import joining, kernel
from orlop.agent.network.saving import PictureFile
from orlop.model.errors import Conflict, NotFound, Unavailable
from orlop.model.files import claim_folder
from orlop.model.status import TaskState
from orlop.model.units import plural


async def leave(config: Config, force: bool) -> str:
    """Returns the node's name. If it fails part of the way, it can be run again."""
    identity = load_identity(config.directory)
    if identity is None:
        raise NotFound(
            f"no agent has joined a cluster from {config.directory}", "Name its folder with --dir."
        )
    files, network = MemoryFiles(config.directory), config.directory / "network"
    with _claim(config):
        tasks = files.load()[0].tasks.values()
    config = replace(config, drivers=tuple(dict.fromkeys((*config.drivers, *(t.driver for t in tasks)))))
    # A guest that is suspended in a shared folder no longer needs this node, and must outlive it.
    shared = {task.id for task in tasks if task.status.saved_in}
    alive = [task for task in tasks if not task.finished or task.status.state is TaskState.SUSPENDED]
    if (running := [task for task in alive if task.id not in shared]) and not force:
        raise Conflict(
            f"{identity.name} still has {plural(len(running), 'task')}",
            f"Start its agent and run `orlop node drain {identity.name}`, or pass --force to stop them.",
        )
    await halt(config)
    drivers = make_drivers(config, identity.owner, "127.0.0.1", no_blob)
    is_joined = PictureFile(network).load().held is not None
    with _claim(config):
        try:
            for name, driver in drivers.items():
                try:
                    await driver.open()
                except Unavailable:
                    if name == "docker" and is_joined:
                        raise  # The engine would make the bridge again at its next start.
                    continue
                for found in await driver.survey():
                    if found.task_id not in shared:
                        await driver.remove(found.task_id)
            if is_joined:
                engine = drivers.get("docker")
                with closing(joining.claim_machine()):
                    await kernel.dismantle(engine if isinstance(engine, DockerDriver) else None, network)
        finally:
            for driver in drivers.values():
                await driver.close()
        shutil.rmtree(network, ignore_errors=True)
        files.forget()
        forget_identity(config.directory)
    return identity.name


def _claim(config: Config) -> IO[str]:
    try:
        return claim_folder(config.directory, "agent")
    except Conflict:
        raise Conflict("the agent is running", "Stop it first.") from None
