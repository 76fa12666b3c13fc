"""Nodes that are sized together, and the slot rule."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from orlop.control.planner.picture import Member, Phase, Supply, Verdict, Work
from orlop.model.constraints import NODE_LABEL, parse_constraint
from orlop.model.scaling import ZONE, Scaling, demanded_labels
from orlop.placement import Node
from orlop.placement.values import UNIT

HAIR = 1e-6  # Slots are quotients, so a whole number of them may be off by a little.

_COUNTED = (Phase.READY, Phase.COMING, Phase.SILENT)


def slot_delta(rules: Scaling, used: float, active: float, coming: float) -> int:
    """Slots to add or, if negative, that may go. `used` includes the waiting work that is due."""
    target = min(max(used + rules.spare_slots, rules.min_slots), most_slots(rules))
    if target > active + HAIR:
        return max(0, math.ceil(target - active - coming - HAIR))
    return -math.floor(active - target + HAIR)


def most_slots(rules: Scaling) -> float:
    return math.inf if rules.max_slots is None else rules.max_slots


def offered(node: Node) -> dict[str, float]:
    """What may be reserved there, overcommit included."""
    return {name: limit / UNIT for name, limit in node.limits.items()}


@dataclass(eq=False)
class Berth:
    """A member, as the trial has changed it so far."""

    member: Member
    node: Node
    phase: Phase
    group: "Group | None"  # None in a pool without a provider.
    slots: float = 0
    used: float = 0
    added: list[Work] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def zone(self) -> str:
        return self.node.labels.get(ZONE, "")

    @property
    def price(self) -> float:
        kind = self.group.stock.kinds.get(self.member.type) if self.group else None
        return kind.price if kind else 0


class Stock:
    """One pool's groups, and its count of nodes."""

    def __init__(self, supply: Supply) -> None:
        self.supply, self.scaling, self.name = supply, supply.scaling, supply.pool
        self.kinds = {kind.name: kind for kind in self.scaling.types}
        self.berths: list[Berth] = []
        self.nodes = Counter[Phase]()
        self.of_type = Counter[str]()
        self.in_zone = Counter[str]()  # Not counting those that are on their way out.
        self._named = [Group(self, g.constraints, self.scaling.within(g)) for g in self.scaling.groups]
        self._others = {frozenset[tuple[str, str]](): Group(self, (), self.scaling)}

    @property
    def groups(self) -> list["Group"]:
        return [*self._named, *self._others.values()]

    @property
    def counted(self) -> int:
        return sum(self.nodes[phase] for phase in _COUNTED)

    def group_of(self, node: Node, given: Mapping[str, str]) -> "Group":
        """The first that the settings list, or else that of the labels which the node got on demand."""
        for group in self._named:
            if all(rule.matches(node.attribute(rule.attribute)) for rule in group.rules_on_nodes):
                return group
        key = frozenset(given.items())
        if key not in self._others:
            constraints = tuple(f"{NODE_LABEL}{name} == {value}" for name, value in sorted(given.items()))
            self._others[key] = Group(self, constraints, self.scaling, given)
        return self._others[key]


class Group:
    def __init__(
        self,
        stock: Stock,
        constraints: tuple[str, ...],
        rules: Scaling,
        given: Mapping[str, str] | None = None,
    ) -> None:
        self.stock, self.constraints, self.rules = stock, constraints, rules
        self.is_named = bool(constraints) and given is None
        self.labels = demanded_labels(constraints) if given is None else given
        self.rules_on_nodes = [parse_constraint(text) for text in constraints if self.is_named]
        self.names: list[str] = []
        self.slots = dict.fromkeys(Phase, 0.0)
        self.used = 0.0
        self.waiting_slots, self.waiting_count, self.waiting_since = 0.0, 0, math.inf
        self.is_due = False
        self.is_stuck = False  # It is short of something that the provider cannot supply just now.
        self.notes: dict[str, None] = {}
        self._before = (0.0, 0.0, 0.0)

    @property
    def is_sized(self) -> bool:
        """A group that nobody listed has a minimum only while it has nodes or work, as in Galaxy."""
        if self.is_named or self.names or self.waiting_count:
            return True
        if self.constraints:
            return False
        return bool(self.stock.kinds) or not any(g.is_sized for g in self.stock.groups if g is not self)

    @property
    def counted(self) -> float:
        return sum(self.slots[phase] for phase in _COUNTED)

    @property
    def headroom(self) -> float:
        return most_slots(self.rules) - sum(self.slots.values()) + HAIR

    @property
    def target(self) -> float:
        """The slots to have, for the work that the trial has placed here."""
        return min(max(self.used + self.rules.spare_slots, self.rules.min_slots), most_slots(self.rules))

    @property
    def slots_before(self) -> float:
        return self._before[1]

    @property
    def delta(self) -> int:
        used, active, coming = self._before
        return slot_delta(self.rules, used + self.waiting_slots * self.is_due, active, coming)

    def count(self, berth: Berth, sign: int) -> None:
        self.slots[berth.phase] += sign * berth.slots
        self.stock.nodes[berth.phase] += sign
        self.stock.of_type[berth.member.type] += sign
        if berth.phase in _COUNTED:
            self.used += sign * berth.used
            self.stock.in_zone[berth.zone] += sign

    def remember(self) -> None:
        """The slot rule is applied to things as they stood before the trial."""
        self._before = (self.used, self.slots[Phase.READY], self.counted - self.slots[Phase.READY])

    def note(self, text: str) -> None:
        self.notes[text] = None

    def verdict(self) -> Verdict:
        used, active, coming = self._before
        return Verdict(
            self.stock.name,
            self.constraints,
            self.labels,
            tuple(self.names),
            active,
            coming,
            used,
            self.waiting_slots,
            self.delta,
            tuple(self.notes),
        )
