"""Whether a replica would be better off on another node, by its own strategy."""

from collections.abc import Mapping
from typing import NamedTuple

from orlop.placement import rules
from orlop.placement.cluster import Cluster
from orlop.placement.domains import domains_for, replicas_by_domain
from orlop.placement.request import Request

SPREADING = ("spread", "fewest-tasks", "least-loaded")


class Gain(NamedTuple):
    """How much more crowded one node is than another, with the replica on neither. Compared in this order."""

    spread: tuple[int, ...]  # Its own replicas: in each level of domains, and then on the node.
    tasks: int  # All replicas on the node.
    load: float  # The fullest of the resources that it asks for, as a share.


class Scales(Cluster):
    """A cluster that can weigh two nodes against each other."""

    def gain(self, request: Request, source: str, target: str, freed: Mapping[str, int]) -> Gain:
        """`freed` is what the source still holds for replicas that are moving away."""
        table, ledger = self._table, self._ledger
        here, there = table.rows[source], table.rows[target]
        own, levels = ledger.own(request.name), domains_for(table, request).levels
        tallies = replicas_by_domain(levels, own, rules.usable(table, request))
        spread = [
            int(tally[level.codes[here]] - tally[level.codes[there]])
            for level, tally in zip(levels, tallies, strict=True)
        ]
        if request.strategy == "spread":
            spread.append(int(own[here] - own[there]))
        load = self._load(request, here, freed) - self._load(request, there, {})
        return Gain(tuple(spread), int(ledger.tasks[here] - ledger.tasks[there]), load)

    def domain(self, request: Request, node: str) -> int:
        """A number that the nodes of one innermost domain share."""
        levels = domains_for(self._table, request).levels
        return int(levels[-1].codes[self._table.rows[node]]) if levels else 0

    def free(self, node: str, resource: str) -> int:
        """In thousandths. It is negative on a node that is past its limit."""
        return int(self._ledger.resource(resource).free[self._table.rows[node]])

    def _load(self, request: Request, row: int, freed: Mapping[str, int]) -> float:
        shares = []
        for name, amount in request.amounts.items():
            resource = self._ledger.resource(name)
            limit, free = int(resource.limit[row]), int(resource.free[row]) + freed.get(name, 0)
            shares.append((limit - free + amount) / max(limit, 1))
        return max(shares, default=0)
