"""Works out why one more replica fits nowhere.

This runs at the time of the decision and keeps only a few numbers and names. Keeping the arrays for later
would be quicker, but a server holds an explanation for every service that waits.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from orlop.model.units import plural
from orlop.placement import room, rules
from orlop.placement.explanation import Explanation, Miss, Obstacle, Rejection
from orlop.placement.ledger import Ledger
from orlop.placement.request import Port, Request
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, UNIT, Ints, Mask, show


class Refusal:
    """`rows` are the nodes that were tried, or None for all. With `every_node`, the rest are counted too."""

    def __init__(
        self, table: NodeTable, ledger: Ledger, request: Request, rows: Ints | None, every_node: bool = True
    ) -> None:
        self._every_node = every_node
        self._table, self._ledger, self._request, self._rows = table, ledger, request, rows
        self._standing = rules.standing(table, request)

    def explain(self, placed: int, unplaced: int, notes: tuple[str, ...]) -> Explanation:
        name = self._request.name
        rejections = [*(self._unlisted() if self._every_node else ()), *self._by_standing_rules()]
        if nothing := self._nothing_to_try():
            cause, fix = nothing
            return Explanation(name, placed, unplaced, tuple(rejections), None, cause, (fix,), notes)
        is_open = room.select(self._standing.open, self._rows)
        checks = list(room.checks(self._ledger, self._request, self._rows, self._request.waive))
        left = is_open
        for kind, subject, passing in checks:
            if turned_away := int(np.count_nonzero(left > passing)):
                rejections.append(Rejection(kind, turned_away, self._turned_away(kind, subject)))
                left = left & passing
        rejections.sort(key=lambda rejection: -rejection.nodes)
        nearest = self._miss(self._nearest(is_open, checks), checks)
        fixes = tuple(obstacle.fix for obstacle in nearest.obstacles)
        return Explanation(name, placed, unplaced, tuple(rejections), nearest, "", fixes, notes)

    def _nothing_to_try(self) -> tuple[str, str] | None:
        request, table = self._request, self._table
        if not table.present.any():
            return "the cluster has no nodes", "add a node"
        if request.pools and not (self._standing.rules[0].mask(table) & table.present).any():
            pools = " or ".join(request.pools)
            return f"there are no nodes in pool {pools}", f"add a node to pool {pools}"
        if self._rows is None or len(self._rows):
            return None
        if request.nodes is not None and not len(table.rows_of(request.nodes)):
            listed = ", ".join(request.nodes[:5]) + (", ..." if len(request.nodes) > 5 else "")
            return f"the allow-list ({listed or 'empty'}) matches no node", "list a node that exists"
        if request.target and not request.target_fallback:
            if not len(rules.target_rows(table, request.target)):
                return (
                    f"the target {request.target} is not a node",
                    "name another target, or allow a fallback",
                )
            if request.nodes is not None:
                return f"the target {request.target} is not on the allow-list", "add it to the list"
        return "none of the nodes asked for exists and is allowed", "name other nodes"

    def _unlisted(self) -> list[Rejection]:
        request = self._request
        left_out = 0 if self._rows is None else int(np.count_nonzero(self._table.present)) - len(self._rows)
        if not left_out:
            return []
        if request.target and not request.target_fallback:
            return [Rejection("target", left_out, f"other than the target {request.target}")]
        return [Rejection("allow_list", left_out, "not on the allow-list")]

    def _by_standing_rules(self) -> tuple[Rejection, ...]:
        if self._rows is not None:
            return self._tally_standing_rules()
        return self._table.derived(("rejections", self._standing), self._tally_standing_rules)

    def _tally_standing_rules(self) -> tuple[Rejection, ...]:
        table, rejections = self._table, []
        left = room.select(table.present, self._rows)
        for rule in self._standing.rules:
            passing = room.select(rule.mask(table), self._rows)
            if turned_away := int(np.count_nonzero(left > passing)):
                rejections.append(Rejection(rule.kind, turned_away, rule.turned_away))
            left = left & passing
        states = table.coding(rules.STATE.subject, rules.STATE.read)
        counts = np.bincount(room.select(states.codes, self._rows)[left]).tolist()
        for state, count in sorted(zip(states.values, counts, strict=False)):
            if count and not rules.STATE.test(state):
                rejections.append(Rejection("state", count, state))
        return tuple(rejections)

    def _turned_away(self, kind: str, subject: Any) -> str:
        match kind:
            case "port":
                return f"with port {_port_name(subject)} taken"
            case "max_per_node":
                return f"at the limit of {plural(self._request.max_per_node, 'replica')} per node"
            case "affinity":
                return f"without {subject} (affinity)"
            case "anti_affinity":
                return f"running {subject} (anti-affinity)"
            case "shunned":
                return f"running work with anti-affinity for {subject}"
        return f"short of {subject}"

    def _nearest(self, is_open: Mask, checks: list[room.Check]) -> int:
        """The position of the node that lacks least: the missing fraction of each resource, and 1 for each
        other rule. A node that passes the standing rules comes before any that does not."""
        if is_open.any():
            distance = np.where(is_open, 0.0, np.inf)
        else:
            distance = np.where(room.select(self._table.present, self._rows), 0.0, np.inf)
            weight = 2.0 * len(checks) + 1
            for rule in (*self._standing.rules, rules.STATE):
                # A node that is only out of service is nearer than one of the wrong kind.
                failing = ~room.select(rule.mask(self._table), self._rows)
                distance += failing * (weight if rule is rules.STATE else 2 * weight)
        for kind, subject, passing in checks:
            if kind == "resource" and subject not in self._request.waive:
                amount = self._request.amounts[subject]
                free = room.available(self._ledger, subject, amount, self._rows).astype(float)
                distance += np.maximum(1 - np.maximum(free, 0) / amount, 0)
            else:
                distance += ~passing
        return int(distance.argmin())

    def _miss(self, position: int, checks: Collection[room.Check]) -> Miss:
        row = position if self._rows is None else int(self._rows[position])
        node = self._table.nodes[row]
        assert node is not None
        obstacles = [
            Obstacle(rule.kind, rule.problem(node), rule.fix.replace("{node}", node.name))
            for rule in (*self._standing.rules, rules.STATE)
            if not rule.allows(node)
        ]
        obstacles += [
            self._obstacle(kind, subject, row) for kind, subject, passing in checks if not passing[position]
        ]
        return Miss(node.name, tuple(obstacles))

    def _obstacle(self, kind: str, subject: Any, row: int) -> Obstacle:
        node = self._table.names[row]
        match kind:
            case "port":
                holders = ", ".join(dict.fromkeys(room.port_holders(self._ledger, subject, row)))
                text = f"has port {_port_name(subject)} held by {holders}"
                fix = f"use another port, move {holders} off {node}, or add a node"
            case "max_per_node":
                text = f"is {self._turned_away(kind, subject)}"
                fix = (
                    f"raise max_replicas_per_node to {self._ledger.replicas(subject, row) + 1}, or add a node"
                )
            case "affinity":
                text, fix = f"does not run {subject} (affinity)", f"run {subject} on {node}"
            case "anti_affinity":
                text, fix = f"runs {subject} (anti-affinity)", f"move {subject} off {node}, or add a node"
            case "shunned":
                text = f"runs work with anti-affinity for {subject}"
                fix = f"move that work off {node}, or add a node"
            case _:
                return self._shortage(subject, row)
        return Obstacle(kind, text, fix)

    def _shortage(self, name: str, row: int) -> Obstacle:
        node, asked = self._table.names[row], self._request.amounts[name]
        free = max(room.available(self._ledger, name, asked, np.array([row])).item(0), 0)
        limit = self._ledger.resource(name).limit.item(row)
        form = "" if name != GPU or not limit else " on one device" if asked < UNIT else " as whole devices"
        text = f"is short of {name} ({show(name, asked)} asked, {show(name, free)} free{form})"
        if asked > limit:
            fix = f"add a node with {show(name, asked)} {name}"
        else:
            short = asked - (free if name == GPU else self._ledger.resource(name).free.item(row))
            fix = f"free {show(name, short)} {name} on {node}"
        if free:
            fix += f", or ask for at most {show(name, free)}"
        return Obstacle("resource", text, fix, name, asked / UNIT, free / UNIT)


def _port_name(port: Port) -> str:
    host_ip, number, protocol = port
    return f"{host_ip}:{number}/{protocol}" if host_ip else f"{number}/{protocol}"
