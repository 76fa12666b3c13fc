"""Offers a pool's free room to frameworks, by dominant resource fairness.

An offer is a promise between frameworks only. Orlop's own services are placed as if there were none, and an
offer that no longer fits is rescinded. So a framework that sits on its offers can hold up no service.

Only nodes on which something has happened are looked at, and a node that nobody wants costs nothing.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from orlop.control import quotas
from orlop.control.agenda import Agenda
from orlop.control.frameworks.resources import UNIT, Resources, Room, port_bits, room_on, scalars_of, total
from orlop.control.state import State
from orlop.model.records import Framework, Node

# Even at refuse_seconds 0, or an idle framework and its master would pass one offer to and fro without rest.
_SHORTEST_FILTER_S = 1.0

# Deciding holds the server's event loop.
_MOST_NODES_AT_ONCE = 500
_MOST_PAIRS_AT_ONCE = 4_000  # Of a node and a framework.


class Offer(NamedTuple):
    id: str
    framework: str
    node: str
    role: str
    resources: Resources
    expires_at: float


class Filter(NamedTuple):
    refused: Resources
    until: float


@dataclass
class Taker:
    """A subscribed framework."""

    framework: Framework
    suppressed: set[str]
    offers: dict[str, Offer] = field(default_factory=dict)
    offered: Counter[str] = field(default_factory=Counter)
    filters: dict[str, list[Filter]] = field(default_factory=dict)  # By node.
    turn: int = 0  # When it last had an offer, which settles ties.

    @property
    def role(self) -> str | None:
        return next((role for role in self.framework.roles if role not in self.suppressed), None)


class Allocator:
    def __init__(self, pool: str, timeout_s: float, id_prefix: str) -> None:
        self.pool = pool
        self.takers: dict[str, Taker] = {}
        self.stale: dict[str, None] = {}  # Nodes whose room must be measured again.
        self._timeout_s = timeout_s
        self._id_prefix = id_prefix
        self._count = 0
        self._rooms: dict[str, Room] = {}
        self._capacity = Counter[str]()
        self._used: dict[str, Counter[str]] = {}  # By framework.
        self._balanced_ports = 0
        self._offers: dict[str, Offer] = {}  # In the order in which they expire.
        self._offers_on: dict[str, dict[str, Offer]] = {}
        self._alarms = Agenda()  # By node, for the ends of filters.
        self._due = self._alarms.dirty  # Nodes that may have something to offer.
        self._spare: dict[str, None] = {}  # Nodes with room that nobody would take.
        self._over_quota: dict[str, None] = {}  # Those that somebody would have, but for a quota.

    @property
    def next_wake(self) -> float:
        if self.stale or self._due:
            return 0
        expiry = next(iter(self._offers.values())).expires_at if self._offers else float("inf")
        return min(expiry, self._alarms.next_alarm)

    def add_taker(self, framework: Framework, suppressed: set[str]) -> None:
        self.takers[framework.id] = Taker(framework, suppressed)
        self.look_again()

    def remove_taker(self, framework_id: str) -> None:
        for offer in list(self.takers[framework_id].offers.values()):
            self.withdraw(offer)
        del self.takers[framework_id]

    def change_taker(self, framework: Framework) -> list[Offer]:
        """Returns the offers that were made to roles that it has left."""
        taker = self.takers[framework.id]
        if taker.framework == framework:
            return []
        taker.framework = framework
        void = [offer for offer in taker.offers.values() if offer.role not in framework.roles]
        for offer in void:
            self.withdraw(offer)
        self.look_again()
        return void

    def measure_all(self) -> None:
        self.stale.update(dict.fromkeys(self._rooms))

    def look_again(self) -> None:
        """For when a framework may want what it did not before."""
        self._due.update(self._spare)

    def note_freed_quota(self) -> None:
        self._due.update(self._over_quota)
        self._over_quota.clear()

    def note_balanced_ports(self, state: State) -> None:
        specs = (state.spec(state.services[key]) for key in state.publishers)
        bits = port_bits(port.published for spec in specs for port in spec.task.ports if port.balanced)
        if bits != self._balanced_ports:
            self._balanced_ports = bits
            self.measure_all()

    def withdraw(self, offer: Offer) -> None:
        taker = self.takers[offer.framework]
        del self._offers[offer.id], self._offers_on[offer.node][offer.id], taker.offers[offer.id]
        if not self._offers_on[offer.node]:
            del self._offers_on[offer.node]
        taker.offered.subtract(offer.resources.scalars)
        self._due[offer.node] = None
        self.note_freed_quota()

    def refuse(self, taker: Taker, node: str, refused: Resources, now: float, for_s: float) -> None:
        until = now + max(for_s, _SHORTEST_FILTER_S)
        standing = [
            each
            for each in taker.filters.get(node, ())
            if each.until > now and not (each.refused <= refused and each.until <= until)
        ]
        taker.filters[node] = [*standing[-20:], Filter(refused, until)]

    def rescind(self, state: State) -> list[Offer]:
        """Takes back the offers that have timed out, or that their nodes can no longer honour."""
        rescinded = []
        while self._offers and (offer := next(iter(self._offers.values()))).expires_at <= state.now:
            self.withdraw(offer)
            # Or it would go straight back to a framework that has shown no interest, and has a low share.
            self.refuse(self.takers[offer.framework], offer.node, offer.resources, state.now, 0)
            rescinded.append(offer)
        for name in _take(self.stale):
            self._measure(state, name)
            room = self._rooms.get(name)
            left = room.free if room else Resources()
            for offer in list(self._offers_on.get(name, {}).values()):
                if offer.resources <= left and _admits(state.nodes[name], self.takers[offer.framework]):
                    left -= offer.resources
                else:
                    self.withdraw(offer)
                    rescinded.append(offer)
        return rescinded

    def allocate(self, state: State) -> list[Offer]:
        """Each node's spare room goes, whole, to the willing framework with the lowest dominant share.

        Shares are known only while no node is stale.
        """
        self._alarms.ring(state.now)
        wanting = [taker for taker in self.takers.values() if taker.role is not None]
        ranks = {taker.framework.id: self._rank(taker) for taker in wanting} if self._due else {}
        allowances: dict[str, dict[str, int]] = {}
        offers = []
        for name in _take(self._due, 1 + _MOST_PAIRS_AT_ONCE // (1 + len(wanting))):
            self._spare.pop(name, None)
            spare = self._spare_on(name)
            for taker in sorted(wanting, key=lambda taker: ranks[taker.framework.id]):
                if not spare.is_worth_offering:
                    break
                if part := self._part_for(state, taker, name, spare, allowances):
                    offers.append(self._offer(taker, name, part, state.now))
                    ranks[taker.framework.id] = self._rank(taker)
                    spare -= part
            if spare.is_worth_offering:
                self._spare[name] = None
        return offers

    def _rank(self, taker: Taker) -> tuple[float, int]:
        used = self._used.get(taker.framework.id, Counter())
        shares = ((used[name] + taker.offered[name]) / most for name, most in self._capacity.items() if most)
        return max(shares, default=0), taker.turn

    def _measure(self, state: State, name: str) -> None:
        node = state.nodes.get(name)
        self._tally(self._rooms.pop(name, None), -1)
        if node and node.pool == self.pool:
            room = room_on(state, node, self._balanced_ports)
            self._rooms[name] = room if node.condition == "ready" else room._replace(free=Resources())
            self._tally(room, 1)
        else:
            for taker in self.takers.values():
                taker.filters.pop(name, None)
        self._due[name] = None

    def _tally(self, room: Room | None, sign: int) -> None:
        if room is None:
            return
        self._capacity.update({name: sign * amount for name, amount in room.capacity.items()})
        for framework_id, amounts in room.used_by.items():
            used = self._used.setdefault(framework_id, Counter())
            used.update({name: sign * amount for name, amount in amounts.items()})
            if not any(used.values()):
                del self._used[framework_id]

    def _spare_on(self, name: str) -> Resources:
        if name not in self._rooms:
            return Resources()
        return self._rooms[name].free - total(
            offer.resources for offer in self._offers_on.get(name, {}).values()
        )

    def _part_for(
        self, state: State, taker: Taker, name: str, spare: Resources, allowances: dict[str, dict[str, int]]
    ) -> Resources | None:
        owner = taker.framework.owner
        if not _admits(state.nodes[name], taker):
            return None
        if owner not in allowances:
            allowances[owner] = self._allowance(state, owner)
        allowance = allowances[owner]
        part = spare.capped(allowance) if allowance else spare
        if part != spare:
            self._over_quota[name] = None
        if any(allowance.get(needed, UNIT) <= 0 for needed in ("cpus", "mem", quotas.TASKS)):
            self._over_quota[name] = None
            return None
        ends = [each.until for each in taker.filters.get(name, ()) if part <= each.refused]
        if ends and max(ends) > state.now:
            self._alarms.wake_at(max(ends), name)
            return None
        if not part.is_worth_offering:
            return None
        for resource in allowance.keys() & part.scalars.keys():
            allowance[resource] -= part.scalars[resource]
        return part

    def _allowance(self, state: State, owner: str) -> dict[str, int]:
        """What is left of a user's quota, so that nothing is offered that a launch would be refused."""
        quota = state.users[owner].quota
        used = quotas.used_by(state, owner) if quota else {}
        left = scalars_of({name: round((most - used.get(name, 0)) * UNIT) for name, most in quota.items()})
        owned = [taker for taker in self.takers.values() if taker.framework.owner == owner] if left else []
        return {name: amount - sum(taker.offered[name] for taker in owned) for name, amount in left.items()}

    def _offer(self, taker: Taker, node: str, resources: Resources, now: float) -> Offer:
        self._count += 1
        offer_id = f"{self._id_prefix}-O{self._count}"
        offer = Offer(offer_id, taker.framework.id, node, taker.role or "*", resources, now + self._timeout_s)
        self._offers[offer_id] = self._offers_on.setdefault(node, {})[offer_id] = taker.offers[offer_id] = (
            offer
        )
        taker.offered.update(resources.scalars)
        taker.turn = self._count
        return offer


def _admits(node: Node, taker: Taker) -> bool:
    """As in Mesos, a node with GPUs is kept for the frameworks that say they can use them."""
    framework = taker.framework
    return (not node.reserved_for or framework.owner in node.reserved_for) and (
        not node.facts.resources.get("gpu") or "GPU_RESOURCES" in framework.capabilities
    )


def _take(names: dict[str, None], most: int = _MOST_NODES_AT_ONCE) -> list[str]:
    taken = list(islice(names, min(most, _MOST_NODES_AT_ONCE)))
    for name in taken:
        del names[name]
    return taken
