"""YAML text to nodes that know their lines.

The nodes are built here, from libyaml's events. That is many times quicker than a loader in Python, applies
Compose's own rules for scalars and repeated keys, and lets a limit stop the parser in mid-file.
"""

import base64
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from orlop.compose import scalars
from orlop.compose.problems import ComposeError, Place, Report, quote
from orlop.model.limits import MAX_FILE_BYTES, MAX_NESTING

RESET = "!reset"
OVERRIDE = "!override"
BROKEN = "broken"  # Not a tag of YAML's. It marks a node whose error has been reported.

_STANDARD = "tag:yaml.org,2002:"
_MERGE = "<<"
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
_MAX_SLOW_CHARACTERS = 256 * 1024
_QuickParser = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class Node(NamedTuple):
    value: Any  # A Scalar, a list of nodes, or a dict from text to nodes.
    line: int  # Of its key, where it has one.
    tag: str = ""


class _Anchor(NamedTuple):
    node: Node
    values: int
    characters: int
    height: int


def parse(text: str, file: str, report: Report) -> list[Node]:
    """The documents in a file, with aliases and merge keys resolved."""
    try:
        return _documents(text, file, report)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file, report) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise report.fatal(Place(file, line), "YAML allows no control characters") from None
    except ComposeError:
        raise
    except (ValueError, OverflowError):
        raise report.fatal(Place(file), "an escape in a tag or in quotes is not a character") from None


def _documents(text: str, file: str, report: Report) -> list[Node]:
    try:
        return list(_Builder(yaml.parse(text, _QuickParser), file, report).documents())
    except yaml.scanner.ScannerError as error:
        too_strict = error.problem == "found unexpected ':'" or (error.context or "").endswith(
            ("anchor", "alias")
        )
        if not too_strict or len(text) > _MAX_SLOW_CHARACTERS:
            raise
    return list(_Builder(yaml.parse(text, _TolerantParser), file, report).documents())


class _TolerantParser(yaml.BaseLoader):
    """Slow, but takes two things that Compose does and libyaml does not: `{a:, b:}` and `&dotted.name`."""

    def scan_flow_scalar(self, style: str) -> Any:
        token = super().scan_flow_scalar(style)
        token.value.encode()  # Unlike libyaml, it would let "\\ud800" through.
        return token

    def scan_anchor(self, token_class: Any) -> Any:
        start = self.get_mark()
        length = 1
        while self.peek(length) not in "\0 \t\r\n,:[]{}":
            length += 1
        name = self.prefix(length)[1:]
        if not name:
            raise yaml.scanner.ScannerError(None, None, "an anchor or alias has no name", start)
        self.forward(length)
        return token_class(name, start, self.get_mark())


class _Dumper(yaml.SafeDumper):
    """Quotes whatever Compose, or a reader of YAML 1.1, would take for something other than text."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else None if isinstance(scalars.resolve(data), str) else '"'
        return self.represent_scalar(_STANDARD + "str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_FILE_BYTES)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str, report: Report) -> ComposeError:
    # The error's own text may quote the line, which may hold a password.
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "nesting depth" in (error.problem or ""):  # libyaml looks ahead, and so may meet its own limit first.
        return report.fatal(Place(file, line), _TOO_DEEP)
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        message += f" {error.context} that starts on line {error.context_mark.line + 1}"
    return report.fatal(Place(file, line), message, _advice(text.split("\n")[:line]))


def _advice(lines: list[str]) -> str:
    """The likely cause of a syntax error in the last of these lines."""
    if re.match(r" *\t", lines[-1]):
        return "Indent with spaces, not tabs."
    if lines[-1].startswith("```"):
        return "Remove the Markdown fence."
    for number, line in enumerate(lines, 1):
        if re.search(r"(?:^ *|[:-])\xa0", line):
            return f"Line {number} has a no-break space, as text from a web page may. Make it a plain one."
    return "Check the indentation, and quote values that hold ': ' or start with a symbol."


class _Builder:
    def __init__(self, events: Iterator[Any], file: str, report: Report) -> None:
        self._events = events
        self._file = file
        self._report = report
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._node(next(self._events), 0)

    def _node(self, event: Any, depth: int) -> Node:
        at = Place(self._file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", at, depth)
        if not event.anchor:
            return self._literal(event, at, depth)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        node = self._literal(event, at, depth)
        self._anchors[event.anchor] = _Anchor(
            node, self._values - values, self._characters - characters, self._deepest - depth
        )
        self._deepest = max(deepest, self._deepest)
        return node

    def _alias(self, name: str, at: Place, depth: int) -> Node:
        if name not in self._anchors:
            hint = "Define the anchor above its use, or quote a value that starts with '*'."
            raise self._report.fatal(at, "this alias names no anchor that is complete by this line", hint)
        anchor = self._anchors[name]
        self._count(at, anchor.values, anchor.characters, depth + anchor.height)
        return anchor.node

    def _count(self, at: Place, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._report.grow(at, values, characters)
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_NESTING:
                raise self._report.fatal(at, _TOO_DEEP)

    def _literal(self, event: Any, at: Place, depth: int) -> Node:
        tag = event.tag or ""
        if tag not in ("", "!", RESET, OVERRIDE) and not tag.startswith(_STANDARD):
            self._report.warn(at, "an unknown YAML tag is ignored", "Quote a value that starts with '!'.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            self._count(at, 1, len(event.value), depth)
            value = self._scalar(event, at)
        elif isinstance(event, yaml.SequenceStartEvent):
            self._count(at, 1, 0, depth + 1)
            value = []
            while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
                value.append(self._node(event, depth + 1))
        else:
            self._count(at, 1, 0, depth + 1)
            value = self._mapping(depth + 1)
        return Node(value, at.line, tag)

    def _scalar(self, event: Any, at: Place) -> scalars.Scalar:
        text: str = event.value
        if event.tag in (None, "!"):
            return text if event.style else scalars.resolve(text)
        kind = event.tag.removeprefix(_STANDARD)
        if kind == "binary":
            try:
                return base64.b64decode(text).decode()
            except ValueError:
                self._report.error(at, "!!binary must hold UTF-8 text in Base64")
        return scalars.resolve(text) if kind in ("null", "bool", "int", "float", "timestamp") else text

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = event.start_mark.line + 1
            key = self._node(event, depth).value
            node = self._node(next(self._events), depth)
            if not isinstance(key, str):
                hint = "Put it in quotes, as you must a value that starts with '{{'."
                self._report.error(Place(self._file, line), "a key must be text", hint)
            elif key in entries:
                message = f"{quote(key)} is repeated from line {entries[key].line}"
                hint = "Merge several anchors with `<<: [*a, *b]`." if key == _MERGE else ""
                self._report.error(Place(self._file, line), message, hint)
            else:
                entries[key] = Node(node.value, line, node.tag)
        if merged := entries.pop(_MERGE, None):
            self._merge(entries, merged)
        return entries

    def _merge(self, entries: dict[str, Node], merged: Node) -> None:
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                self._report.error(Place(self._file, merged.line), "'<<' takes a mapping or a list of them")
                continue
            for key, node in source.value.items():
                entries.setdefault(key, node)
