"""Compose files to specs.

`load_project` reads a project as Docker Compose does, and accepts what that accepts:

    project       finds the files, the variables, the name and the active profiles
    syntax        YAML to nodes with lines, within the limits of size
    interpolation puts in the variables
    schema        the table of keys, whose shapes read, merge, complete and print the values
    assembly      overrides, `include` and `extends`
    implied       names, the default network, dependencies and `env_file`
    consistency   the rules between keys

`translate` then makes specs of it, and refuses what cannot be scheduled. Both gather their problems in a
`Report` and raise them together, as one `ComposeError`.
"""

from orlop.compose.build import Build, BuildSecret
from orlop.compose.problems import ComposeError, Problem
from orlop.compose.project import Project, has_project, load_project
from orlop.compose.translation import Translation, translate

__all__ = [
    "Build",
    "BuildSecret",
    "ComposeError",
    "Problem",
    "Project",
    "Translation",
    "has_project",
    "load_project",
    "translate",
]
