"""The kinds of value in a Compose file. A shape knows all four stages in the life of its value.

    read      one file's node becomes data: checked, typed, in the long form, with absolute paths
    merge     a later file's data, or an extending service's, is laid over earlier data
    complete  once all is merged, defaults are added, and what is missing is an error
    show      the data is printed as Compose prints it

`read` raises `Invalid` for the node it was given. A container reports that and goes on to the next entry.
"""

import json
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from orlop.compose.problems import ComposeError, Place, Report, holds_nul, quote, suggest
from orlop.compose.scalars import Timestamp, as_text
from orlop.compose.syntax import BROKEN, OVERRIDE, RESET, Node
from orlop.compose.tree import Map, Seq
from orlop.model.errors import Invalid

_REFUSED = object()


@dataclass(frozen=True)
class Reader:
    directory: Path  # Where relative paths start.
    home: str
    report: Report

    def read(self, shape: "Shape", node: Node, at: Place) -> Any:
        if node.tag == BROKEN:
            return _REFUSED
        if node.value is None:
            return None
        try:
            if _has_nul(node.value):
                raise holds_nul()
            return shape.read(node, at, self)
        except ComposeError:
            raise
        except Invalid as error:
            self.report.error(at, error.message, error.hint)
            return _REFUSED

    def read_into(self, parent: Map, key: str, shape: "Shape", node: Node) -> None:
        if node.tag in (RESET, OVERRIDE):
            parent.dropped.add(key)
        if node.tag != RESET:
            at = parent.place.child(key, node.line)
            value = self.read(shape, node, at)
            if value is _REFUSED:
                parent.damaged = True
            else:
                parent.put(key, value, at)


def _has_nul(value: object) -> bool:
    """In a text, or in a mapping's own keys."""
    return "\0" in (value if isinstance(value, str) else "".join(value) if isinstance(value, dict) else "")


class Shape:
    what = "a value"  # Completes "must be".
    nullable = False
    shown_empty = False  # Compose leaves out most values that are zero, false or empty.

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        raise NotImplementedError

    def merge(self, base: Any, over: Any) -> Any:
        return over

    def complete(self, value: Any, report: Report) -> Any:
        """None drops a value that has been reported."""
        return value

    def show(self, value: Any, as_yaml: bool) -> Any:
        """Compose's YAML can be read back. Its JSON loses `x-` keys and has a few oddities."""
        return value

    def mismatch(self, node: Node, hint: str = "") -> Invalid:
        kinds = {dict: "a mapping", list: "a list", str: "text", bool: "a boolean", Timestamp: "a date"}
        return Invalid(f"must be {self.what}, not {kinds.get(type(node.value), 'a number')}", hint)


S = TypeVar("S", bound=Shape)


def shown_empty(shape: S) -> S:
    shape = copy(shape)
    shape.shown_empty = True
    return shape


def nullable(shape: S) -> S:
    shape = copy(shape)
    shape.nullable = True
    return shape


def as_node(value: object, line: int) -> Node:
    """The long form of a short one, as if it had been written on that line."""
    if isinstance(value, Node):
        return value
    if isinstance(value, dict):
        value = {key: as_node(item, line) for key, item in value.items()}
    elif isinstance(value, list):
        value = [as_node(item, line) for item in value]
    return Node(value, line)


class Extension(Shape):
    """Anything at all, under an `x-` key."""

    nullable = True
    shown_empty = True

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        if isinstance(node.value, dict):
            result = Map(at)
            for key, item in node.value.items():
                reader.read_into(result, key, self, item)
            return result
        if isinstance(node.value, list):
            return [self.read(item, at, reader) for item in node.value if item.tag != RESET]
        return node.value.isoformat() if isinstance(node.value, Timestamp) else node.value

    def merge(self, base: Any, over: Any) -> Any:
        if isinstance(base, Map) and isinstance(over, Map):
            return _merge_maps(base, over, lambda key: self)
        if isinstance(base, list) and isinstance(over, list):
            inherited = set(map(_fingerprint, base))
            return base + [item for item in over if _fingerprint(item) not in inherited]
        return over


_EXTENSION = Extension()


