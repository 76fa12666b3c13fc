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

# In YAML nodes, so that small files that include each other twice over meet the limit soon.
_DOCUMENT_COST = 100


@dataclass(frozen=True)
class Source:
    """A parsed file."""

    path: Path
    name: str
    documents: list[Node]


@dataclass(frozen=True)
class _Unread:
    """A service in a file that `extends` names. Its faults matter only if it is extended."""

    node: Node
    reader: Reader


def read_source(path: Path, named_at: Place, report: Report) -> Source:
    if path != files.STDIN and not path.is_absolute():
        raise report.fatal(named_at, "a remote file cannot be read", "Download it, and name the copy.")
    try:
        text = files.read_text(path)
    except Invalid as error:
        raise report.fatal(named_at, error.message, error.hint) from error
    name = files.shown(path)
    report.grow(named_at, _DOCUMENT_COST, len(text))
    documents = [node for node in syntax.parse(text, name, report) if node.value is not None]
    report.grow(Place(name), _DOCUMENT_COST * len(documents[1:]))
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
                model = schema.FILE.merge(model, self._layer(document, source))
        self._fill_in(model)
        return model

    def _layer(self, document: Node, source: Source) -> Map:
        """One file, with all that it includes and extends."""
        at = Place(source.name, document.line)
        self._check_old_format(document, at)
        document = interpolate_node(document, at, self._variables, self._report)
        layer = schema.FILE.read(document, at, self._reader(self._directory))
        if "version" in layer:
            self._report.warn(layer.at("version"), "is obsolete and ignored", "Remove it.")
        for entry in schema.INCLUDE.complete(layer.seq("include"), self._report):
            layer = schema.FILE.merge(self._include(entry, (*self._including, source.path)), layer)
        services = layer.map("services")
        for name in services:
            self._extend(services, name, ())
        return layer

    def _reader(self, directory: Path) -> Reader:
        return Reader(directory, self._variables.get("HOME") or os.path.expanduser("~"), self._report)

    def _check_old_format(self, document: Node, at: Place) -> None:
        entries = document.value
        if "services" in entries:
            return
        for key, node in entries.items():
            known = key in schema.FILE.fields or key.startswith("x-")
            if not known and isinstance(node.value, dict) and node.value.keys() & {"image", "build"}:
                hint = "Put the services under `services:`."
                raise self._report.fatal(at.child(key, node.line), "a service cannot be at the top", hint)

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
        model = Assembly(directory, {**own, **self._variables}, self._report, including).merge(sources)
        for key in model.keys() - schema.SECTIONS.keys():
            del model[key]
        return model

    def _extend(self, services: Map, name: str, chain: tuple[Place, ...]) -> Map | None:
        """Replaces a service in `services` with all that it inherits."""
        if isinstance(unread := services[name], _Unread):
            services[name] = None
            unread.reader.read_into(services, name, schema.SERVICE, unread.node)
        service: Map | None = services[name]
        if not service or service.map("extends").get("service") is None:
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
            services = self._bases[file] = Map(Place(source.name, 1, "services"))
            for document in source.documents:
                entries = interpolate_node(document, Place(source.name), self._variables, self._report).value
                if "services" in entries and isinstance(entries["services"].value, dict):
                    for name, node in entries["services"].value.items():
                        services[name] = _Unread(node, self._reader(source.path.parent))
        return self._bases[file]

    def _fill_in(self, model: Map) -> None:
        """Adds what depends on this project's own folder and variables, before another includes it."""
        for service in filter(None, model.map("services").values()):
            service.map("build").setdefault("context", str(self._directory))
            self._pass_through(service.map("environment"))
            self._pass_through(service.map("build", "args"))
        for definition in filter(None, (*model.map("secrets").values(), *model.map("configs").values())):
            if definition.get("environment") in self._variables:
                definition["_value"] = self._variables[definition["environment"]]

    def _pass_through(self, pairs: Map) -> None:
        """A name with no value takes that of the variable."""
        for name, value in pairs.items():
            if value is None and name in self._variables:
                self._report.grow(pairs.at(name), 0, len(self._variables[name]))
                with self._report.catching(pairs.at(name)):
                    pairs[name] = files.valid_text(self._variables[name])
