"""Failure domains: the groups of nodes that a request's replicas are spread over."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orlop.placement import rules
from orlop.placement.node import Node
from orlop.placement.request import Request
from orlop.placement.table import NodeTable
from orlop.placement.values import Ints, Mask

ZONE = "zone"
_MACHINE_ID = "iaas-id"  # Providers give each machine its own, so it says nothing about domains.


@dataclass(frozen=True)
class Level:
    """One way to divide the nodes. The domains of an inner level each lie within one of the level above."""

    codes: Ints  # Each row's domain.
    names: Sequence[str]  # Each domain's name, such as zone=x.


@dataclass(frozen=True)
class Domains:
    levels: tuple[Level, ...] = ()  # Outermost first.
    notes: tuple[str, ...] = ()


_NONE = Domains()


def domains_for(table: NodeTable, request: Request) -> Domains:
    pools = tuple(request.pools)
    if request.spread:
        keys = tuple(request.spread)
        return table.derived(("spread", keys), lambda: _labelled(table, keys))
    if request.infer_domains:
        return table.derived(("inferred", pools), lambda: _inferred(table, rules.usable(table, request)))
    if request.strategy == "spread":
        return table.derived(("zones", pools), lambda: _zones(table, rules.usable(table, request)))
    return _NONE


def replicas_by_domain(levels: Sequence[Level], own: Ints, usable: Mask) -> list[Ints]:
    """Counted on all usable nodes, full ones too, or a zone with full nodes would look emptier than it is."""
    rows = ((own > 0) & usable).nonzero()[0]
    counts = own[rows]
    return [np.bincount(level.codes[rows], counts, len(level.names)).astype(np.int64) for level in levels]


def _level(table: NodeTable, keys: tuple[str, ...]) -> Level:
    def read(node: Node) -> str:
        # Nodes without the label form a domain of their own, as in Swarm.
        return ", ".join(f"{key}={node.labels[key]}" if key in node.labels else f"no {key}" for key in keys)

    coding = table.coding(keys, read)
    return Level(coding.codes, coding.values)


def _is_carried(table: NodeTable, key: str, among: Mask) -> bool:
    coding = table.coding(("carries", key), lambda node: key in node.labels)
    return bool((among & (coding.codes == coding.index.get(True, -1))).any())


def _labelled(table: NodeTable, keys: tuple[str, ...]) -> Domains:
    missing = [key for key in keys if not _is_carried(table, key, table.present)]
    carried = tuple(key for key in keys if key not in missing)
    return Domains(
        tuple(_level(table, carried[: depth + 1]) for depth in range(len(carried))),
        tuple(f"no node has the label {key}, so spreading over it has no effect" for key in missing),
    )


def _zones(table: NodeTable, usable: Mask) -> Domains:
    return Domains((_level(table, (ZONE,)),)) if _is_carried(table, ZONE, usable) else _NONE


def _inferred(table: NodeTable, usable: Mask) -> Domains:
    """Nodes form a domain if their labels are equal, once those that all nodes share are set aside."""
    nodes = {row: node for row in usable.nonzero()[0].tolist() if (node := table.nodes[row])}
    labels = {
        row: {(k, v) for k, v in node.labels.items() if k != _MACHINE_ID} for row, node in nodes.items()
    }
    common = set.intersection(*labels.values()) if labels else set()
    groups: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for row, own in labels.items():
        groups.setdefault(tuple(sorted(own - common)), []).append(row)
    if len(groups) < 2:
        return _NONE
    if conflict := _conflict({group: nodes[rows[0]].name for group, rows in groups.items()}):
        note = (
            f"labels are inconsistent, so no domains were inferred: {conflict}; name the keys to spread over"
        )
        return Domains(notes=(note,))
    codes = np.zeros(len(table), np.int64)
    for code, rows in enumerate(groups.values()):
        codes[rows] = code
    return Domains((Level(codes, [", ".join(f"{k}={v}" for k, v in group) for group in groups]),))


def _conflict(groups: dict[tuple[tuple[str, str], ...], str]) -> str:
    """Groups are domains only if they have equally many labels and share none."""
    first, first_node = next(iter(groups.items()))
    owners: dict[tuple[str, str], str] = {}
    for group, node in groups.items():
        if len(group) != len(first):
            return f"{first_node} and {node} have different numbers of labels"
        for label in group:
            if owners.setdefault(label, node) != node:
                return f"{owners[label]} and {node} share {label[0]}={label[1]} but differ on another label"
    return ""
