"""The standing rules: those that a node passes or fails whatever runs on it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from orlop.model.constraints import normalise, parse_constraint
from orlop.placement.node import READY, Node
from orlop.placement.request import Request
from orlop.placement.table import NodeTable
from orlop.placement.values import Ints, Mask

Terms = tuple[Any, ...]  # All of a request that its standing rules are made from.


@dataclass(frozen=True)
class Rule:
    """A test of one property of a node. Nodes with the same value share one evaluation."""

    kind: str
    turned_away: str  # Completes "3 nodes ...".
    subject: str  # Names the property. Rules with one subject have the same `read`.
    read: Callable[[Node], Hashable]
    test: Callable[[Any], bool]
    problem: Callable[[Node], str]  # Completes "node a ...".
    fix: str  # {node} stands for the node's name.
    lookup: tuple[tuple[str, ...], bool] | None = None  # If only these values pass, or only they fail.

    def allows(self, node: Node) -> bool:
        return self.test(self.read(node))

    def mask(self, table: NodeTable) -> Mask:
        coding = table.coding(self.subject, self.read)
        if not coding.values:
            return np.zeros(len(table), bool)
        if self.lookup is None:
            verdicts = np.array([self.test(value) for value in coding.values], bool)
        else:
            # Ids and hostnames have a value for each node, too many to test one by one.
            listed, negated = self.lookup
            verdicts = np.full(len(coding.values), negated)
            verdicts[[coding.index[value] for value in listed if value in coding.index]] = not negated
        return verdicts[coding.codes]


class Standing:
    """Which nodes pass a set of rules, for as long as no node changes."""

    def __init__(self, table: NodeTable, rules: tuple[Rule, ...]) -> None:
        self.table = table
        self.rules = rules
        self.eligible = table.present.copy()
        for rule in rules:
            self.eligible &= rule.mask(table)
        self.open = self.eligible & ready(table)  # Eligible, and taking new work.


def standing(table: NodeTable, request: Request) -> Standing:
    return standing_under(table, terms(request))


def terms(request: Request) -> Terms:
    return (
        request.pools,
        request.constraints,
        request.driver,
        request.platform,
        request.user,
        request.networked,
    )


def standing_under(table: NodeTable, key: Terms) -> Standing:
    return table.derived(key, lambda: Standing(table, _rules(*key)))


def ready(table: NodeTable) -> Mask:
    return table.derived("ready", lambda: table.present & STATE.mask(table))


def usable(table: NodeTable, request: Request) -> Mask:
    """The ready nodes of the request's pools."""
    pools = tuple(request.pools)
    if not pools:
        return ready(table)
    return table.derived(("usable", pools), lambda: ready(table) & _pool_rule(pools).mask(table))


def passes(request: Request, node: Node) -> bool:
    """The same as `Standing.eligible`, for one node."""
    return all(rule.allows(node) for rule in _rules(*terms(request)))


def is_listed(request: Request, node: Node) -> bool:
    """The same as `listed_rows`, for one node."""
    if request.allow_list is not None and node.name not in request.allow_list:
        return False
    if request.target and not request.target_fallback:
        return request.target in (node.name, node.attribute("node.id"))
    return True


def listed_rows(table: NodeTable, request: Request) -> Ints | None:
    """The rows that the allow-list and a target without fallback leave, or None if there is neither."""
    rows = None if request.nodes is None else table.rows_of(request.nodes)
    if request.target and not request.target_fallback:
        target = target_rows(table, request.target)
        return target if rows is None else np.intersect1d(rows, target)
    return rows


def target_rows(table: NodeTable, target: str) -> Ints:
    ids = table.coding("id", lambda node: node.attribute("node.id"))
    named = table.present & (ids.codes == ids.index.get(target, -1))
    named[table.rows_of([target])] = True
    return np.flatnonzero(named)


@lru_cache(maxsize=4096)
def _rules(
    pools: tuple[str, ...],
    constraints: tuple[str, ...],
    driver: str,
    platform: str,
    user: str,
    networked: bool,
) -> tuple[Rule, ...]:
    def each() -> Iterator[Rule]:
        if pools:
            yield _pool_rule(pools)
        yield from map(_constraint_rule, constraints)
        if driver:
            yield _driver_rule(driver)
        if platform:
            yield _platform_rule(platform)
        if networked:
            yield _NETWORK_RULE
        yield _reservation_rule(user)

    return tuple(each())


def _pool_rule(pools: tuple[str, ...]) -> Rule:
    either = " or ".join(pools)
    return Rule(
        "pool",
        f"outside pool {either}",
        "pool",
        attrgetter("pool"),
        pools.__contains__,
        lambda node: f"is in pool {node.pool}",
        f"add a node to pool {either}",
    )


def _constraint_rule(text: str) -> Rule:
    constraint = parse_constraint(text)
    attribute = constraint.attribute

    def read(node: Node) -> str | None:
        value = node.attribute(attribute)
        return None if value is None else normalise(attribute, value)

    def problem(node: Node) -> str:
        value = node.attribute(attribute)
        return f"has no {attribute}" if value is None else f"has {attribute}={value}"

    return Rule(
        "constraint",
        f"not meeting {constraint}",
        attribute,
        read,
        constraint.matches,
        problem,
        f"make {{node}} meet {constraint}, or drop that constraint",
        (constraint.values, constraint.negated) if constraint.is_lookup else None,
    )


def _driver_rule(driver: str) -> Rule:
    return Rule(
        "driver",
        f"without the {driver} driver",
        "drivers",
        attrgetter("drivers"),
        lambda drivers: drivers is None or driver in drivers,
        lambda node: f"lacks the {driver} driver",
        f"enable the {driver} driver on {{node}}",
    )


_NETWORK_RULE = Rule(
    "network",
    "off the cluster's network",
    "off_network",
    attrgetter("off_network"),
    lambda problem: not problem,
    lambda node: f"is off the cluster's network: {node.off_network}",
    "bring {node} onto the network, or do without one: `orlop network set --mode none`",
)


def _platform_rule(platform: str) -> Rule:
    def parts(text: str) -> list[str]:
        return [normalise("node.platform.arch", part) for part in text.split("/")]

    def test(offered: str) -> bool:
        # A part that either side leaves out, such as the v8 of linux/arm64/v8, refuses nothing.
        return all(a == b for a, b in zip(parts(platform), parts(offered), strict=False) if a and b)

    return Rule(
        "platform",
        f"not {platform}",
        "platform",
        attrgetter("platform"),
        test,
        lambda node: f"is {node.platform}",
        f"add a {platform} node",
    )


def _reservation_rule(user: str) -> Rule:
    return Rule(
        "reserved",
        "reserved for other users",
        "reserved_for",
        attrgetter("reserved_for"),
        lambda users: not users or user in users,
        lambda node: f"is reserved for {', '.join(node.reserved_for)}",
        f"reserve {{node}} for {user} too" if user else "lift the reservation of {node}",
    )


STATE = Rule(
    "state",
    "not ready",
    "state",
    attrgetter("state"),
    lambda state: state == READY,
    lambda node: f"is {node.state}",
    "make {node} ready",
)
