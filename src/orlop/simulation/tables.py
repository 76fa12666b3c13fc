"""Reads a CSV file however it was saved, and names the file, line and value of what is wrong in it."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from orlop.model.errors import Invalid
from orlop.model.validation import suggestion
from orlop.simulation import cells

T = TypeVar("T")
Warn = Callable[[str], None]

IGNORED = "ignored"  # What a column means when it is known, and of no use here.

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 30
_BLANKS = {"-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_TOTALS = {"total", "totals", "sum", "subtotal", "grand total"}
_WORD_COLUMNS = ("name", "zone", "pool", "label.")  # Here "na" may well be North America.
_FAMILY = re.compile(r"(label|resource)s?[.:] ?(.+)", re.I)
_RESOURCE_UNITS = {"cpu_milli": 0.001, "memory_mib": 2**20, "memory_gib": 2**30}

# Each heading, and the column that it stands for.
RESOURCE_COLUMNS = {
    **dict.fromkeys(("cpus", "cpu", "vcpus", "vcpu", "cores", "cpu_cores"), "cpus"),
    "cpu_milli": "cpu_milli",
    **dict.fromkeys(("memory", "memory_bytes", "mem", "ram"), "memory"),
    **dict.fromkeys(("memory_mib", "memory_mb", "mem_mb", "ram_mb"), "memory_mib"),
    **dict.fromkeys(("memory_gib", "memory_gb", "mem_gb", "ram_gb"), "memory_gib"),
    **dict.fromkeys(("gpus", "gpu", "num_gpu"), "gpus"),
}


@dataclass(frozen=True)
class Row:
    place: str  # FILE:LINE
    values: dict[str, str]  # By column. Blank cells are left out.
    headings: Mapping[str, str]  # Each column as the file spells it.
    mark: str = "."
    places: Mapping[str, str] | None = None  # Of each column, where a row spans several lines.

    def get(self, column: str, parse: Callable[[str, str], T], default: T) -> T:
        if column not in self.values:
            return default
        try:
            return parse(self.values[column], self.mark)
        except Invalid as error:
            raise self.error(error.message, error.hint, column) from error

    def error(self, message: str, hint: str = "", column: str = "") -> Invalid:
        place = (self.places or {}).get(column, self.place)
        return Invalid(": ".join(filter(None, (place, self.headings.get(column, column), message))), hint)

    def family(self, kind: str) -> dict[str, str]:
        """Of columns such as label.rack, each name and its column."""
        return {column.partition(".")[2]: column for column in self.values if column.startswith(f"{kind}.")}

    def resources(self) -> dict[str, float]:
        found = {
            name: self.get(column, cells.amount, 0.0) for name, column in self.family("resource").items()
        }
        for name, columns in (
            ("cpu", ("cpus", "cpu_milli")),
            ("memory", ("memory", "memory_mib", "memory_gib")),
            ("gpu", ("gpus",)),
        ):
            for column in (column for column in columns if column in self.values):
                if name in found:
                    raise self.error(f"{self.values[column]!r} gives {name} a second time", column=column)
                if column == "memory" or (name == "memory" and self.values[column][-1].isalpha()):
                    found[name] = self.get(column, cells.size, 0.0)
                else:
                    found[name] = self.get(column, cells.amount, 0.0) * _RESOURCE_UNITS.get(column, 1)
        return {name: round(amount, 3) for name, amount in found.items() if amount}


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Invalid(f"{path}: {error.strerror}") from error
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise Invalid(f"{path} is not a text file", "Unpack it, or save it as CSV in UTF-8.")
    text = re.sub(r"\r+\n?", "\n", text.rstrip("\x1a"))
    return re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", text))


def column_of(heading: str, columns: Mapping[str, str]) -> str:
    """`Memory (GB)` and `memoryGb` are `memory_gb`. It is empty for a heading that is not known."""
    heading = heading.strip()
    if (family := _FAMILY.fullmatch(heading)) and f"{family[1].lower()}." in columns:
        return f"{family[1].lower()}.{family[2]}"
    squeezed = re.sub("[^a-z0-9]", "", heading.lower())
    known = (column for name, column in columns.items() if name.replace("_", "") == squeezed)
    return next(known, "")


def read_rows(path: Path, columns: Mapping[str, str], warn: Warn) -> Iterator[Row]:
    """`columns` gives what each heading means. With a key such as "label.", label.NAME is known too."""
    lines = io.StringIO(read_text(path)).readlines()
    start, delimiter = _find_header(path, lines, columns)
    (_, header), *records = _records(path, lines, start, delimiter)
    names = _name_columns(f"{path}:{start + 1}", header, columns, warn)
    headings = dict(zip(names, header, strict=True))
    used = [(index, name) for index, name in enumerate(names) if name not in ("", IGNORED)]
    # Semicolons and tabs are what spreadsheets write where the comma is the decimal mark.
    texts = {text for _, record in records for text in record}
    mark = cells.decimal_mark(texts, "." if delimiter == "," and not _has_commas(texts) else "")
    width = max(index for index, heading in enumerate(header) if heading) + 1
    blanked: set[str] = set()
    for line, record in records:
        place = f"{path}:{line}"
        if not _is_data(place, record, header, width, warn):
            continue
        values = {name: record[index] for index, name in used if index < len(record) and record[index]}
        for name, text in list(values.items()):
            if text.lower() in _BLANKS and not name.startswith(_WORD_COLUMNS):
                del values[name]
                if name not in blanked:
                    blanked.add(name)
                    warn(f"{place}: {headings[name]}: {text!r} is read as an empty cell, here and below")
        yield Row(place, values, headings, mark)


def _is_data(place: str, record: list[str], header: list[str], width: int, warn: Warn) -> bool:
    if record[0].lower().rstrip(":") in _TOTALS:
        warn(f"{place}: {record[0]!r} is taken for a row of totals, and is left out")
        return False
    if beyond := next(filter(None, record[width:]), ""):
        hint = "Put quotes round a value that contains the delimiter."
        raise Invalid(f"{place}: {beyond[:80]!r} lies beyond the last column", hint)
    if len(record) == 1 < width:
        raise Invalid(f"{place}: {record[0][:80]!r} is not a row", "Begin a note with #.")
    return record != header  # It comes again where files were joined end to end.


def _has_commas(texts: set[str]) -> bool:
    return any(re.fullmatch(r"\d+,\d+", text) for text in texts)


def _find_header(path: Path, lines: list[str], columns: Mapping[str, str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known headings. Above it may be a title."""
    best, found = 0, (0, ",")
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            headings = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if (known := len({column_of(heading, columns) for heading in headings} - {""})) > best:
                best, found = known, (index, delimiter)
    if not best:
        first = next((line.strip()[:80] for line in lines if line.strip()), None)
        problem = f"{path} is empty" if first is None else f"{path}:1: {first!r} names no known column"
        raise Invalid(problem, "It needs a header with columns such as name, count, cpus and memory.")
    return found


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # A note may hold a lone quote, so it is blanked before the parser sees it.
    kept = ("\n" if line.startswith("#") and n else line for n, line in enumerate(lines[start:]))
    reader = csv.reader(kept, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for record in reader:
            if any(stripped := [text.strip() for text in record]):
                yield start + reader.line_num, stripped
    except csv.Error as error:
        raise Invalid(f"{path}:{start + reader.line_num}: {error}", "Look for an unclosed quote.") from error


def _name_columns(place: str, header: list[str], columns: Mapping[str, str], warn: Warn) -> list[str]:
    names = [column_of(heading, columns) for heading in header]
    for index, (heading, name) in enumerate(zip(header, names, strict=True)):
        if heading and not name:
            hint = suggestion(heading.lower(), columns)
            warn(f"{place}: the column {heading[:80]!r} is not known, and is left out. {hint}".strip())
        elif name not in ("", IGNORED) and name in names[:index]:
            raise Invalid(f"{place}: the columns {header[names.index(name)]!r} and {heading!r} mean the same")
    return names