def _merge_maps(base: Map, over: Map, shape_of: Callable[[str], Shape | None]) -> Map:
    """Keys that have no shape are replaced, even by null."""
    result = base.clone()
    result.dropped = set(over.dropped)
    result.damaged |= over.damaged
    for key in over.dropped:
        result.pop(key, None)
    for key, value in over.items():
        shape = shape_of(key)
        if shape and result.get(key) is not None:
            if value is not None:
                result.put(key, shape.merge(result[key], value), over.at(key))
            elif isinstance(shape, Replaced):
                result.put(key, None, over.at(key))
        else:
            result.put(key, value, over.at(key))
    return result


def _complete_map(value: Map, shape_of: Callable[[str], Shape | None], report: Report) -> Map:
    result = value.clone()
    for key, item in value.items():
        shape = shape_of(key)
        if not shape or (item is None and shape.nullable):
            continue
        if item is None:
            report.error(value.at(key), f"must be {shape.what}, not empty", "Fill it in or remove it.")
        result[key] = None if item is None else shape.complete(item, report)
        if result[key] is None:
            del result[key]
            result.damaged = True
    return result


class Replaced(Shape):
    """A value that a later file replaces even with null."""


@dataclass
class Record(Shape):
    """A mapping with known keys."""

    fields: Mapping[str, Shape]
    required: tuple[str, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)
    short: Callable[[str], Mapping[str, object]] | None = None  # Expands the form that is one string.
    check: Callable[[Map, Report], None] | None = None  # Sees the complete value, and may amend it.

    what = "a mapping"
    shown_empty = True

    def _shape_of(self, key: str) -> Shape | None:
        return self.fields.get(key, _EXTENSION if key.startswith("x-") else None)

    def read(self, node: Node, at: Place, reader: Reader) -> Map:
        if self.short and isinstance(node.value, str):
            node = as_node(self.short(node.value), node.line)
        if not isinstance(node.value, dict):
            raise self.mismatch(node)
        result = Map(at)
        for key, item in node.value.items():
            if shape := self._shape_of(key):
                reader.read_into(result, key, shape, item)
            else:
                result.damaged = True
                reader.report.error(at.child(key, item.line), "unknown key", self._advice(key))
            if shape is _EXTENSION and "x-orlop" in self.fields and suggest(key, ["x-orlop"]):
                reader.report.warn(at.child(key, item.line), "is ignored", "Did you mean 'x-orlop'?")
        return result

    def _advice(self, key: str) -> str:
        if "\xa0" in key:
            return "It has a no-break space, as text from a web page may. Make it a plain one."
        for name, shape in self.fields.items():
            if isinstance(shape, Record) and key in shape.fields:
                return suggest(key, self.fields, f"Does it belong under {quote(name)}?")
        return suggest(key, self.fields)

    def merge(self, base: Map, over: Map) -> Map:
        return _merge_maps(base, over, self._shape_of)

    def complete(self, value: Map, report: Report) -> Map | None:
        result = _complete_map(value, self._shape_of, report)
        if missing := [key for key in self.required if key not in result]:
            if not result.damaged:
                report.error(value.place, f"needs {' and '.join(map(quote, missing))}")
            return None
        for key, default in self.defaults.items():
            result.setdefault(key, Map(value.place) if default == {} else default)
        if self.check:
            self.check(result, report)
        return result

    def show(self, value: Map, as_yaml: bool) -> Any:
        shown = {}
        for key, item in value.items():
            shape = self._shape_of(key)
            if not shape or (key.startswith("x-") and not as_yaml):
                continue
            if item or (item is not None and shape.shown_empty):
                shown[key] = shape.show(item, as_yaml)
        return shown


@dataclass
class Table(Shape):
    """A mapping from names that the user chooses."""

    entry: Shape
    listed: Callable[[], object] | None = None  # Where a list of names will do, what each stands for.
    check_name: Callable[[str], None] | None = None

    what = "a mapping"

    def read(self, node: Node, at: Place, reader: Reader) -> Map:
        if self.listed and isinstance(node.value, list):
            names = List(_NAME).read(node, at, reader).placed()
            node = Node({name: as_node(self.listed(), place.line) for name, place in names}, node.line)
        if not isinstance(node.value, dict):
            raise self.mismatch(node)
        result = Map(at)
        for name, item in node.value.items():
            if self.check_name:
                with reader.report.catching(at.child(name, item.line)):
                    self.check_name(name)
            reader.read_into(result, name, self.entry, item)
        return result

    def merge(self, base: Map, over: Map) -> Map:
        return _merge_maps(base, over, lambda name: self.entry)

    def complete(self, value: Map, report: Report) -> Map:
        return _complete_map(value, lambda name: self.entry, report)

    def show(self, value: Map, as_yaml: bool) -> Any:
        return {
            name: None if item is None else self.entry.show(item, as_yaml) for name, item in value.items()
        }


