"""The shapes of single values: numbers, switches, sizes, durations, paths and commands."""

import math
import re
from dataclasses import dataclass
from typing import Any

from orlop.compose import files, scalars, short_forms
from orlop.compose.problems import Place, not_one_of, quote
from orlop.compose.shapes import List, Reader, Replaced, Shape, Text
from orlop.compose.syntax import Node
from orlop.model.errors import Invalid
from orlop.model.units import parse_duration, parse_size

_LARGEST = 2**63 - 1
_MAX_AMOUNT_LENGTH = 80
_OLD_BOOLEANS = dict.fromkeys(("y", "yes", "on"), True) | dict.fromkeys(("n", "no", "off"), False)
_DECIMAL = re.compile(r"[-+]?\d{1,19}", re.A)
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|git@|github\.com/|service:", re.I)


def one_of(*choices: str) -> Text:
    def check(text: str) -> str:
        if text not in choices:
            raise not_one_of(text, choices)
        return text

    return Text(check)


def _short(text: str) -> str:
    if len(text) > _MAX_AMOUNT_LENGTH:
        raise Invalid(f"{quote(text)} is too long")
    return text


class Boolean(Shape):
    what = "true or false"

    def read(self, node: Node, at: Place, reader: Reader) -> bool:
        if not isinstance(node.value, str | bool):
            raise self.mismatch(node)
        word = str(node.value).lower()
        if word in _OLD_BOOLEANS:
            meant = _OLD_BOOLEANS[word]
            reader.report.warn(at, f"{quote(node.value)} is read as {scalars.as_text(meant)}", "Write that.")
            return meant
        if word not in ("true", "false"):
            raise not_one_of(str(node.value), ("true", "false"))
        return word == "true"


@dataclass
class Integer(Shape):
    least: int = -_LARGEST
    most: int = _LARGEST
    truncates: bool = False

    what = "a whole number"

    def read(self, node: Node, at: Place, reader: Reader) -> int:
        value = node.value
        if type(value) not in (int, float, str):
            raise self.mismatch(node)
        if self.truncates and isinstance(value, float) and math.isfinite(value) and value % 1:
            reader.report.warn(at, f"{value} is read as {int(value)}")
            value = int(value)
        if not (_DECIMAL.fullmatch(value) if isinstance(value, str) else float(value).is_integer()):
            raise Invalid(f"{quote(value)} is not a whole number")
        number = int(value)
        if number < self.least:
            raise Invalid(f"{number} is less than {self.least}")
        if number > self.most:
            raise Invalid(f"{number} is more than {self.most}")
        return number


class Number(Shape):
    what = "a number"

    def read(self, node: Node, at: Place, reader: Reader) -> float:
        if type(node.value) not in (int, float, str):
            raise self.mismatch(node)
        try:
            number = float(node.value)
        except ValueError:
            raise Invalid(f"{quote(node.value)} is not a number", "Write it like 2 or 0.5.") from None
        if not math.isfinite(number):
            raise Invalid(f"{quote(node.value)} is not a finite number")
        return number

    def show(self, value: float, as_yaml: bool) -> float:
        value = scalars.single_precision(value)
        return int(value) if value.is_integer() else value


@dataclass
class Size(Shape):
    text_only: bool = False

    what = "a size such as 512M"

    def read(self, node: Node, at: Place, reader: Reader) -> int:
        if self.text_only and not isinstance(node.value, str):
            raise self.mismatch(node, "Add a unit, or put it in quotes.")
        if isinstance(node.value, float):
            reader.report.warn(at, "is ignored, as Compose ignores it", "Write it like 1.5G.")
            return 0
        if not isinstance(node.value, str) or _DECIMAL.fullmatch(node.value):
            return Integer().read(node, at, reader)
        size = parse_size(_short(node.value))
        if size > _LARGEST:
            raise Invalid(f"{quote(node.value)} is too large")
        return size

    def show(self, value: int, as_yaml: bool) -> str:
        return str(value)


class Duration(Shape):
    what = "a duration such as 10s"

    def read(self, node: Node, at: Place, reader: Reader) -> float:
        if not isinstance(node.value, str):
            raise self.mismatch(node)
        sign = -1 if node.value.startswith("-") else 1
        seconds = parse_duration(_short(node.value[1:] if node.value.startswith(("-", "+")) else node.value))
        if seconds * 1e9 > _LARGEST:
            raise Invalid(f"{quote(node.value)} is too long")
        return sign * round(seconds, 9)

    def show(self, value: float, as_yaml: bool) -> str:
        return scalars.duration_text(value)


@dataclass
class FileMode(Shape):
    """A number is taken as it is, so 0440 is octal and 440 is not. Text is always octal."""

    shown_in_octal: bool = True

    what = "a mode such as 0440"

    def read(self, node: Node, at: Place, reader: Reader) -> int:
        if not isinstance(node.value, str):
            return Integer(0, 2**32 - 1).read(node, at, reader)
        if not re.fullmatch(r"[0-7]{1,10}", node.value):
            raise Invalid(f"{quote(node.value)} is not {self.what}")
        return int(node.value, 8)

    def show(self, value: int, as_yaml: bool) -> str | int:
        return f"0{value:o}" if self.shown_in_octal else value


@dataclass
class LocalPath(Shape):
    or_remote: bool = False  # A build context may also be a URL, a Git repository or a service.

    what = "a path"

    def read(self, node: Node, at: Place, reader: Reader) -> str:
        path: str = Text().read(node, at, reader)
        if self.or_remote and _REMOTE.match(path):
            return path
        return files.absolute(path, reader.directory, reader.home)


class Command(Replaced):
    what = "text or a list"
    nullable = True
    shown_empty = True

    def read(self, node: Node, at: Place, reader: Reader) -> list[str]:
        if isinstance(node.value, list):
            return list(List(Text()).read(node, at, reader))
        words, operator = short_forms.split_command(Text().read(node, at, reader))
        if operator:
            message = f"no shell runs this, so all from the unquoted {quote(operator)} on is dropped"
            reader.report.warn(at, message, "Write it as sh -c '...'.")
        return words


class HealthTest(Replaced):
    what = "text or a list"

    def read(self, node: Node, at: Place, reader: Reader) -> list[str]:
        if not isinstance(node.value, list):
            return ["CMD-SHELL", Text().read(node, at, reader)]
        words: list[Any] = list(List(Text()).read(node, at, reader))
        if words and words[0] not in ("CMD", "CMD-SHELL", "NONE"):
            raise Invalid("a list must start with CMD, CMD-SHELL or NONE")
        return words
