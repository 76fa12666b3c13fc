"""Environment files, in Compose's dialect. They hold passwords, so no message quotes one."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from orlop.compose import files
from orlop.compose.interpolation import interpolate_at
from orlop.compose.problems import Place, Report, holds_nul
from orlop.model.errors import Invalid

_GAP = re.compile(r"(?:\s|#[^\n]*)*+")
_KEY = re.compile(r"(?:export[^\S\n]+)?([\w.\[\]-]*+)[^\S\n]*+(?:([=:])[^\S\n]*|$)", re.M)
_QUOTED = {
    '"': re.compile(r'"((?:[^"\\]|\\.)*+)"', re.S),
    "'": re.compile(r"'((?:[^'\\]|\\.)*+)'", re.S),
}
_ESCAPE = re.compile(r"\\(0[0-3][0-7]{2}|.)", re.S)
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


def read_env_file(
    path: Path, values: dict[str, str], outer: Mapping[str, str], report: Report, *, raw: bool = False
) -> None:
    """Adds the file's variables to `values`. A reference is looked up in `outer` first, and then there."""
    text = files.read_text(path, lenient=True)
    file = files.shown(path)
    report.grow(Place(file), text.count("\n"), len(text))
    (_parse_raw if raw else parse_env)(text, file, values, outer, report)
    for name in [name for name, value in values.items() if "\0" in name or "\0" in value]:
        del values[name]
        with report.catching(Place(file, _line_of(name, text), name.replace("\0", ""))):
            raise holds_nul()


def _line_of(name: str, text: str) -> int:
    keys = (_KEY.match(line.lstrip()) for line in text.split("\n"))
    return max((number for number, key in enumerate(keys, 1) if key and key[1] == name), default=0)


def parse_env(text: str, file: str, values: dict[str, str], outer: Mapping[str, str], report: Report) -> None:
    variables = ChainMap(dict(outer), values)
    start, end, line = 0, 0, 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start, end = gap.end(), _line_end(text, gap.end())
        key = _KEY.match(text, start)
        if not key:
            hint = "A name holds letters, digits and _ . - only, and a comment starts with #."
            report.error(Place(file, line), "this line is not NAME=value", hint)
        elif not key[2]:
            if key[1] in outer:
                with report.catching(Place(file, line, key[1])):
                    values[key[1]] = files.valid_text(outer[key[1]])
        else:
            at = Place(file, line, key[1])
            with report.catching(at):
                template, end = _value(text, key.end())
                values[key[1]] = interpolate_at(template, at, variables, report)


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _value(text: str, start: int) -> tuple[str, int]:
    """The value as text to interpolate, and where it ends."""
    quote = text[start : start + 1]
    if quote not in _QUOTED:
        end = _line_end(text, start)
        return text[start:end].partition(" #")[0].rstrip(), end
    match = _QUOTED[quote].match(text, start)
    if not match:
        raise Invalid(f"the value has no closing {quote}")
    if quote == "'":
        return match[1].replace("\\'", "'").replace("$", "$$"), match.end()
    return _ESCAPE.sub(_unescape, match[1]), match.end()


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1], 8)) if len(match[1]) > 1 else _ESCAPES.get(match[1], match[0])


def _parse_raw(
    text: str, file: str, values: dict[str, str], outer: Mapping[str, str], report: Report
) -> None:
    """The format of `docker run --env-file`, in which quotes and dollar signs are part of the value."""
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, equals, value = line.lstrip().partition("=")
        if name.split() != [name]:
            report.error(Place(file, number), "this line is not NAME=value")
        elif equals or name in outer:
            with report.catching(Place(file, number)):
                values[files.valid_text(name)] = files.valid_text(value if equals else outer[name])
