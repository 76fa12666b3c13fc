"""Mounts, configs and secrets."""

import os
import posixpath
from pathlib import Path

from msgspec.structs import replace

from orlop.compose import files
from orlop.compose.problems import Report, quote
from orlop.compose.project import Project
from orlop.compose.tree import Map
from orlop.model.errors import Invalid
from orlop.model.limits import MAX_CONTENT_BYTES
from orlop.model.spec import File, Mount, ServiceSpec
from orlop.model.units import format_size

_NETWORK_FILE_SYSTEMS = {
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "smbfs",
    "ceph",
    "glusterfs",
    "lustre",
    "davfs",
    "sshfs",
}


def mounts(service: Map, project: Project, local: bool, report: Report) -> list[Mount]:
    result = []
    for entry in service.seq("volumes"):
        with report.catching(entry.place):
            result.append(_mount(entry, project, local, report))
    return result


def _mount(entry: Map, project: Project, local: bool, report: Report) -> Mount:
    kind = entry["type"]
    if not entry["target"].startswith("/"):
        hint = "A name of one letter is read as a Windows drive." if entry["target"][1:2] == ":" else ""
        raise Invalid(f"the target {quote(entry['target'])} is not an absolute path", hint)
    if kind not in ("volume", "bind", "tmpfs"):
        raise Invalid(f"mounts of type {kind} are not supported", "Use volume, bind or tmpfs.")
    for other in ("volume", "bind", "tmpfs"):
        if other != kind and entry.map(other).keys() - {"selinux"}:
            report.warn(entry.at(other), f"options for a {other} are ignored on a {kind}")
    mount = Mount(kind, **entry.pick("target read_only"), **entry.map("bind").pick("selinux"))
    if kind == "volume":
        mount = _volume(mount, entry, project.model)
    elif kind == "bind":
        mount = _bind(mount, entry, project.directory, local, report)
    else:
        mount = replace(mount, **entry.map("tmpfs").pick(tmpfs_bytes="size", tmpfs_mode="mode"))
    return replace(mount, **entry.map("x-orlop").pick("shared", disk_bytes="size"))


def _volume(mount: Mount, entry: Map, model: Map) -> Mount:
    mount = replace(mount, **entry.map("volume").pick("labels subpath", no_copy="nocopy"))
    if not entry.get("source"):
        return mount
    volume = model["volumes"][entry["source"]]
    return replace(
        mount,
        shared=volume.map("x-orlop").get("shared", _is_shared(volume)),
        labels={**volume.map("labels"), **mount.labels},
        **volume.map("x-orlop").pick(disk_bytes="size"),
        **volume.pick("external driver", source="name", driver_options="driver_opts"),
    )


def _is_shared(volume: Map) -> bool:
    file_system = volume.map("driver_opts").get("type", "").lower().removeprefix("fuse.")
    return volume.get("driver", "") not in ("", "local") or file_system in _NETWORK_FILE_SYSTEMS


def _bind(mount: Mount, entry: Map, directory: Path, local: bool, report: Report) -> Mount:
    if not entry["source"].startswith("/"):
        raise Invalid(f"{quote(entry['source'])} is a Windows path, and nodes run Linux")
    source = os.path.normpath(entry["source"])
    options = entry.map("bind")
    mount = replace(mount, **options.pick("propagation"))
    # With the project at the root, everything would lie inside it, the engine's socket included.
    inside = Path(source).is_relative_to(directory) and directory != directory.parent
    if not entry["_relative"] and (not inside or entry.map("x-orlop").get("shared")):
        if options.get("create_host_path"):
            report.warn(options.at("create_host_path"), "is ignored", "The path must exist on the node.")
        return replace(mount, source=source)
    if not os.path.exists(source):
        if options.get("create_host_path") is False:
            raise Invalid(f"{files.shown(Path(source))} does not exist")
        report.warn(
            entry.place, f"{files.shown(Path(source))} does not exist, so it starts as an empty folder"
        )
    return replace(
        mount, kind="project", source=os.path.relpath(source, directory), local_path=source if local else ""
    )


def join_written_folders(specs: tuple[ServiceSpec, ...], directory: Path) -> tuple[ServiceSpec, ...]:
    """Makes a shipped mount that lies in a folder which the app writes a view of that one folder.

    Shipped apart, it would be a copy of its own, and would never show what is written.
    """

    def place(mount: Mount) -> Path:
        return Path(os.path.normpath(directory / mount.source))

    def is_shipped(mount: Mount) -> bool:
        return mount.kind == "project" and not mount.local_path

    written = {
        place(m): m.source for spec in specs for m in spec.task.mounts if is_shipped(m) and not m.read_only
    }

    def joined(mount: Mount) -> Mount:
        path = place(mount)
        outer = next((folder for folder in (*reversed(path.parents), path) if folder in written), None)
        if outer is None or not is_shipped(mount):
            return mount
        subpath = "" if path == outer else str(path.relative_to(outer))
        return replace(mount, source=written[outer], subpath=subpath, live=mount.read_only)

    if not written:
        return specs
    return tuple(
        replace(spec, task=replace(spec.task, mounts=tuple(map(joined, spec.task.mounts)))) for spec in specs
    )


def delivered_files(service: Map, report: Report) -> tuple[File, ...]:
    result = []
    for section, folder in (("configs", "/"), ("secrets", "/run/secrets")):
        for use in service.seq(section):
            with report.catching(use.place):
                file = File(
                    name=use["source"],
                    target=posixpath.normpath(posixpath.join(folder, use.get("target") or use["source"])),
                    content=f"{section}/{use['source']}",
                    secret=section == "secrets",
                    uid=_owner(use, "uid"),
                    gid=_owner(use, "gid"),
                    **use.pick("mode"),
                )
                if file.mode > 0o7777:
                    raise Invalid(f"0{file.mode:o} is not a file's mode", "Write it like 0440.")
                result.append(file)
    return tuple(result)


def _owner(use: Map, key: str) -> int:
    text = use.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise Invalid(f"the {key} {quote(text)} is not a number")
    return int(text)


def check_has_source(definition: Map, report: Report) -> bool:
    for key in ("external", "driver"):
        if definition.get(key):
            hint = "Give it a `file` or an `environment` variable instead; Orlop stores it encrypted."
            report.error(
                definition.at(key), "Orlop cannot read secrets or configs that are kept elsewhere", hint
            )
            return False
    if "environment" in definition and "_value" not in definition:
        message = "the variable that it names is not set"
        report.error(definition.at("environment"), message, "Set it in the shell or in .env.")
        return False
    return True


def contents(keys: set[str], model: Map, report: Report) -> dict[str, bytes]:
    """The bytes behind each `File.content`."""
    result = {}
    for key in sorted(keys):
        section, _, name = key.partition("/")
        definition = model[section][name]
        if check_has_source(definition, report):
            with report.catching(definition.at("file")):
                result[key] = _content(definition)
                report.grow(definition.place, 0, len(result[key]))
    return result


def _content(definition: Map) -> bytes:
    if "file" in definition:
        return files.read_bytes(Path(definition["file"]), MAX_CONTENT_BYTES)
    content = os.fsencode(definition["_value" if "environment" in definition else "content"])
    if len(content) > MAX_CONTENT_BYTES:
        raise Invalid(f"is larger than the limit of {format_size(MAX_CONTENT_BYTES)}")
    return content
