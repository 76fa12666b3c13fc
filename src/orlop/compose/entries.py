"""The shapes of the entries that need more than a table of keys to describe."""

import posixpath
import re
from typing import Any

from orlop.compose import files, short_forms
from orlop.compose.problems import Place, Report, quote
from orlop.compose.shapes import List, Pairs, Reader, Record, Shape, Text, as_node
from orlop.compose.syntax import Node
from orlop.compose.tree import Map, Seq
from orlop.compose.values import Boolean, Integer
from orlop.model.errors import Invalid


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name):
        raise Invalid("a name may hold only letters, digits and . _ -")


class MountEntry(Record):
    def read(self, node: Node, at: Place, reader: Reader) -> Map:
        unknown_options: list[str] = []
        if isinstance(node.value, str):
            long, unknown_options = short_forms.mount(node.value)
            node = as_node(long, node.line)
        mount = super().read(node, at, reader)
        mount["_unknown_options"] = unknown_options
        if target := mount.get("target"):
            mount["target"] = posixpath.normpath(re.sub("^/+", "/", target))
        source = mount.get("source")
        if mount.get("type") == "bind" and source is not None and not short_forms.is_windows_path(source):
            if not source:
                reader.report.warn(mount.at("source"), "is empty, so the project's own folder is mounted")
            mount["_relative"] = not source.startswith(("/", "~"))
            mount["source"] = files.absolute(source, reader.directory, reader.home)
        return mount


class BindOptions(Record):
    def show(self, value: Map, as_yaml: bool) -> Any:
        shown = super().show(value, as_yaml)
        if shown.pop("create_host_path", None) is None and "create_host_path" in value:
            shown["create_host_path"] = False
        return shown


class BlockDevice(Record):
    def show(self, value: Map, as_yaml: bool) -> Any:
        shown = super().show(value, as_yaml)
        return shown if as_yaml else {key.title(): item for key, item in shown.items()}


class Logging(Record):
    def merge(self, base: Map, over: Map) -> Map:
        """One driver's options mean nothing to another."""
        drivers = {options["driver"] for options in (base, over) if "driver" in options}
        return super().merge(base, over) if len(drivers) < 2 or "driver" in over.dropped else over


class Subnets(List):
    def merge(self, base: Seq, over: Seq) -> Seq:
        """The later list decides which subnets there are, and each inherits from its earlier self."""
        earlier = {pool.get("subnet"): pool for pool in base}
        result = Seq()
        for pool, at in over.placed():
            result.add(self.item.merge(earlier.get(pool.get("subnet"), pool), pool), at)
        return result


class Hook(Record):
    def show(self, value: Map, as_yaml: bool) -> Any:
        return {"command": None, **super().show(value, as_yaml)}


class NameServers(List):
    def complete(self, value: Seq, report: Report) -> Seq:
        """An empty entry is what `${DNS:-}` leaves."""
        result = Seq()
        for address, at in value.placed():
            if address:
                result.add(address, at)
        return super().complete(result, report)


class VolumeDefinition(Record):
    def read(self, node: Node, at: Place, reader: Reader) -> Map:
        volume = super().read(node, at, reader)
        options = volume.map("driver_opts")
        if volume.get("driver") == "local" and options.get("o") == "bind" and options.get("device"):
            options["device"] = files.absolute(options["device"], reader.directory, reader.home)
        return volume


class Ulimit(Shape):
    """One number for both limits, or a mapping of the two."""

    what = "a number, or a mapping with soft and hard"
    _pair = Record({"soft": Integer(), "hard": Integer()}, required=("soft", "hard"))

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        return (self._pair if isinstance(node.value, dict) else Integer()).read(node, at, reader)

    def merge(self, base: Any, over: Any) -> Any:
        return self._pair.merge(base, over) if isinstance(base, Map) and isinstance(over, Map) else over

    def complete(self, value: Any, report: Report) -> Any:
        return self._pair.complete(value, report) if isinstance(value, Map) else value

    def show(self, value: Any, as_yaml: bool) -> Any:
        if as_yaml:
            return value
        return self._pair.show(value, as_yaml) if isinstance(value, Map) else value or {}


