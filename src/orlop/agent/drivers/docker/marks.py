"""The names and labels by which we know what is ours."""

import hashlib
import re

from orlop.agent.drivers.base import Launch

OWNER = "orlop.owner"
CLUSTER = "orlop.cluster"
INCARNATION = "orlop.incarnation"
APP = "orlop.app"
SERVICE = "orlop.service"
SLOT = "orlop.slot"
TASK = "orlop.task"
RECORD = "orlop.record"
HELPER = "orlop.helper"  # On a container that is never started, and only gives access to a volume.
FILES = "orlop.files"  # On the volume that holds a task's configs and secrets.


def labels(owner: str, launch: Launch) -> dict[str, str]:
    return {
        OWNER: owner,
        CLUSTER: launch.cluster_id,
        INCARNATION: launch.incarnation,
        APP: launch.app,
        SERVICE: launch.service,
        SLOT: str(launch.slot),
        TASK: launch.task_id,
    }


def container_name(owner: str, launch: Launch) -> str:
    """The same for each attempt, so that the engine itself refuses a second container for one task."""
    return plain(f"{launch.app}-{launch.service}-{launch.slot}-{digest(owner, launch.task_id)}")


def plain(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_.-]", "-", name).lstrip("_.-")


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]
