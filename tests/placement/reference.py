"""The rules of placement written out plainly: a list of replicas, exact fractions, and one node at a time."""

from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

from orlop.model.constraints import parse_constraint
from orlop.placement import Request


class Replica(NamedTuple):
    request: Request
    node: str
    devices: tuple[int, ...] = ()
    leaving: bool = False


def exact(amount):
    return Fraction(str(amount))


def asked(request, resource):
    return exact(request.resources.get(resource, 0))


def limit(node, resource):
    return exact(node.resources.get(resource, 0)) * exact(node.overcommit.get(resource, 1))


class Reference:
    def __init__(self, nodes):
        self.nodes = {node.name: node for node in nodes}
        self.on = defaultdict(list)

    @property
    def replicas(self):
        return [replica for replicas in self.on.values() for replica in replicas]

    def add(self, replica):
        self.on[replica.node].append(replica)

    def remove(self, replica):
        self.on[replica.node].remove(replica)

    def used(self, node, resource):
        return sum(asked(replica.request, resource) for replica in self.on[node.name])

    def free_devices(self, node):
        return [
            exact(node.overcommit.get("gpu", 1))
            - sum(min(asked(r.request, "gpu"), 1) for r in self.on[node.name] if index in r.devices)
            for index in range(int(node.resources.get("gpu", 0)))
        ]

    def allows(self, request, node):
        constraints = map(parse_constraint, request.constraints)
        return (
            (not request.pools or node.pool in request.pools)
            and (request.nodes is None or node.name in request.nodes)
            and (not request.target or request.target_fallback or request.target == node.name)
            and (not node.reserved_for or request.user in node.reserved_for)
            and (not request.driver or node.drivers is None or request.driver in node.drivers)
            and (not request.platform or node.platform in ("", request.platform))
            and all(each.matches(node.attribute(each.attribute)) for each in constraints)
        )

    def fits(self, request, node, waived=()):
        if node.state != "ready" or not self.allows(request, node):
            return False
        others = [replica.request for replica in self.on[node.name]]
        names = [other.name for other in others]
        taken = [port for other in others for port in other.ports]
        return (
            not any(clash(ours, theirs) for ours in request.ports for theirs in taken)
            and (not request.max_per_node or names.count(request.name) < request.max_per_node)
            and all(name in names for name in request.affinity)
            and not any(name in names for name in request.anti_affinity)
            and not any(request.name in other.anti_affinity for other in others)
            and all(self.has_room(request, node, name, name in waived) for name in request.resources)
        )

    def has_room(self, request, node, resource, waived):
        amount = asked(request, resource)
        if not amount:
            return True
        if resource != "gpu":
            return waived or self.used(node, resource) + amount <= limit(node, resource)
        return sum(waived or free >= min(amount, 1) for free in self.free_devices(node)) >= amount

    def count(self, name, node):
        """Of one name or, given None, of all, leaving out those that are leaving."""
        return sum(not r.leaving and name in (None, r.request.name) for r in self.on[node.name])

    def domain_counts(self, request, node):
        usable = [
            other
            for other in self.nodes.values()
            if other.state == "ready" and (not request.pools or other.pool in request.pools)
        ]
        keys = request.spread or (("zone",) if request.strategy == "spread" else ())
        return tuple(
            sum(
                self.count(request.name, other)
                for other in usable
                if all(other.labels.get(key) == node.labels.get(key) for key in keys[: depth + 1])
            )
            for depth in range(len(keys))
        )

    def load(self, request, node, extra):
        loads = [
            (self.used(node, name) + extra * asked(request, name)) / max(limit(node, name), exact(0.001))
            for name in request.resources
            if asked(request, name)
        ]
        return max(loads, default=0)

    def score(self, request, node, strategy, extra=1):
        tasks = self.count(None, node)
        match strategy:
            case "spread":
                return self.count(request.name, node), tasks
            case "least-loaded":
                return self.load(request, node, extra), tasks
            case "fewest-tasks":
                return (tasks,)
            case "most-tasks":
                return (-tasks,)
        return ()  # What `pack` prefers is a matter of estimates, and has tests of its own.

    def ranks(self, request):
        """The rank of each node that may take the next replica, lowest best, and what is waived."""
        for waived in ((), request.waive):
            packs = request.strategy in ("pack", "most-tasks")
            strategy = "spread" if waived and packs else request.strategy
            ranks = {
                name: (
                    name != request.target,
                    name in request.avoid and name != request.target,
                    *self.domain_counts(request, node),
                    *self.score(request, node, strategy),
                )
                for name, node in self.nodes.items()
                if self.fits(request, node, waived)
            }
            if ranks:
                break
        return ranks, waived


def clash(one, other):
    return one[1:] == other[1:] and (one[0] == other[0] or "" in (one[0], other[0]))