def _fingerprint(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


@dataclass
class List(Shape):
    """Merging appends what is new. Of items with one identity, the last takes the first one's position."""

    item: Shape
    identity: Callable[[Any], Hashable] | None = None
    single: bool = False  # One string may stand for a list of one.
    expand: Callable[[str], list[Any]] | None = None  # Turns an item that is not a mapping into several.

    what = "a list"

    def read(self, node: Node, at: Place, reader: Reader) -> Seq:
        if self.single and isinstance(node.value, str):
            node = Node([Node(node.value, node.line)], node.line)
        if not isinstance(node.value, list):
            raise self.mismatch(node, "Start each item with '- '.")
        result = Seq()
        for index, written in enumerate(node.value):
            place = at.child(index, written.line)
            for item in self._items(written, place, reader.report):
                value = reader.read(self.item, item, place)
                if value is not _REFUSED:
                    result.add(value, place)
        return result

    def _items(self, node: Node, at: Place, report: Report) -> list[Node]:
        if node.tag in (RESET, BROKEN):
            return []
        if node.value is None:
            report.error(at, f"must be {self.item.what}, not empty", "Fill it in or remove it.")
            return []
        if not self.expand or isinstance(node.value, dict | list):
            return [node]
        with report.catching(at):
            items = self.expand(as_text(node.value))
            report.grow(at, sum(2 * len(item) + 1 for item in items))
            return [as_node(item, node.line) for item in items]
        return []

    def merge(self, base: Seq, over: Seq) -> Seq:
        result = Seq()
        for item, at in base.placed():
            result.add(item, at)
        inherited = set(map(_fingerprint, base))
        for item, at in over.placed():
            if _fingerprint(item) not in inherited:
                result.add(item, at)
        return result

    def complete(self, value: Seq, report: Report) -> Seq:
        unique: dict[Hashable, tuple[Any, Place]] = {}
        for index, (item, at) in enumerate(value.placed()):
            item = self.item.complete(item, report)
            if item is not None:
                unique[self.identity(item) if self.identity else index] = item, at
        result = Seq()
        for item, at in unique.values():
            result.add(item, at)
        return result

    def show(self, value: Seq, as_yaml: bool) -> Any:
        return [self.item.show(item, as_yaml) for item in value]


@dataclass
class Text(Shape):
    convert: Callable[[str], object] = str  # May raise Invalid.
    loose: bool = False  # Numbers and booleans are turned into text.

    what = "text"

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        if isinstance(node.value, dict):
            raise self.mismatch(node, "Quote it if it holds ': ' or ends in ':'.")
        if isinstance(node.value, list):
            raise self.mismatch(node)
        if not (self.loose or isinstance(node.value, str)):
            raise self.mismatch(node, "Put it in quotes.")
        return self.convert(as_text(node.value))


_NAME = Text()


@dataclass
class Pairs(Shape):
    """A mapping to text, or a list of NAME=value."""

    bare: str | None = ""  # The value of a name that is given none.
    value: Shape = field(default_factory=lambda: Text(loose=True))

    what = "a mapping or a list of NAME=value"

    def read(self, node: Node, at: Place, reader: Reader) -> Map:
        result = Map(at)
        if isinstance(node.value, dict):
            for name, item in node.value.items():
                reader.read_into(result, name, self.value, item)
        elif isinstance(node.value, list):
            for text, place in List(_NAME).read(node, at, reader).placed():
                name, equals, value = text.partition("=")
                reader.read_into(result, name, self.value, Node(value if equals else None, place.line))
        else:
            raise self.mismatch(node)
        result.update({name: self.bare for name, value in result.items() if value is None})
        return result

    def merge(self, base: Map, over: Map) -> Map:
        return _merge_maps(base, over, lambda name: None)

    def complete(self, value: Map, report: Report) -> Map:
        return value.clone()  # Services that extend one base share its values, and this one is added to.
