"""Several files into one model: overrides, `include` and `extends`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orlop.compose import files, schema, syntax
from orlop.compose.dotenv import read_env_file
from orlop.compose.interpolation import interpolate_node
from orlop.compose.problems import Place, Report, quote, suggest
from orlop.compose.shapes import Reader
from orlop.compose.syntax import Node
from orlop.compose.tree import Map, weigh
from orlop.model.errors import Invalid
from orlop.model.limits import MAX_NESTING, MAX_SERVICES

_FILE_COST = 100  # In YAML nodes, so that small files that include each other twice over meet the limit soon.


@dataclass(frozen=True)
class Source:
    """A parsed file."""

    path: Path
    name: str
    documents: list[Node]


def read_source(path: Path, named_at: Place, report: Report) -> Source:
    try:
        text = files.read_text(path)
    except Invalid as error:
        raise report.fatal(named_at, error.message, error.hint) from error
    name = files.shown(path)
    report.grow(named_at, _FILE_COST, len(text))
    documents = [node for node in syntax.parse(text, name, report) if node.value is not None]
    for node in documents:
        if not isinstance(node.value, dict):
            raise report.fatal(
                Place(name, node.line), "a Compose file must be a mapping", "Start with `services:`."
            )
        services = node.value.get("services")
        if services and isinstance(services.value, dict):
            check_service_count(len(services.value), Place(name, services.line, "services"), report)
    return Source(path, name, documents)


def check_service_count(count: int, at: Place, report: Report) -> None:
    if count > MAX_SERVICES:
        raise report.fatal(at, f"{count:,} services are more than the limit of {MAX_SERVICES:,}")


class Assembly:
    """One project, or one that another includes. Each has its own folder and variables."""

    def __init__(
        self, directory: Path, variables: Mapping[str, str], report: Report, including: tuple[Path, ...] = ()
    ) -> None:
        self._directory = directory
        self._variables = variables
        self._report = report
        self._including = including
        self._bases: dict[str, Map] = {}  # The services of each file that `extends` has named.

    def merge(self, sources: Sequence[Source]) -> Map:
        model = Map(Place(sources[0].name))
        for source in sources:
            for document in source.documents:
                layer = self._read(document, source.name, self._directory)
                if "version" in layer:
                    self._report.warn(layer.at("version"), "is obsolete and ignored", "Remove it.")
                layer = self._with_includes(layer, source.path)
                services = layer.map("services")
                for name in services:
                    self._extend(services, name, ())
                model = schema.FILE.merge(model, layer)
        self._fill_from_variables(model)
        return model

    def _read(self, document: Node, file: str, directory: Path) -> Map:
        at = Place(file, document.line)
        document = interpolate_node(document, at, self._variables, self._report)
        self._check_old_format(document, at)
        home = self._variables.get("HOME") or os.path.expanduser("~")
        layer = schema.FILE.read(document, at, Reader(directory, home, self._report))
        for service in filter(None, layer.map("services").values()):
            if service.get("build") is not None:
                service["build"]["_directory"] = str(directory)
        return layer

    def _check_old_format(self, document: Node, at: Place) -> None:
        entries = document.value
        if "services" in entries:
            return
        for key, node in entries.items():
            known = key in schema.FILE.fields or key.startswith("x-")
            if not known and isinstance(node.value, dict) and node.value.keys() & {"image", "build"}:
                hint = "Put the services under `services:`."
                raise self._report.fatal(at.child(key, node.line), "a service cannot be at the top", hint)

    def _with_includes(self, layer: Map, path: Path) -> Map:
        included = Map(layer.place)
        for entry in schema.INCLUDE.complete(layer.seq("include"), self._report):
            model = self._include(entry, (*self._including, path))
            for key in [key for key in model if key not in schema.SECTIONS]:
                del model[key]
            for key in model:
                # Two files that include a third must not double its lists.
                for name in [
                    n for n, item in model.map(key).items() if included.map(key).get(n, ...) == item
                ]:
                    del model[key][name]
            included = schema.FILE.merge(included, model)
        return schema.FILE.merge(included, layer) if included else layer

    def _include(self, entry: Map, including: tuple[Path, ...]) -> Map:
        if not entry["path"]:
            raise self._report.fatal(entry.place, "names no file")
        sources = []
        for path, at in entry["path"].placed():
            if Path(path) in including:
                chain = " -> ".join(files.shown(step) for step in (*including, Path(path)))
                raise self._report.fatal(at, f"files include each other: {chain}")
            if len(including) > MAX_NESTING:
                raise self._report.fatal(at, f"includes go deeper than the limit of {MAX_NESTING} levels")
            sources.append(read_source(Path(path), at, self._report))
        directory = Path(entry.get("project_directory") or sources[0].path.parent)
        env_files = list(entry.seq("env_file").placed())
        if not env_files and os.path.isfile(directory / ".env"):
            env_files = [(directory / ".env", entry.place)]
        own: dict[str, str] = {}
        for path, at in env_files:
            with self._report.catching(at):
                read_env_file(Path(path), own, self._variables, self._report)
        return Assembly(directory, {**own, **self._variables}, self._report, including).merge(sources)

    def _extend(self, services: Map, name: str, chain: tuple[Place, ...]) -> Map | None:
        """Replaces a service in `services` with all that it inherits."""
        service: Map | None = services[name]
        if not service or not service.map("extends").get("service"):
            return service
        extends = service["extends"]
        if extends.place in chain:
            raise self._report.fatal(extends.place, "services extend each other in a circle")
        if len(chain) >= MAX_NESTING:
            raise self._report.fatal(extends.place, f"goes deeper than the limit of {MAX_NESTING} levels")
        others = self._services_in(extends["file"], extends.at("file")) if extends.get("file") else services
        service = service.clone()
        del service["extends"]
        if extends["service"] not in others:
            service.damaged = True
            message = f"there is no service {quote(extends['service'])} to extend"
            self._report.error(extends.at("service"), message, suggest(extends["service"], others))
        elif base := self._extend(others, extends["service"], (*chain, extends.place)):
            self._report.grow(extends.place, *weigh(base))
            place = service.place
            service = schema.SERVICE.merge(base, service)
            service.place = place
        services[name] = service
        return service

    def _services_in(self, file: str, named_at: Place) -> Map:
        if file not in self._bases:
            source = read_source(Path(file), named_at, self._report)
            model = Map(Place(source.name))
            for document in source.documents:
                model = schema.FILE.merge(model, self._read(document, source.name, source.path.parent))
            self._bases[file] = model.map("services")
        return self._bases[file]

    def _fill_from_variables(self, model: Map) -> None:
        """Done for each included project, since its variables are not those of the including one."""
        for service in filter(None, model.map("services").values()):
            for pairs in (service.map("environment"), service.map("build", "args")):
                for name in [
                    name for name, value in pairs.items() if value is None and name in self._variables
                ]:
                    pairs[name] = self._variables[name]
                    self._report.grow(pairs.at(name), 0, len(pairs[name]))
        for definition in filter(None, (*model.map("secrets").values(), *model.map("configs").values())):
            if definition.get("environment") in self._variables:
                definition["_value"] = self._variables[definition["environment"]]