class ExtraHosts(List):
    what = "a mapping or a list of NAME=ADDRESS"

    def read(self, node: Node, at: Place, reader: Reader) -> Seq:
        if isinstance(node.value, dict):
            addresses = Map(at)
            for name, item in node.value.items():
                reader.read_into(addresses, name, List(Text(), single=True), item)
            entries = [
                Node(f"{name}={address}", place.line)
                for name in addresses
                for address, place in addresses.seq(name).placed()
            ]
            node = Node(entries, node.line)
        return super().read(node, at, reader)

    def show(self, value: Seq, as_yaml: bool) -> Any:
        return sorted(value)


class Environment(Pairs):
    def read(self, node: Node, at: Place, reader: Reader) -> Map:
        variables = super().read(node, at, reader)
        if isinstance(node.value, list):
            for name in variables:
                if name != name.rstrip():
                    reader.report.error(variables.at(name), "the name ends in a space", "Write NAME=value.")
        return variables


class SshKeys(Pairs):
    def complete(self, value: Map, report: Report) -> Map:
        for name, path in value.items():
            if not path and name != "default":
                report.error(value.at(name), "needs the path of a key", "Only `default` stands alone.")
        return value

    def show(self, value: Map, as_yaml: bool) -> Any:
        return [f"{name}={path}" if path else name for name, path in value.items()]


class DeviceCount(Shape):
    what = "a number or 'all'"

    def read(self, node: Node, at: Place, reader: Reader) -> int:
        return -1 if str(node.value).lower() == "all" else Integer().read(node, at, reader)


class Gpus(List):
    what = "'all' or a list"

    def read(self, node: Node, at: Place, reader: Reader) -> Seq:
        return super().read(as_node([{"count": -1}], node.line) if node.value == "all" else node, at, reader)


class OneOrMany(List):
    def read(self, node: Node, at: Place, reader: Reader) -> Seq:
        return super().read(node if isinstance(node.value, list) else Node([node], node.line), at, reader)


class External(Shape):
    """A switch, or the older mapping that also holds the name."""

    what = "true or false"

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        if not isinstance(node.value, dict):
            return Boolean().read(node, at, reader)
        reader.report.warn(at, "external.name is deprecated", "Write `external: true` beside `name`.")
        return Record({"name": Text()}).read(node, at, reader)


def check_resource(resource: Map, report: Report) -> None:
    """For a top-level network, volume, config or secret."""
    if isinstance(old := resource.get("external"), Map):
        resource["external"] = True
        if old.get("name") and resource.setdefault("name", old["name"]) != old["name"]:
            report.error(old.place, "external.name and name differ", "Keep only name.")


def check_volume(volume: Map, report: Report) -> None:
    check_resource(volume, report)
    for key in ("driver", "driver_opts", "labels"):
        if volume.get("external") and key in volume:
            report.error(volume.at(key), "an external volume is not created here, so it cannot have this")


def check_content(definition: Map, report: Report) -> None:
    check_resource(definition, report)
    sources = [key for key in ("file", "environment", "content") if key in definition]
    if len(sources) > 1:
        report.error(definition.at(sources[1]), f"cannot be combined with {quote(sources[0])}")
    elif not (sources or definition.get("external") or definition.damaged):
        hint = "Give it a `file` or an `environment` variable, or, for a config, `content`."
        report.error(definition.place, "has no source", hint)


def check_device_request(request: Map, report: Report) -> None:
    if "device_ids" not in request:
        request.setdefault("count", -1)
    elif "count" in request:
        report.error(request.at("count"), "cannot be combined with 'device_ids'")


def check_build(build: Map, report: Report) -> None:
    if "dockerfile_inline" not in build:
        build.setdefault("dockerfile", "Dockerfile")
    elif build.get("dockerfile") and build["dockerfile_inline"]:
        report.error(build.at("dockerfile_inline"), "cannot be combined with 'dockerfile'")


def check_mount(mount: Map, report: Report) -> None:
    if mount["type"] == "bind" and not mount.get("source") and not mount.damaged:
        report.error(mount.place, "a bind mount needs a 'source'")


def check_secret_use(secret: Map, report: Report) -> None:
    secret.setdefault("target", f"/run/secrets/{secret['source']}")


def check_watch(rule: Map, report: Report) -> None:
    if rule["action"].startswith("sync") and not rule.get("target") and not rule.damaged:
        report.error(rule.place, f"{rule['action']} needs a 'target'")
