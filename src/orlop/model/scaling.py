"""How a pool grows and shrinks. These are stored, so a field added here needs a default.

Bounds are counted in slots: a slot is a fixed amount of resources, one core unless the pool says otherwise,
and has no relation to a replica's slot.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import field
from msgspec.structs import asdict, replace

from orlop.model.constraints import NODE_LABEL, parse_constraint
from orlop.model.errors import Invalid
from orlop.model.spec import Spec
from orlop.model.units import format_number
from orlop.model.validation import DRIVERS, check_amounts, check_name

ZONE = "zone"  # The label that tells zones apart.


class MachineSpec(Spec, frozen=True):
    """A type of machine that the provider can supply, as its node will describe itself."""

    name: str
    resources: dict[str, float]
    labels: dict[str, str] = field(default_factory=dict)
    price: float = 1  # For any period, so long as all pools use the same.
    max_nodes: int | None = None
    platform: str = ""
    drivers: tuple[str, ...] | None = None  # None is any.
    settings: dict[str, Any] = field(default_factory=dict)  # The provider's, over those of the pool.


class Group(Spec, frozen=True):
    """The nodes that meet some constraints, sized apart from the rest. What is None is as for the pool."""

    constraints: tuple[str, ...]
    min_slots: float | None = None
    max_slots: float | None = None
    spare_slots: float | None = None
    wait_count: int | None = None
    wait_time_s: float | None = None
    idle_time_s: float | None = None
    boot_timeout_s: float | None = None


class ByCount(Spec, frozen=True):
    """Keeps enough nodes for so many tasks on each."""

    max_tasks: int


class ByMemory(Spec, frozen=True):
    """Keeps room for one more task of the largest size."""

    largest_task_bytes: int = 0  # 0 is the largest that the pool runs.


class Scaling(Spec, frozen=True):
    provider: str
    settings: dict[str, Any] = field(default_factory=dict)  # The provider's own.
    types: tuple[MachineSpec, ...] = ()  # With none, the provider is asked for slots and chooses machines.
    zones: tuple[str, ...] = ()  # Each type that has no zone label of its own is on offer in all of these.
    min_nodes: int = 0
    max_nodes: int | None = None
    slot: dict[str, float] = field(default_factory=dict)  # Empty is one core.

    # These seven hold for each group, and for the nodes that are in none.
    min_slots: float = 0
    max_slots: float | None = None
    spare_slots: float = 0
    wait_count: int = 0  # More tasks than this must be waiting,
    wait_time_s: float = 5  # and the oldest for longer than this.
    idle_time_s: float = 120
    boot_timeout_s: float = 600
    groups: tuple[Group, ...] = ()
    label_on_demand: bool = False  # A new node gets whatever labels the waiting work asks for.

    by_count: ByCount | None = None
    by_memory: ByMemory | None = None
    scale_down_ratio: float = 1.333  # Under those two, the nodes' worth that must be free before one goes.

    consolidate: bool = True  # Move work in order to release nodes, or to swap them for cheaper ones.
    settle_time_s: float = 300  # No consolidation for this long after a node has joined.
    min_saving: float = 0.2  # The part of their price that a swap of nodes must save.
    heal: bool = True
    heal_after_s: float = 120  # From when a node is lost.
    waive: tuple[str, ...] = ()  # While the pool can grow, tasks are placed past the limit on these.

    @property
    def slot_size(self) -> Mapping[str, float]:
        return self.slot or {"cpu": 1.0}

    def slots_in(self, resources: Mapping[str, float]) -> float:
        """What a node offers."""
        return min(resources.get(name, 0) / amount for name, amount in self.slot_size.items())

    def slots_for(self, resources: Mapping[str, float]) -> float:
        """What a task takes."""
        return max(resources.get(name, 0) / amount for name, amount in self.slot_size.items())

    def within(self, group: Group) -> "Scaling":
        """These settings as they hold for one group."""
        own = {key: value for key, value in asdict(group).items() if value is not None}
        del own["constraints"]
        return replace(self, **own)

    def zones_of(self, kind: MachineSpec) -> tuple[str, ...]:
        return (kind.labels[ZONE],) if ZONE in kind.labels else self.zones or ("",)


def demanded_labels(constraints: tuple[str, ...]) -> dict[str, str]:
    """The labels that constraints of the form node.labels.KEY == VALUE ask for, spelt as they are there."""
    labels = {}
    for constraint in map(parse_constraint, constraints):
        _, sign, value = constraint.text.partition("==")
        if sign and constraint.attribute.startswith(NODE_LABEL):
            labels[constraint.attribute.removeprefix(NODE_LABEL)] = value.strip()
    return labels


def check_scaling(scaling: Scaling) -> None:
    """Refuses settings that are out of range, or that could not all be met. The provider checks its own."""
    check_name("a provider", scaling.provider)
    _check_numbers(scaling, "")
    _check_slot(scaling.slot)
    check_types(scaling.types)
    _check_once("zone", scaling.zones)
    if scaling.max_nodes is not None and scaling.min_nodes > scaling.max_nodes:
        raise Invalid(f"min_nodes, {scaling.min_nodes}, is above max_nodes, {scaling.max_nodes}")
    if scaling.min_saving >= 1:
        raise Invalid(f"min_saving is {scaling.min_saving:g}", "It is a fraction of the price, such as 0.2.")
    if "gpu" in scaling.waive:
        raise Invalid("waive lists gpu", "GPUs are devices, and their limit cannot be waived.")
    _check_node_rules(scaling)
    _check_against_types(scaling)
    _check_bounds(scaling, Group(()))
    for group in scaling.groups:
        if not group.constraints:
            raise Invalid("a group has no constraints", "Put what holds for the whole pool at the top level.")
        _check_numbers(group, f" of {_title(group)}")
        _check_bounds(scaling, group)
    _check_once(
        "group", [" and ".join(sorted(c.replace(" ", "") for c in g.constraints)) for g in scaling.groups]
    )


def check_types(types: tuple[MachineSpec, ...]) -> None:
    _check_once("machine type", [kind.name for kind in types])
    for kind in types:
        check_name("a machine type", kind.name)
        _check_numbers(kind, f" of the type {kind.name}")
        check_amounts(f"the type {kind.name}'s amount", kind.resources)
        if "" in kind.labels:
            raise Invalid(f"the type {kind.name} has a label with no name")
        if unknown := set(kind.drivers or ()) - set(DRIVERS):
            hint = f"Choose from {', '.join(DRIVERS)}."
            raise Invalid(f"the type {kind.name} has the unknown driver {min(unknown)[:80]!r}", hint)
        if not any(kind.resources.values()):
            raise Invalid(f"the type {kind.name} has no resources", "Give it some, such as cpu: 4.")
        if kind.resources.get("gpu", 0) % 1 or kind.resources.get("gpu", 0) > 1024:
            raise Invalid(f"the type {kind.name} must have a whole number of GPUs, up to 1,024")


def _check_slot(slot: Mapping[str, float]) -> None:
    """The planner buys spare slots as requests of this size, and one that it cannot make stops every pool."""
    check_amounts("the slot's amount", slot)
    if (least := min(slot.values(), default=1)) < 0.001:
        raise Invalid(f"slot has an amount of {least:g}", "Give at least 0.001, or leave that resource out.")
    if (gpu := slot.get("gpu", 0)) > 1 and gpu % 1:
        raise Invalid(f"slot has {gpu:g} GPUs, which is neither a share of one nor whole ones")


def _check_numbers(settings: Spec, whose: str) -> None:
    for key, value in asdict(settings).items():
        if isinstance(value, int | float) and not 0 <= value < 2**60:
            raise Invalid(
                f"{key.removesuffix('_s')}{whose} is {value}", "It must be finite and not negative."
            )
        if key == "boot_timeout_s" and value == 0:
            raise Invalid(f"boot_timeout{whose} is 0, so no machine could join in time")


def _check_once(what: str, names: list[str] | tuple[str, ...]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise Invalid(f"the {what} {name} is listed {count} times")


def _check_node_rules(scaling: Scaling) -> None:
    if scaling.by_count and scaling.by_memory:
        raise Invalid("by_count and by_memory are both set", "Keep one.")
    if scaling.scale_down_ratio <= 1:
        raise Invalid(
            f"scale_down_ratio is {scaling.scale_down_ratio:g}",
            "It must be above 1, or a node would be released as soon as it was bought.",
        )
    if scaling.by_count:
        if scaling.by_count.max_tasks < 1:
            raise Invalid("by_count.max_tasks must be at least 1")
        _check_numbers(scaling.by_count, " of by_count")
    if rule := scaling.by_memory:
        _check_numbers(rule, " of by_memory")
        usable = max((kind.resources.get("memory", 0) for kind in scaling.types), default=0)
        if not usable or rule.largest_task_bytes > usable:
            raise Invalid("no machine type has the memory that by_memory asks for")


def _check_against_types(scaling: Scaling) -> None:
    if not scaling.types:
        for key in ("zones", "min_nodes", "by_count"):
            if getattr(scaling, key):
                raise Invalid(f"{key} is set, but there are no machine types", "List them under types.")
        return
    for name in scaling.waive:
        if not any(name in kind.resources for kind in scaling.types):
            raise Invalid(f"waive lists {name}, which no machine type has")
    limits = [kind.max_nodes for kind in scaling.types]
    if None not in limits and sum(filter(None, limits)) < scaling.min_nodes:
        raise Invalid(f"min_nodes is {scaling.min_nodes}, which is more than the types' max_nodes allow")
    smallest = min(scaling.slots_in(kind.resources) for kind in scaling.types)
    if (
        not scaling.groups
        and scaling.max_slots is not None
        and scaling.min_nodes * smallest > scaling.max_slots
    ):
        raise Invalid(f"min_nodes is {scaling.min_nodes}, and so many nodes would have more than max_slots")


def _check_bounds(scaling: Scaling, group: Group) -> None:
    for constraint in group.constraints:
        parse_constraint(constraint)
    own, whose = scaling.within(group), f" of {_title(group)}" if group.constraints else ""
    most = math.inf if own.max_slots is None else own.max_slots
    for key, slots in (("min_slots", own.min_slots), ("spare_slots", own.spare_slots)):
        if slots > most:
            raise Invalid(f"{key}{whose}, {slots:g}, is above its max_slots, {most:g}")
    if not scaling.types:
        return
    kinds = [kind for kind in scaling.types if _may_join(scaling, kind, group)]
    if not kinds:
        raise Invalid(f"no machine type has the labels that {_title(group)} asks for")
    sizes, least = [scaling.slots_in(kind.resources) for kind in kinds], max(own.min_slots, own.spare_slots)
    if 0 < most < min(sizes):
        hint = f"The smallest has {format_number(min(sizes))} slots. To buy none, set it to 0."
        raise Invalid(f"max_slots{whose}, {most:g}, is less than any machine type has", hint)
    if least and max(sizes) < 1:
        raise Invalid(f"slots{whose} are to be kept, but no machine type holds one", "Make slot smaller.")
    if scaling.max_nodes is not None and scaling.max_nodes * max(sizes) < least:
        raise Invalid(f"{least:g} slots{whose} are to be kept, which is more than max_nodes can hold")


def _may_join(scaling: Scaling, kind: MachineSpec, group: Group) -> bool:
    """Judged by labels alone, since the rest is known only once a node has joined."""
    given = demanded_labels(group.constraints) if scaling.label_on_demand else {}
    on_labels = [c for c in map(parse_constraint, group.constraints) if c.attribute.startswith(NODE_LABEL)]
    variants = (given | ({ZONE: zone} if zone else {}) | kind.labels for zone in scaling.zones_of(kind))
    return any(
        all(c.matches(labels.get(c.attribute.removeprefix(NODE_LABEL))) for c in on_labels)
        for labels in variants
    )


def _title(group: Group) -> str:
    return f"the group {', '.join(group.constraints)}"
