"""The nodes, what they hold, and every question that can be asked of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from orlop.model.errors import Invalid, NotFound
from orlop.placement import devices as gpus
from orlop.placement import room, rules, values
from orlop.placement.decision import Decision
from orlop.placement.eviction import Eviction, Occupant, evict_for
from orlop.placement.explanation import Explanation
from orlop.placement.ledger import Ledger
from orlop.placement.mix import Mix
from orlop.placement.node import READY, Node
from orlop.placement.packer import Packer
from orlop.placement.refusal import Refusal
from orlop.placement.request import Request
from orlop.placement.result import Placement
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, Devices
from orlop.placement.victims import victims


class Cluster:
    """Nodes and the replicas on them. Ties go to the earlier node. Not for use from several threads."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._table = NodeTable()
        self._ledger = Ledger()
        self._mix = Mix(self._ledger)
        self._packer = Packer(self._table, self._ledger, self._mix)
        nodes = list(nodes)
        self._table.grow(len(nodes))
        for node in nodes:
            if isinstance(node, Node) and node.name in self._table.rows:
                raise Invalid(f"two nodes are named {node.name!r}")
            self.set_node(node)

    def set_node(self, node: Node) -> None:
        """Adds a node, or updates the one of that name, which keeps what it holds."""
        if not isinstance(node, Node):
            raise Invalid(f"{node!r} is not a Node")
        row = self._claim(node.name)
        if self._table.nodes[row] != node:
            self._put(row, node)

    def remove_node(self, name: str) -> None:
        """Replicas still on the node are stranded: they count until they too are removed."""
        if not self._table.node(name):
            raise NotFound(f"there is no node {name!r}")
        row = self._table.rows[name]
        self._put(row, None)
        self._release([row])

    def choose(self, request: Request) -> Placement:
        """Decides where the replicas would go, and changes nothing."""
        return Decision(self._table, self._ledger, self._packer, request).make()

    def place(self, request: Request) -> Placement:
        """Chooses, and counts the replicas that fit."""
        decision = Decision(self._table, self._ledger, self._packer, request)
        placement = decision.make()
        if decision.rows:
            self._ledger.add(request, decision.rows, decision.devices, False)
            self._mix.add(request, decision.rows)
        return placement

    def add(
        self,
        request: Request,
        nodes: Sequence[str],
        devices: Sequence[Sequence[int]] | None = None,
        *,
        leaving: bool = False,
    ) -> None:
        """Counts one replica for each entry of `nodes`, whether or not it fits or the node has joined yet.

        Without `devices`, a replica that needs GPUs gets the best there are. Replicas that are `leaving`
        hold all that others do, but do not count for spreading.
        """
        held = _devices(nodes, devices)
        known = self._table.rows
        if rows := [known[name] if name in known else self._claim(name) for name in nodes]:
            self._ledger.add(request, rows, held, leaving)
            self._mix.add(request, rows)

    def remove(
        self,
        request: Request,
        nodes: Sequence[str],
        devices: Sequence[Sequence[int]] | None = None,
        *,
        leaving: bool = False,
    ) -> None:
        """Undoes `add` with the same arguments. If any of the replicas is not there, none is removed."""
        held = _devices(nodes, devices)
        if not (rows := [self._table.rows.get(name, -1) for name in nodes]):
            return
        if (row := self._ledger.lacking(request, rows, held, leaving)) is not None:
            raise Invalid(f"node {nodes[rows.index(row)]!r} holds no such replica of {request.name!r}")
        self._ledger.remove(request, rows, held, leaving)
        self._mix.remove(request, rows)
        self._release(rows)

    def eligible(self, request: Request) -> list[str]:
        """The nodes that pass the standing rules, whatever their state and room."""
        eligible = rules.standing(self._table, request).eligible
        listed = rules.listed_rows(self._table, request)
        names: list[str] = self._table.names[
            eligible if listed is None else listed[eligible[listed]]
        ].tolist()
        return names

    def allows(self, request: Request, node: str) -> bool:
        """Whether `eligible` would list this node."""
        found = self._table.node(node)
        return found is not None and rules.is_listed(request, found) and rules.passes(request, found)

    def choose_each(self, request: Request, nodes: Sequence[str]) -> Placement:
        """One replica on each of the named nodes that can take it. Changes nothing."""
        table, ledger = self._table, self._ledger
        nodes = values.names("nodes", nodes)
        tried = [node for name in nodes if (node := table.node(name)) and rules.is_listed(request, node)]
        rows = np.array([table.rows[node.name] for node in tried], np.int64)
        # Node by node, since the masks of the whole cluster are stale each time that one joins.
        fits = np.array([node.state == READY and rules.passes(request, node) for node in tried], bool)
        for _, _, passing in room.checks(ledger, request, rows):
            fits &= passing
        taken, gpu = rows[fits].tolist(), request.amounts.get(GPU)
        unplaced = len(nodes) - len(taken)
        if unplaced:
            refusal = Refusal(table, ledger, replace(request, waive=()), rows[~fits], every_node=False)
            explanation = refusal.explain(len(taken), unplaced, ())
        else:
            explanation = Explanation(request.name, len(taken))
        return Placement(
            [table.names[row] for row in taken],
            [gpus.pick(ledger.devices.free[row], gpu) if gpu else () for row in taken],
            unplaced,
            lambda: ["one replica on each node"] * len(taken),
            lambda: explanation,
        )

    def victims(self, request: Request, count: int, among: Mapping[str, int] | None = None) -> list[str]:
        """The nodes to take `count` replicas from, stranded ones first. Changes nothing.

        `among` limits the choice to these nodes, and to so many replicas on each.
        """
        return victims(self._table, self._ledger, request, count, among)

    def evict_for(self, request: Request, occupants: Iterable[Occupant]) -> Eviction | None:
        """The least-cost set of occupants whose removal lets one replica fit, if any. Changes nothing."""
        as_it_is = self.choose(replace(request, count=1, waive=()))
        if as_it_is.nodes:
            return Eviction(as_it_is.nodes[0], as_it_is.devices[0], ())
        return evict_for(self._table, self._ledger, request, occupants)

    def _claim(self, name: str) -> int:
        row = self._table.claim(name)
        self._ledger.grow(len(self._table))
        return row

    def _put(self, row: int, node: Node | None) -> None:
        self._table.put(row, node)
        self._ledger.set_limits(row, node)

    def _release(self, rows: Iterable[int]) -> None:
        """Gives up the rows that have neither a node nor a replica."""
        nodes = self._table.nodes
        for row in sorted({row for row in rows if nodes[row] is None}):
            if not self._ledger.occupants[row]:
                self._table.release(row)


def _devices(nodes: Sequence[str], devices: Sequence[Sequence[int]] | None) -> list[Devices]:
    if isinstance(nodes, str):
        raise Invalid(f"nodes must be a list, not {nodes!r}")
    if devices is None:
        return [()] * len(nodes)
    if len(devices) != len(nodes):
        raise Invalid(f"devices has {len(devices)} entries for {len(nodes)} replicas")
    return [tuple(held) for held in devices]
