"""The machines that could be bought: each type, in each zone, with each set of labels that is asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from orlop.control.planner.groups import Group, Stock, offered
from orlop.control.planner.picture import Member, Phase
from orlop.model.scaling import ZONE, MachineSpec, demanded_labels
from orlop.model.units import format_number
from orlop.placement import MachineType, Node, Request
from orlop.placement.fleet.catalogue import Blank

_PLENTY = 10**15  # Of whatever a provider that chooses its own machines may or may not supply.
_MOST_GPUS = 64
_MOST_LABEL_SETS = 50  # Any more have their turn in a later decision.


@dataclass(eq=False)
class Offer:
    group: Group
    kind: MachineSpec | None  # None where the provider is asked for slots.
    zone: str
    labels: Mapping[str, str]
    given: Mapping[str, str]
    blank: Blank
    slots: float

    @property
    def node(self) -> MachineType:
        return self.blank.type

    @property
    def type(self) -> str:
        return self.kind.name if self.kind else ""

    @property
    def shortage(self) -> str:
        """Why the provider is not to be asked for it just now."""
        unavailable = self.group.stock.supply.unavailable
        return unavailable.get(("", "")) or unavailable.get((self.type, self.zone), "")

    def takes(self, request: Request) -> bool:
        if request.name in self.group.stock.supply.refused or not self.blank.takes([request]):
            return False
        return {each.name for each in self.blank.overhead}.issuperset(request.affinity)

    def allowance(self) -> tuple[int | None, str]:
        """How many more may be bought, and what sets that limit. None is any number."""
        if self.shortage:
            return 0, self.shortage
        stock, rules = self.group.stock, self.group.rules
        limits: list[tuple[int, str]] = []
        if (most := rules.max_nodes) is not None:
            limits.append((most - stock.nodes.total(), f"the pool {stock.name} is at its max_nodes, {most}"))
        if self.kind and (most := self.kind.max_nodes) is not None:
            limits.append((most - stock.of_type[self.type], f"{self.type} is at its max_nodes, {most}"))
        if rules.max_slots is not None and self.slots:
            text = f"the pool {stock.name} would pass its max_slots, {format_number(rules.max_slots)}"
            limits.append((int(self.group.headroom // self.slots), text))
        return (max(0, min(limits)[0]), min(limits)[1]) if limits else (None, "")


class Templates:
    """What a new node would be like.

    Where one of its type has been seen, that counts for more than the settings. A machine sold as 16G that
    has 15.6G would otherwise be bought again and again for a task of 16G.
    """

    def __init__(self, stock: Stock, members: Iterable[Member], resources: Iterable[str]) -> None:
        self._stock = stock
        self._plenty = {name: float(_MOST_GPUS if name == "gpu" else _PLENTY) for name in resources}
        self._samples = dict(stock.supply.samples)
        own = (m for m in members if m.node.pool == stock.name and m.owned and m.phase is Phase.READY)
        # The most complete comes last, so that one node with a broken engine does not speak for its type.
        for member in sorted(own, key=lambda m: (len(m.node.drivers or ()), len(m.node.limits))):
            self._samples[member.type] = member.node

    @property
    def sample(self) -> Node | None:
        """A machine that a provider without types has chosen."""
        return self._samples.get("")

    def node(self, name: str, type: str, labels: Mapping[str, str], slots: float | None) -> MachineType:
        stock = self._stock
        kind, sample = stock.kinds.get(type), self._samples.get(type)
        if kind is None:
            sized = {key: slots * size for key, size in stock.scaling.slot_size.items() if slots}
            resources = self._plenty | sized
            if "gpu" in resources:
                resources["gpu"] = min(resources["gpu"] // 1, _MOST_GPUS)
        else:
            resources = dict((sample or kind).resources)
        return MachineType(
            name,
            resources,
            labels,
            pool=stock.name,
            drivers=sample.drivers if sample else kind.drivers if kind else None,
            platform=(sample and sample.platform) or (kind and kind.platform) or "linux",
            attributes={k: v for k, v in sample.attributes.items() if k.startswith("engine.")}
            if sample
            else {},
            overcommit=stock.supply.overcommit if kind else {},
            price=kind.price if kind else 0,
        )


def make_offers(
    stock: Stock, templates: Templates, wanted: Sequence[Request], overhead: Sequence[Request]
) -> list[Offer]:
    """Those with the fewest labels come first, so that no node is labelled for nothing."""
    offers: dict[str, Offer] = {}
    for asked in _label_sets(stock, wanted):
        for kind, zone in _variants(stock):
            own = ({ZONE: zone} if zone else {}) | (kind.labels if kind else {})
            given = {key: value for key, value in asked.items() if key not in own}
            name = _name(stock, kind, zone, given)
            if name not in offers:
                node = templates.node(name, kind.name if kind else "", given | own, None)
                slots = stock.scaling.slots_in(offered(node)) if kind else 1
                group = stock.group_of(node, given)
                offers[name] = Offer(group, kind, zone, given | own, given, Blank(node, overhead), slots)
    return sorted(offers.values(), key=lambda offer: len(offer.given))


def _variants(stock: Stock) -> Iterator[tuple[MachineSpec | None, str]]:
    if not stock.kinds:
        yield None, ""
    for kind in stock.kinds.values():
        yield from ((kind, zone) for zone in stock.scaling.zones_of(kind))


def _label_sets(stock: Stock, wanted: Sequence[Request]) -> list[Mapping[str, str]]:
    on_demand = stock.scaling.label_on_demand
    # A provider without types can be told nothing of a group but its labels.
    sets = [{}, *(group.labels for group in stock.groups if on_demand or not stock.kinds)]
    if on_demand:
        asked = dict.fromkeys(tuple(r.constraints) for r in wanted if not r.pools or stock.name in r.pools)
        sets += [demanded_labels(constraints) for constraints in list(asked)[:_MOST_LABEL_SETS]]
    return sets


def _name(stock: Stock, kind: MachineSpec | None, zone: str, given: Mapping[str, str]) -> str:
    name = f"{stock.name}/{kind.name}" if kind else f"a node of {stock.name}"
    name += f" in {zone}" if zone and kind and ZONE not in kind.labels else ""
    return f"{name} with {', '.join(f'{k}={v}' for k, v in sorted(given.items()))}" if given else name
