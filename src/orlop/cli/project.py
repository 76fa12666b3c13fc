"""The flags that choose a Compose project, for every command that reads one."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orlop.cli.output import say

if TYPE_CHECKING:
    from orlop.compose import Problem, Project

_PATH = click.Path(path_type=Path, readable=False)
_OPTIONS = (
    click.option(
        "-f",
        "--file",
        "files",
        type=_PATH,
        multiple=True,
        help="A Compose file, or - for standard input. Later ones override earlier ones.",
    ),
    click.option("-p", "--project-name", "name", metavar="APP", help="The app's name."),
    click.option("--profile", "profiles", metavar="NAME", multiple=True, help="A profile to activate."),
    click.option(
        "--env-file", "env_files", type=_PATH, multiple=True, help="A file of variables, in place of .env."
    ),
    click.option(
        "--project-directory",
        "directory",
        type=_PATH,
        help="Where relative paths start. By default, the first file's folder.",
    ),
)


@dataclass(frozen=True)
class ProjectOptions:
    files: tuple[Path, ...] = ()
    name: str | None = None
    profiles: tuple[str, ...] = ()
    env_files: tuple[Path, ...] = ()
    directory: Path | None = None


def project_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a command, which gets them as one argument, `project: ProjectOptions`."""

    @functools.wraps(command)
    def gather(*args: Any, **flags: Any) -> Any:
        options = ProjectOptions(**{name: flags.pop(name) for name in ProjectOptions.__dataclass_fields__})
        return command(*args, project=options, **flags)

    decorated: Callable[..., Any] = gather
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def load(options: ProjectOptions, services: Sequence[str] = (), *, quiet: bool = False) -> "Project":
    """Loads the project and prints its warnings. Naming `services` activates their profiles."""
    from orlop.compose import load_project

    project = load_project(
        options.files,
        name=options.name,
        directory=options.directory,
        env_files=options.env_files,
        profiles=options.profiles,
        services=services,
    )
    print_warnings(() if quiet else project.warnings)
    return project


def print_warnings(warnings: "Iterable[Problem]") -> None:
    for warning in warnings:
        say(f"warning: {warning}")
