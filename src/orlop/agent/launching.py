"""Turns a revision into what a driver needs to start one task of it on this node."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from orlop.agent.drivers.base import Launch
from orlop.agent.memory import LocalTask
from orlop.agent.projects import Projects
from orlop.model.errors import CouldNotStart
from orlop.model.spec import Mount, TaskSpec
from orlop.model.templates import expand
from orlop.model.units import format_number
from orlop.model.volumes import anonymous_name, slot_values
from orlop.model.wire import Bundle


@dataclass
class Launcher:
    node: str
    hostname: str
    platform: str
    gpus: tuple[str, ...]  # By the index that placement gives them.
    projects: Projects
    api_url: str

    async def launch(self, task: LocalTask, bundle: Bundle, *, is_trial: bool = False) -> Launch:
        spec, values = bundle.spec.task, self._values(task)
        if any(index >= len(self.gpus) for index in task.devices):
            raise CouldNotStart(
                "a GPU that it was given has gone from the node", "Check the node's NVIDIA driver."
            )

        def filled(text: str) -> str:
            return expand(text, values, bundle.spec.labels)

        own = {key: filled(value) for key, value in spec.environment.items()}
        mounts = [
            await self._mount(task, replace(mount, source=filled(mount.source)), spec, is_trial)
            for mount in spec.mounts
        ]
        return Launch(
            task.id,
            task.cluster,
            task.incarnation,
            task.app,
            task.service,
            task.slot,
            replace(
                spec,
                environment=self._environment(task, bundle) | own,
                hostname=filled(spec.hostname),
                mounts=tuple(mounts),
            ),
            tuple(self.gpus[index] for index in task.devices),
            bundle.contents,
            bundle.login,
            task.fresh,
            task.resumes,
            task.freeze.kind == "pause",
        )

    def _values(self, task: LocalTask) -> dict[str, str]:
        system, _, architecture = self.platform.partition("/")
        # As in Swarm, a global task's slot is its node.
        slot = str(task.slot or self.node)
        return slot_values(task.app, task.service, task.slot) | {
            ".Node.ID": self.node,
            ".Node.Hostname": self.hostname,
            ".Node.Platform.OS": system,
            ".Node.Platform.Architecture": architecture,
            ".Task.ID": task.id,
            ".Task.Name": f"{task.app}_{task.service}.{slot}.{task.id}",
            ".Task.Slot": slot,
        }

    def _environment(self, task: LocalTask, bundle: Bundle) -> dict[str, str]:
        reserved = {
            f"ORLOP_RESERVED_{re.sub('[^A-Z0-9]', '_', name.upper())}": format_number(amount)
            for name, amount in bundle.spec.task.reservations.items()
        }
        return reserved | {
            "ORLOP_APP": task.app,
            "ORLOP_SERVICE": task.service,
            "ORLOP_SLOT": str(task.slot),
            "ORLOP_TASK": task.id,
            "ORLOP_NODE": self.node,
            "ORLOP_API_URL": self.api_url,
        }

    async def _mount(self, task: LocalTask, mount: Mount, spec: TaskSpec, is_trial: bool) -> Mount:
        if mount.kind == "project":
            path = await self.projects.path_of(task.app, mount, is_trial=is_trial)
            return replace(
                mount, kind="bind", source=str(path), subpath="", blob="", local_path="", live=False
            )
        if mount.kind == "volume" and not (mount.source or spec.scratch_volumes):
            return replace(mount, source=anonymous_name(task.app, task.service, task.slot, mount.target))
        return mount
