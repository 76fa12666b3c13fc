"""The nodes and pools to simulate: alike ones, those of a CSV, YAML or JSON file, or a snapshot's."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import yaml

from orlop.control.nodes import check_node
from orlop.model.errors import Invalid
from orlop.model.node import NodeFacts
from orlop.model.records import DEFAULT_POOL, Availability, Node
from orlop.model.snapshot import Snapshot
from orlop.model.validation import DRIVERS, check_name, check_strategy, suggestion
from orlop.model.views import PoolChange
from orlop.simulation import cells
from orlop.simulation.tables import IGNORED, RESOURCE_COLUMNS, Row, Warn, column_of, read_rows, read_text
from orlop.simulation.world import NewNode, new_node

MOST_NODES = 100_000

_OWN = "count zone model labels pool role platform drivers state availability problem reserved_for"
_COLUMNS = {
    **RESOURCE_COLUMNS,
    **dict.fromkeys(("name", "node", "hostname", "sn"), "name"),
    **{name: name for name in (*_OWN.split(), "zones", "label.", "resource.")},
    **dict.fromkeys(("address", "reserved", "tasks", "strangers", "version", "connected"), IGNORED),
}
_STANDARD = {"cpu": "cpus", "memory": "memory", "gpu": "gpus"}  # Resources, and their columns.
_RESOURCE_NAMES = {column: name for name, column in _STANDARD.items()}  # Which are Compose's spellings too.


@dataclass
class Fleet:
    nodes: dict[str, NewNode] = field(default_factory=dict)
    pools: dict[str, PoolChange] = field(default_factory=dict)

    def add(self, node: NewNode) -> None:
        check_name("a node", node.name)
        check_name("a pool", node.pool)
        check_node(Node(node.name, "", node.facts))
        if node.name in self.nodes:
            raise Invalid(f"there are two nodes named {node.name!r}")
        self.nodes[node.name] = node
        self.pools.setdefault(node.pool, PoolChange())

    def add_alike(self, like: NewNode, count: int, zones: Sequence[str] = ()) -> None:
        """They are numbered after `like`, and dealt out over the zones."""
        if not 0 <= count <= MOST_NODES - len(self.nodes):
            raise Invalid(f"{count} nodes are asked for", f"A simulation has up to {MOST_NODES:,}.")
        number = 0
        for index in range(count):
            number += 1
            while (name := f"{like.name}-{number}") in self.nodes:
                number += 1
            labels = like.facts.labels | ({"zone": zones[index % len(zones)]} if zones else {})
            facts = msgspec.structs.replace(like.facts, address=name, hostname=name, labels=labels)
            self.add(like._replace(name=name, facts=facts))

    def add_snapshot(self, snapshot: Snapshot) -> None:
        for pool in snapshot.pools:
            settings = pool.strategy, pool.overcommit, pool.exclusive, pool.default_reservation
            self.pools[pool.name] = PoolChange(*settings, rebalance=pool.rebalance or None)
        for view in snapshot.nodes:
            known = view.address, view.name, view.platform, view.resources, view.labels, tuple(view.drivers)
            facts = NodeFacts(*known, problem=view.problem)
            standing = Availability(view.availability), tuple(view.reserved_for), view.state == "lost"
            self.add(NewNode(view.name, facts, view.pool, view.role, *standing))

    def add_file(self, path: Path, warn: Warn) -> None:
        text = read_text(path)
        is_json = text.lstrip().startswith(("[", "{")) and path.suffix.lower() != ".csv"
        if is_json or path.suffix.lower() in (".yaml", ".yml", ".json"):
            rows = self._read_yaml(path, text.replace("\t", " ") if is_json else text, warn)
        else:
            rows = list(read_rows(path, _COLUMNS, warn))
        if not rows:
            raise Invalid(f"{path} describes no node")
        for row in rows:
            self._add_row(row)

    def _add_row(self, row: Row) -> None:
        node, zones = _node_of(row), row.get("zones", _words, _NO_WORDS)
        count = row.get("count", cells.whole, 1)
        try:
            if count == 1 and "name" in row.values and not zones:
                self.add(node)
            else:
                self.add_alike(node, count, zones)
        except Invalid as error:
            raise row.error(error.message, error.hint) from error

    def _read_yaml(self, path: Path, text: str, warn: Warn) -> list[Row]:
        try:
            root = yaml.compose(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise Invalid(f"{path}:{mark.line + 1 if mark else 1}: {problem}") from error
        if isinstance(root, yaml.MappingNode):
            sections = dict(_entries(path, root))
            if unknown := sections.keys() - {"nodes", "pools"}:
                raise _error(path, sections[min(unknown)], f"{min(unknown)!r} is neither nodes nor pools")
            for name, settings in _entries(path, sections["pools"]) if "pools" in sections else ():
                self.pools[name] = _pool_of(path, name, settings)
            root = sections.get("nodes")
        if root is not None and not isinstance(root, yaml.SequenceNode):
            raise _error(path, root, "a list of nodes is expected")
        return [_row_of(path, item, warn) for item in (root.value if root else ())]


_NO_WORDS: tuple[str, ...] = ()


def _words(text: str, mark: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"[\s,;|]+", text)))


def _labels(text: str, mark: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in _words(re.sub(r" *= *", "=", text), mark)]
    if not all(key and sign for key, sign, _ in pairs):
        raise Invalid(f"{text!r} is not a list of KEY=VALUE")
    return {key: value for key, _, value in pairs}


def _one_of(*choices: str) -> Callable[[str, str], str]:
    def parse(text: str, mark: str) -> str:
        if text.lower() not in choices:
            raise Invalid(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _node_of(row: Row) -> NewNode:
    values = row.values
    labels = row.get("labels", _labels, dict[str, str]())
    labels |= {name: values[name] for name in ("zone", "model") if name in values}
    labels |= {name: values[column] for name, column in row.family("label").items()}
    if not (resources := row.resources()):
        raise row.error("the node has no resources", "Give it cpus and memory.")
    node = new_node(values.get("name", "node"), resources, labels, values.get("pool", DEFAULT_POOL))
    return node._replace(
        facts=msgspec.structs.replace(
            node.facts,
            platform=values.get("platform", node.facts.platform),
            drivers=row.get("drivers", _words, _NO_WORDS) or DRIVERS,
            problem=values.get("problem", ""),
        ),
        role=row.get("role", _one_of("worker", "manager"), "worker"),
        availability=Availability(row.get("availability", _one_of(*Availability), "active")),
        reserved_for=row.get("reserved_for", _words, _NO_WORDS),
        lost=row.get("state", _one_of("ready", "suspect", "lost"), "ready") == "lost",
    )


def _error(path: Path, at: yaml.Node, message: str, hint: str = "") -> Invalid:
    return Invalid(f"{path}:{at.start_mark.line + 1}: {message}", hint)


def _entries(path: Path, mapping: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    if not isinstance(mapping, yaml.MappingNode):
        raise _error(path, mapping, "keys with values are expected")
    seen = set()
    for key, value in mapping.value:
        if (name := _text(path, key)) in seen:
            raise _error(path, key, f"{name!r} is given twice")
        seen.add(name)
        yield name, value


def _text(path: Path, value: yaml.Node) -> str:
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise _error(path, value, "a plain value is expected")
    return " ".join(item.value.strip() for item in items)


def _row_of(path: Path, item: yaml.Node, warn: Warn) -> Row:
    """A node in YAML is flattened to the columns that it would have in CSV."""
    found: dict[str, tuple[str, yaml.Node]] = {}

    def put(column: str, key: str, value: yaml.Node) -> None:
        if column in found:
            raise _error(path, value, f"{found[column][0]!r} and {key!r} mean the same")
        found[column] = key, value

    for key, value in _entries(path, item):
        if key in ("labels", "resources") and isinstance(value, yaml.MappingNode):
            for name, inner in _entries(path, value):
                standard = _STANDARD.get(_RESOURCE_NAMES.get(name, name)) if key == "resources" else None
                put(standard or f"{key[:-1]}.{name}", f"{key}.{name}", inner)
        elif key == "<<":
            raise _error(path, item, "merges with << are not supported", "Use `count` for alike nodes.")
        elif not (column := column_of(key, _COLUMNS)):
            warn(
                str(_error(path, value, f"{key!r} is not known, and is left out", suggestion(key, _COLUMNS)))
            )
        elif column != IGNORED:
            put(column, key, value)
    values = {column: _text(path, value) for column, (_, value) in found.items()}
    return Row(
        f"{path}:{item.start_mark.line + 1}",
        {column: text for column, text in values.items() if text not in ("", "null", "~")},
        {column: key for column, (key, _) in found.items()},
        places={column: f"{path}:{value.start_mark.line + 1}" for column, (_, value) in found.items()},
    )


def _pool_of(path: Path, name: str, settings: yaml.Node) -> PoolChange:
    fields: dict[str, str | Mapping[str, float]] = {}
    for key, value in _entries(path, settings):
        if key in ("overcommit", "default_reservation"):
            fields[key] = {
                _RESOURCE_NAMES.get(resource, resource): _amount(path, key, resource, inner)
                for resource, inner in _entries(path, value)
            }
        else:
            fields[key] = _text(path, value)
    try:
        check_name("a pool", name)
        pool = msgspec.convert(fields, PoolChange, strict=False)
        check_strategy(pool.strategy or "spread")
    except (Invalid, msgspec.ValidationError) as error:
        raise _error(path, settings, f"pool {name}: {error}") from error
    return pool


def _amount(path: Path, key: str, resource: str, value: yaml.Node) -> float:
    parse = cells.size if (key, resource) == ("default_reservation", "memory") else cells.amount
    text = _text(path, value)
    try:
        return parse(text)
    except Invalid as error:
        raise _error(path, value, f"{key}.{resource}: {error.message}", error.hint) from error
