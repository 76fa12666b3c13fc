"""Finding a project's files, variables, name and profiles, and loading it."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orlop.compose import consistency, implied, schema, syntax
from orlop.compose.assembly import Assembly, Source, check_service_count, read_source
from orlop.compose.dotenv import read_env_file
from orlop.compose.files import STDIN, shown
from orlop.compose.interpolation import interpolate_node
from orlop.compose.problems import Place, Problem, Report, quote
from orlop.compose.scalars import as_text
from orlop.compose.syntax import Node
from orlop.compose.tree import Map

_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_NAMES = (
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
)


@dataclass(frozen=True)
class Project:
    name: str
    directory: Path
    warnings: tuple[Problem, ...]
    model: Map = field(repr=False)  # All files merged, with the active services only. It holds secrets.
    inactive: tuple[str, ...] = ()  # Services left out by their profiles.

    def config(self) -> dict[str, Any]:
        """The project as Compose prints it in JSON."""
        return self._shown(as_yaml=False)

    def to_yaml(self) -> str:
        """One Compose file that loads as this project, with all its `x-` keys."""
        return syntax.dump(self._shown(as_yaml=True))

    def _shown(self, as_yaml: bool) -> dict[str, Any]:
        config: dict[str, Any] = {"name": self.name, "services": {}}
        for key, shape in schema.SECTIONS.items():
            if self.model.get(key) and (as_yaml or key != "models"):
                config[key] = shape.show(self.model[key], as_yaml)
        if not as_yaml:
            for service in config["services"].values():
                service.setdefault("command", None)
                service.setdefault("entrypoint", None)
                service.pop("pull_refresh_after", None)
        config.update({key: value for key, value in self.model.items() if key.startswith("x-")})
        return {key: _printable(value, as_yaml) for key, value in config.items()}


def _printable(value: Any, as_yaml: bool) -> Any:
    if isinstance(value, dict):
        return {
            key if as_yaml else key.replace("$", "$$"): _printable(item, as_yaml)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_printable(item, as_yaml) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return as_text(value)
    return value.replace("$", "$$") if isinstance(value, str) else value


def load_project(
    files: Sequence[Path] = (),
    *,
    name: str | None = None,
    directory: Path | None = None,
    env_files: Sequence[Path] = (),
    profiles: Sequence[str] = (),
    environ: Mapping[str, str] | None = None,
    services: Sequence[str] = (),
) -> Project:
    """Loads a project as Docker Compose would, or raises `ComposeError`.

    The arguments are Compose's flags. `services` are those named on the command line, whose profiles
    become active. `environ` stands in for the process's environment.
    """
    report = Report()
    try:
        os.getcwd()
    except OSError as error:
        raise report.fatal(
            Place(), "the current folder no longer exists", "Change to one that does."
        ) from error
    variables = dict(os.environ if environ is None else environ)
    env_files = env_files or [Path(path) for path in _split(variables.get("COMPOSE_ENV_FILES", ""))]
    paths, folder = _locate(files, directory, env_files, variables, report)
    sources = [read_source(path, Place(), report) for path in paths]
    if not any(document.value for source in sources for document in source.documents):
        raise report.fatal(Place(sources[0].name), "the file is empty", "Start with `services:`.")
    name = variables["COMPOSE_PROJECT_NAME"] = _project_name(name, sources, folder, variables, report)

    merged = Assembly(folder, variables, report).merge(sources)
    check_service_count(len(merged.map("services")), merged.at("services"), report)
    model = schema.FILE.complete(merged, report)
    assert model is not None, "a file has no required keys"
    profiles = profiles or _split(variables.get("COMPOSE_PROFILES", ""))
    inactive = _remove_inactive(model.map("services"), profiles, services, report)
    for service in model.map("services").values():
        implied.complete_service(service, variables, report)
    consistency.check_project(model, inactive, report)
    report.raise_errors()
    implied.name_resources(model, name)
    return Project(name, folder, report.warnings, model, tuple(inactive))


def has_project(directory: Path | None = None) -> bool:
    """Whether `load_project` has anything to read when no file is named."""
    start = _absolute(directory or ".")
    found = (os.path.exists(folder / name) for folder in (start, *start.parents) for name in _FILE_NAMES)
    return "COMPOSE_FILE" in os.environ or any(found)


def _split(text: str, separator: str = ",") -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _absolute(path: Path | str) -> Path:
    return STDIN if Path(path) == STDIN else Path(os.path.abspath(path))


def _locate(
    files: Sequence[Path],
    directory: Path | None,
    env_files: Sequence[Path],
    variables: dict[str, str],
    report: Report,
) -> tuple[list[Path], Path]:
    """The files and the project's folder. `variables` gains those of the environment files."""

    def folder_of(paths: Sequence[Path]) -> Path:
        return _absolute(directory or next((path.parent for path in paths if path != STDIN), Path()))

    paths = [_absolute(path) for path in files]
    start = folder_of(paths)
    _add_variables(env_files, start, variables, report)
    if not paths:
        separator = variables.get("COMPOSE_PATH_SEPARATOR") or os.pathsep
        paths = [_absolute(path) for path in _split(variables.get("COMPOSE_FILE", ""), separator)]
    paths = paths or _discover(start, report)
    folder = folder_of(paths)
    if folder != start and not env_files:
        # The first .env may have led to a project elsewhere, whose own then fills the gaps.
        _add_variables((), folder, variables, report)
    return paths, folder


