"""Reads YAML settings into frozen records.

Every scalar is read as text, and the field that it lands in says what it means. So `no` stays a label's value
and `1.10` a version. A field's unit is left out of its key: `idle_time_s` is written `idle_time: 2m`, and
`largest_task_bytes` is written `largest_task: 2G`.
"""

import math
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from orlop.model.errors import Invalid
from orlop.model.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_YAML_NODES
from orlop.model.scaling import MachineSpec, Scaling, check_scaling, check_types
from orlop.model.units import format_size, parse_duration, parse_size
from orlop.model.validation import suggestion

T = TypeVar("T")

_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I | re.A)
_UNUSABLE = re.compile(r"[\0\ud800-\udfff]")  # No command, path or message could hold these.
_RESOURCE_NAMES = {"cpus": "cpu", "gpus": "gpu"}  # Compose's spellings.
_USUAL_RESOURCES = {"cpu": "cpu", "cores": "cpu", "vcpu": "cpu", "vcpus": "cpu", "gpu": "gpu"}
_USUAL_RESOURCES |= dict.fromkeys(("memory", "mem", "ram"), "memory")


def read_scaling(path: Path) -> Scaling:
    return scaling_from(Document.read(path))


def scaling_from(document: "Document") -> Scaling:
    scaling = document.convert(document.data, Scaling)
    try:
        check_scaling(scaling)
    except Invalid as error:
        raise Invalid(f"{document.name}: {error.message}", error.hint) from None
    return scaling


def as_yaml(settings: msgspec.Struct) -> str:
    """Text that reads back as the same settings. What is at its default is left out."""
    return yaml.safe_dump(_as_written(settings), sort_keys=False, allow_unicode=True)


