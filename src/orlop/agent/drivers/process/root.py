"""A task's own folder, ORLOP_ROOT, where its mounts, configs and secrets appear.

Mounts are links to other people's data, and an earlier run may have left links anywhere. So nothing here
writes through a path: each step goes from one open folder to the next, and follows no link.
"""

import os
import posixpath
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from orlop.agent.archive import delete, folder_beneath
from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.process.keeper import Program, User
from orlop.agent.drivers.process.volumes import Volumes
from orlop.model.errors import CouldNotStart
from orlop.model.spec import File, Mount


class Root:
    def __init__(self, path: Path, launch: Launch, program: Program, volumes: Volumes) -> None:
        self._path = path
        self._launch = launch
        self._spec = launch.spec
        self._program = program
        self._user = program["user"]
        self._volumes = volumes

    def check(self) -> None:
        """Raises what would keep the task from starting, as far as that can be known. It changes nothing."""
        self._check_targets()
        for mount in self._spec.mounts:
            if mount.kind == "volume":
                self._volumes.check(mount)
            elif mount.kind != "tmpfs" and not os.path.exists(mount.source):
                raise CouldNotStart(
                    f"the bind source {mount.source} does not exist on this node",
                    "Create it, or mend the path.",
                )
        for file in self._spec.files:
            if file.content not in self._launch.contents:
                raise CouldNotStart(f"the content of {file.name} did not reach this node", "Deploy again.")
        if (folder := self._outside(self._program["folder"])) and not os.path.isdir(folder):
            raise CouldNotStart(
                f"the working_dir {folder} is not a folder on this node",
                "An absolute path is one on the node; a relative one is under ORLOP_ROOT, as mounts are.",
            )
        self._check_program()

    def build(self) -> None:
        if self._launch.fresh:
            delete(self._path)
        self._path.parent.mkdir(0o700, exist_ok=True)
        self._path.mkdir(0o700, exist_ok=True)
        if self._user:
            self._path.parent.chmod(0o711)
            os.chown(self._path, self._user["uid"], self._user["gid"])
        for mount in self._spec.mounts:
            self._place_mount(mount)
        for file in self._spec.files:
            self._place_file(file)
        folder = Path(self._program["folder"])
        if self._outside(str(folder)) is None and not folder.is_dir():
            with folder_beneath(self._path, folder.relative_to(self._path).parts, _owner(self._user)):
                pass

    def _check_targets(self) -> None:
        targets = sorted(_parts(mount.target) for mount in self._spec.mounts if mount.kind != "tmpfs")
        targets += [_parts(file.target) for file in self._spec.files]
        inner = targets + [_parts(mount.target) for mount in self._spec.mounts if mount.kind == "tmpfs"]
        if () in inner:
            raise CouldNotStart("nothing can be mounted at / of a process task", "Choose a folder below it.")
        for index, outer in enumerate(targets):
            for other in inner[:index] + inner[index + 1 :]:
                if other[: len(outer)] == outer:
                    raise CouldNotStart(
                        f"/{'/'.join(other)} lies within /{'/'.join(outer)}, so it would be written there",
                        "A process task's mounts are links and cannot nest. Give them separate targets.",
                    )

    def _check_program(self) -> None:
        name, search = self._program["argv"][0], self._program["environment"]["PATH"]
        for folder in [""] if "/" in name else search.split(":"):
            path = self._outside(os.path.join(self._program["folder"], folder, name))
            if path is None or shutil.which(path):
                return
        if "/" in name and os.path.exists(path or ""):
            raise CouldNotStart(f"{name} is not executable", "Run `chmod +x` on it, or name its interpreter.")
        where = "" if "/" in name else f" in {search}"
        raise CouldNotStart(
            f"there is no program {name}{where} on this node", "Install it, or mend the command."
        )

    def _outside(self, path: str) -> str | None:
        """Where the task will find `path`. None if that is in its own folder or a volume, yet to be made."""
        normal, root = f"{os.path.normpath(path)}/", f"{self._path}/"
        if not normal.startswith(root):
            return path
        parts = _parts(normal.removeprefix(root))
        for mount in self._spec.mounts:
            target = _parts(mount.target)
            if mount.kind in ("bind", "project") and parts[: len(target)] == target:
                return os.path.join(mount.source, *parts[len(target) :])
        return None

    def _place_mount(self, mount: Mount) -> None:
        *above, name = _parts(mount.target)
        source = self._volumes.provide(mount, _owner(self._user)) if mount.kind == "volume" else mount.source
        with folder_beneath(self._path, above, _owner(self._user)) as folder:
            delete(name, folder)
            if mount.kind == "tmpfs":
                os.mkdir(name, dir_fd=folder)
                if owner := _owner(self._user):
                    os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
            else:
                os.symlink(source, name, dir_fd=folder)

    def _place_file(self, file: File) -> None:
        *above, name = _parts(file.target)
        with folder_beneath(self._path, above, _owner(self._user)) as folder:
            delete(name, folder)
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as out:
                out.write(self._launch.contents[file.content])
                if not os.geteuid():
                    with suppress(OSError):  # The root of a user namespace has only some ids.
                        os.fchown(out.fileno(), file.uid, file.gid)
                os.fchmod(out.fileno(), file.mode & 0o777)


def check_reachable(directory: Path, user: User) -> None:
    """Refuses a user who could not pass through the folders above the driver's."""
    for folder in directory.parents:
        status = folder.stat()
        bit = stat.S_IXOTH
        if status.st_uid == user["uid"]:
            bit = stat.S_IXUSR
        elif status.st_gid in user["groups"]:
            bit = stat.S_IXGRP
        if user["uid"] and not status.st_mode & bit:
            raise CouldNotStart(
                f"user {user['uid']} could not reach its mounts and files, because {folder} is closed to it",
                f"Run `chmod o+x {folder}`, or keep the agent's state elsewhere.",
            )


def _parts(target: str) -> tuple[str, ...]:
    """As in a container, `..` stops at the root."""
    return tuple(filter(None, posixpath.normpath(f"/{target}").split("/")))


def _owner(user: User | None) -> tuple[int, int] | None:
    return (user["uid"], user["gid"]) if user else None
