"""Who holds which addresses, and so which nodes are on the network. The state keeps this in step."""

from collections import Counter
from collections.abc import Mapping

from orlop.model.network import NetworkSettings
from orlop.model.records import NETWORK_ID, ClusterNetwork, Lease, Node, Task

_DEFAULTS = NetworkSettings()


class Leases:
    def __init__(self, networks: Mapping[str, ClusterNetwork], leases: Mapping[str, Lease]) -> None:
        self._networks = networks
        self._leases = leases
        self.taken: set[str] = set()
        self.subnets = 0
        self.unsettled: dict[str, None] = {}  # Nodes, services and guests' slots whose leases need a look.
        self.wanting: dict[str, None] = {}  # Those for which nothing was left.
        self.guests: dict[str, str] = {}  # By task, the holder of its address.
        self.slots = Counter[str]()  # By such a holder, how many tasks it has.
        self._engines = Counter[str]()

    @property
    def settings(self) -> NetworkSettings:
        stored = self._networks.get(NETWORK_ID)
        return stored.settings if stored else _DEFAULTS

    @property
    def outlook(self) -> tuple[NetworkSettings, bool, int]:
        """All that one node's standing depends on, besides its own record and lease."""
        return self.settings, self.has_several_engines, min(self.subnets, 2)

    @property
    def has_several_engines(self) -> bool:
        return len(self._engines) > 1

    def of(self, holder: str) -> str:
        lease = self._leases.get(holder)
        return lease.addresses if lease else ""

    def is_required(self, name: str) -> bool:
        """Containers that all run on one engine find each other on its own networks."""
        others = self.subnets - (name in self._leases)
        return self.settings.mode != "none" and (self.has_several_engines or others > 0)

    def is_joined(self, node: Node) -> bool:
        facts = node.facts.network
        return bool(facts and facts.subnet and not facts.problem and facts.subnet == self.of(node.id))

    def problem(self, node: Node) -> str:
        """Why it cannot join. One that is about to has none, and holds its tasks' starts until it has."""
        facts = node.facts.network
        if facts is None or self.settings.mode == "none":
            return ""
        if facts.problem or not facts.able or node.id in self._leases:
            return facts.problem
        return f"the range {self.settings.range} has no subnet left"

    def bar(self, node: Node) -> str:
        """Why it must get no task that is on a network, if so."""
        return self.problem(node) if self.is_required(node.id) else ""

    def node_changed(self, key: str, before: Node | None, after: Node | None) -> None:
        old, new = (node.facts.engine_id if node and node.facts.network else "" for node in (before, after))
        if new:
            self._engines[new] += 1
        if old:
            self._engines[old] -= 1
            if not self._engines[old]:
                del self._engines[old]
        if key in self._leases or (after and after.facts.network):
            self.unsettled[key] = None

    def guest_came(self, task: Task) -> None:
        holder = self.guests[task.id] = guest_lease(task)
        self.slots[holder] += 1
        self.unsettled[holder] = None

    def task_went(self, key: str) -> None:
        if holder := self.guests.pop(key, None):
            self.slots[holder] -= 1
            if not self.slots[holder]:
                del self.slots[holder]
            self.unsettled[holder] = None

    def lease_changed(self, key: str, before: Lease | None, after: Lease | None) -> None:
        if before:
            self.taken.discard(before.addresses)
            self.unsettled.update(self.wanting)
            self.wanting.clear()
        if after:
            self.taken.add(after.addresses)
        if is_node(key):
            self.subnets += bool(after) - bool(before)
        self.unsettled[key] = None


def is_node(holder: str) -> bool:
    """A service's id has a slash, and a node's name never does."""
    return "/" not in holder


def is_guest(holder: str) -> bool:
    return holder.count("/") == 2


def guest_lease(task: Task) -> str:
    return f"{task.service}/{task.bound_to or task.slot}"