def _as_written(value: Any, is_size: bool = False) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = {name: getattr(value, name) for name in msgspec.to_builtins(value)}
        return {_key_of(name): _as_written(each, name.endswith("_bytes")) for name, each in fields.items()}
    if isinstance(value, dict):
        return {name: _as_written(each, name == "memory") for name, each in value.items()}
    if _is_list(value):
        return [_as_written(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if is_size and isinstance(value, int) and value % 2**20 == 0:
        return f"{value >> 30}G" if value % 2**30 == 0 else f"{value >> 20}M"
    return value


def _key_of(field: str) -> str:
    return re.sub("_(s|bytes)$", "", field)


def read_types(path: Path) -> tuple[MachineSpec, ...]:
    """The machine types of a pool's settings, or of a file that has only `types`."""
    document = Document.read(path)
    if isinstance(document.data, dict):
        kinds = document.convert({"provider": "none"} | document.data, Scaling).types
    else:
        kinds = document.convert(document.data, tuple[MachineSpec, ...])
    if not kinds:
        raise Invalid(f"{path} has no machine types", "List them under types.")
    try:
        check_types(kinds)
    except Invalid as error:
        raise Invalid(f"{path}: {error.message}", error.hint) from None
    return kinds


class Document:
    """Plain data, and the line of each key in it if it came from a file."""

    def __init__(self, data: Any, name: str = "") -> None:
        self.data, self.name = data, name
        self._lines: dict[str, int] = {}
        self._count = 0

    @classmethod
    def read(cls, path: Path) -> "Document":
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise Invalid(f"cannot read {path}: {error.strerror}") from error
        if len(content) > MAX_FILE_BYTES:
            raise Invalid(f"{path} is larger than the limit of {format_size(MAX_FILE_BYTES)}")
        document = cls(None, str(path))
        try:
            roots = [root for root in yaml.compose_all(content, yaml.SafeLoader) if not _is_null(root)]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = (
                "Indent with spaces, and quote values that hold ': ' or start with a symbol such as { or !."
            )
            if "\xa0".encode() in content:
                hint = "It has no-break spaces, as pasted text may. Replace them with plain ones."
            raise Invalid(f"{path}:{line}: not valid YAML: {error.problem}", hint) from None
        except yaml.YAMLError:
            raise Invalid(f"{path} is not text", "Save it as UTF-8, without control characters.") from None
        except (ValueError, OverflowError):
            raise Invalid(f"{path}: an escape in a tag or in quotes is not a character") from None
        except RecursionError:
            raise Invalid(f"{path} is nested deeper than the limit of {MAX_NESTING} levels") from None
        if len(roots) != 1:
            raise Invalid(f"{path} holds several YAML documents" if roots else f"{path} is empty")
        document.data = document._plain(roots[0], "", 0)
        return document

    def error(self, key: str, message: str, hint: str = "") -> Invalid:
        place = f"{self.name}:{self._lines[key]}" if key in self._lines else self.name
        return Invalid(": ".join(filter(None, (place, key, message))), hint)

    def convert(self, value: Any, kind: type[T], key: str = "") -> T:
        return typing.cast(T, self._convert(value, kind, key, ""))

    def _plain(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._count += 1
        if depth > MAX_NESTING or self._count > MAX_YAML_NODES // 10:
            raise Invalid(f"{self.name} is too deep or too large once its aliases are expanded")
        self._lines.setdefault(key, node.start_mark.line + 1)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise self.error(key, f"{node.tag} is read as a YAML tag", "Quote a value that starts with '!'.")
        if isinstance(node, yaml.ScalarNode):
            return None if _is_null(node) else self._text(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, f"{key}[{index}]", depth + 1) for index, item in enumerate(node.value)]
        entries: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self.error(key, "a key must be text", "Quote a value that starts with '{'.")
            inner = _join(key, self._text(name, key))
            self._lines[inner] = name.start_mark.line + 1
            if name.value in entries:
                raise self.error(inner, "this key is repeated")
            entries[name.value] = self._plain(value, inner, depth + 1)
        merged = entries.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            entries = self._expect(source, dict, _join(key, "<<")) | entries
        return entries

    def _text(self, node: yaml.ScalarNode, key: str) -> str:
        if _UNUSABLE.search(node.value):
            raise self.error(key, "an escape in quotes stands for NUL, or for no character")
        return str(node.value)

    def _convert(self, value: Any, kind: Any, key: str, unit: str) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if kind is Any:
            return value
        if origin is types.UnionType:
            if value is None and types.NoneType in arguments:
                return None
            # In `str | tuple[str, ...]`, the form that is written decides.
            listed = [each for each in arguments if typing.get_origin(each) is tuple]
            return self._convert(value, listed[0] if listed and _is_list(value) else arguments[0], key, unit)
        if origin is tuple:
            if arguments[0] is MachineSpec and _is_list(value):
                self._check_priced(value, key)
            items = enumerate(self._expect(list(value) if _is_list(value) else value, list, key))
            return tuple(self._convert(item, arguments[0], f"{key}[{index}]", unit) for index, item in items)
        if origin is dict:
            entries = self._expect(value, dict, key)
            if arguments[1] is float:
                return self._resources(entries, key)
            return {name: self._convert(v, arguments[1], _join(key, name), "") for name, v in entries.items()}
        if issubclass(kind, msgspec.Struct):
            return self._record(self._expect(value, dict, key), kind, key)
        if value is None or isinstance(value, dict | list | tuple):
            raise self.error(key, "this needs a single value")
        try:
            return _scalar(str(value), kind, unit)
        except Invalid as error:
            raise self.error(key, error.message, error.hint) from None

    def _check_priced(self, kinds: list[Any], key: str) -> None:
        """Beside real prices, the default one would decide what is bought."""
        priced = [kind.get("price") is not None for kind in kinds if isinstance(kind, dict)]
        if any(priced) and not all(priced):
            raise self.error(f"{key}[{priced.index(False)}]", "this type has no price, and others have")

    def _record(self, entries: Mapping[str, Any], kind: type[msgspec.Struct], key: str) -> Any:
        fields = {_key_of(field.name): field for field in msgspec.structs.fields(kind)}
        given = {}
        for name, value in entries.items():
            if name.startswith("x-"):  # A place for anchors, as in Compose.
                continue
            if name not in fields:
                hint = suggestion(name.lower(), fields) or f"The keys here are {', '.join(fields)}."
                raise self.error(_join(key, name), "unknown key", hint)
            field = fields[name]
            if value is not None:
                given[field.name] = self._convert(
                    value, field.type, _join(key, name), field.name[len(name) :]
                )
        for name, field in fields.items():
            if field.required and field.name not in given:
                raise self.error(key, f"{name} is missing")
        return kind(**given)

    def _resources(self, entries: Mapping[str, Any], key: str) -> dict[str, float]:
        amounts: dict[str, float] = {}
        for written, value in entries.items():
            name, inner = _RESOURCE_NAMES.get(written, written), _join(key, written)
            # Any name is a resource, so one of these misspelt would match no request, in silence.
            usual = _USUAL_RESOURCES.get(
                name.lower().removesuffix("s"), _USUAL_RESOURCES.get(name.lower(), name)
            )
            if usual != name or name in amounts:
                raise self.error(inner, f"this resource is written {usual}, and once")
            amounts[name] = float(self._convert(value, float, inner, "_bytes" if name == "memory" else ""))
            if name == "memory" and 0 < amounts[name] < 2**20:
                raise self.error(inner, f"this is {amounts[name]:g} bytes", "Give its unit, as in 16G.")
        return amounts

    def _expect(self, value: Any, kind: type[T], key: str) -> T:
        if not isinstance(value, kind):
            hint = "Write it like {key: value}." if kind is dict else "Write it like [a, b]."
            raise self.error(key, f"this must be a {'mapping' if kind is dict else 'list'}", hint)
        return value


def _scalar(text: str, kind: type, unit: str) -> Any:
    if kind is str:
        return text
    text = text.strip()
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise Invalid(f"{text[:80]!r} is neither true nor false")
        return _BOOLEANS[text.lower()]
    if unit == "_bytes":
        return parse_size(text + "B" if text.endswith("i") else text)
    if unit == "_s" and text[-1:].isalpha():
        return parse_duration(text.replace(" ", ""))
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        raise Invalid(
            f"{text[:80]!r} is not a number of 0 or more", "Write it like 4 or 0.25, with no commas."
        )
    if kind is int and number % 1:
        raise Invalid(f"{text[:80]!r} is not a whole number")
    return kind(number)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _join(key: str, name: str) -> str:
    return f"{key}.{name[:80]}" if key else name[:80]