def _add_variables(
    env_files: Sequence[Path], folder: Path, variables: dict[str, str], report: Report
) -> None:
    disabled = variables.get("COMPOSE_DISABLE_ENV_FILE", "").lower() in ("1", "t", "true")
    if (
        not env_files
        and not disabled
        and os.path.exists(folder / ".env")
        and not os.path.isdir(folder / ".env")
    ):
        env_files = [folder / ".env"]
    values: dict[str, str] = {}
    for path in env_files:
        with report.catching(Place()):
            read_env_file(_absolute(path), values, variables, report)
    for name, value in values.items():
        variables.setdefault(name, value)


def _discover(start: Path, report: Report) -> list[Path]:
    for folder in (start, *start.parents):
        if main := _first_of(_FILE_NAMES, folder, report):
            return main + _first_of(_OVERRIDE_NAMES, folder, report)
    message = f"there is no compose.yaml or docker-compose.yml in {start} or above it"
    raise report.fatal(Place(), message, "Name a file with -f.")


def _first_of(names: Sequence[str], folder: Path, report: Report) -> list[Path]:
    found = [folder / name for name in names if os.path.exists(folder / name)]
    for other in found[1:]:
        report.warn(Place(shown(other)), f"is ignored, since {found[0].name} is there too")
    return found[:1]


def _project_name(
    given: str | None, sources: Sequence[Source], folder: Path, variables: Mapping[str, str], report: Report
) -> str:
    if given := given or variables.get("COMPOSE_PROJECT_NAME"):
        if given != _normalised(given):
            hint = "Use lower-case letters, digits, - and _, and start with a letter or digit."
            report.error(Place(), f"{quote(given)} is not a valid name for an app", hint)
        return given
    name, at = folder.name, Place()
    for source in sources:
        for document in source.documents:
            node = document.value.get("name", Node(None, 0))
            # Its own problems are reported when the whole file is read.
            written = interpolate_node(node, Place(), variables, Report()).value
            if written and isinstance(written, str):
                name, at = written, Place(source.name, node.line, "name")
    if not _normalised(name):
        report.error(at, f"{quote(name)} has no a-z or 0-9 to name the app with", "Name it with -p.")
    return _normalised(name)


def _normalised(name: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "", name.lower()).lstrip("_-")


def _remove_inactive(services: Map, profiles: Sequence[str], named: Sequence[str], report: Report) -> Map:
    def is_active(service: Map) -> bool:
        return not service.get("profiles") or "*" in active or not active.isdisjoint(service["profiles"])

    active = set(profiles or [""])  # So `profiles: ["", x]` is also active when no profile is chosen.
    for name in named:
        if name not in services:
            consistency.no_such_service(name, Place(), services, report)
    active |= {
        profile
        for name in named
        if not is_active(services.map(name))
        for profile in services[name]["profiles"]
    }
    inactive = Map(services.place)
    for name in [name for name, service in services.items() if not is_active(service)]:
        inactive[name] = services.pop(name)
    return inactive
