"""What is wrong with a project, and where."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from orlop.model.errors import Invalid
from orlop.model.limits import MAX_REQUEST_BYTES, MAX_YAML_NODES
from orlop.model.units import format_size

_MAX_ERRORS = 100
_MAX_REPEATS = 1_000  # Each costs a search for a near miss, and an alias can repeat it without end.
_MAX_QUOTED = 80


class Place(NamedTuple):
    file: str = ""
    line: int = 0
    key: str = ""  # Such as services.web.ports[0].

    def child(self, key: str | int, line: int) -> "Place":
        if isinstance(key, int):
            return Place(self.file, line, f"{self.key}[{key}]")
        key = key[:_MAX_QUOTED]
        return Place(self.file, line, f"{self.key}.{key}" if self.key else key)

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.file}:{self.line}" if self.line else self.file, self.key)))


class Problem(NamedTuple):
    place: Place
    message: str
    hint: str = ""

    def __str__(self) -> str:
        text = ": ".join(filter(None, (str(self.place), self.message)))
        return f"{text}. {self.hint}" if self.hint else text


class ComposeError(Invalid):
    """All that is wrong with a project, one problem a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = _in_order(problems)
        lines = [str(problem) for problem in self.problems]
        if len(lines) > 1:
            count = "at least " * (len(lines) >= _MAX_ERRORS) + str(len(lines))
            lines.insert(0, f"the Compose project has {count} problems:")
        super().__init__("\n  ".join(lines))


class Report:
    """Gathers problems so that one run shows them all, and holds a project to its limits of size."""

    def __init__(self) -> None:
        # An anchor or a base service may be used many times, but each of its lines is one problem.
        self._errors: dict[tuple[str, int, str, str], Problem] = {}
        self._warnings: dict[tuple[str, int, str, str], Problem] = {}
        self._repeats = 0
        self._values = 0
        self._characters = 0

    @property
    def warnings(self) -> tuple[Problem, ...]:
        return _in_order(self._warnings.values())

    def warn(self, at: Place, message: str, hint: str = "") -> None:
        self._warnings.setdefault(_identity(at, message), Problem(at, message, hint))

    def error(self, at: Place, message: str, hint: str = "") -> None:
        self._errors.setdefault(_identity(at, message), Problem(at, message, hint))
        self._repeats += 1
        if len(self._errors) >= _MAX_ERRORS or self._repeats >= _MAX_REPEATS:
            self.raise_errors()

    def fatal(self, at: Place, message: str, hint: str = "") -> ComposeError:
        """The error to raise when reading on would be pointless."""
        return ComposeError([*self._errors.values(), Problem(at, message, hint)])

    @contextmanager
    def catching(self, at: Place) -> Iterator[None]:
        """Turns `Invalid` into an error at this place."""
        try:
            yield
        except ComposeError:
            raise
        except Invalid as error:
            self.error(at, error.message, error.hint)

    def raise_errors(self) -> None:
        if self._errors:
            raise ComposeError(self._errors.values())

    def grow(self, at: Place, values: int, characters: int = 0) -> None:
        """Counts what an alias, variable, range, `extends` or `include` adds, so that none can be a bomb."""
        self._values += values
        self._characters += characters
        if self._values > MAX_YAML_NODES:
            limit = f"{MAX_YAML_NODES:,} YAML nodes"
        elif self._characters > MAX_REQUEST_BYTES:
            limit = f"{format_size(MAX_REQUEST_BYTES)} of text"
        else:
            return
        hint = "Look for aliases, variables or includes that multiply each other."
        raise self.fatal(at, f"the project expands to more than the limit of {limit}", hint)


def _identity(at: Place, message: str) -> tuple[str, int, str, str]:
    """The same for each service, volume or the like that shares the line."""
    section, _, rest = at.key.partition(".")
    return at.file, at.line, f"{section}.{rest.partition('.')[2] or rest}", message


def _in_order(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    return tuple(sorted(problems, key=lambda problem: problem.place[:2]))


def holds_nul() -> Invalid:
    """No path, argument or variable can."""
    return Invalid("holds a NUL character", "Remove it. Binary data can be a config's or a secret's `file`.")


def quote(value: object) -> str:
    """Never give it the value of a variable, a secret or a command."""
    text = str(value)
    return repr(text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "...")


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:_MAX_QUOTED].lower(), spellings, n=1, cutoff=0.7)
    return f"Did you mean {quote(spellings[near[0]])}?" if near else otherwise


def not_one_of(word: str, choices: Iterable[str]) -> Invalid:
    choices = list(choices)
    return Invalid(f"{quote(word)} is not one of {', '.join(choices)}", suggest(word, choices))
