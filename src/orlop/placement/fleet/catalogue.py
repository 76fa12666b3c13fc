"""Machine types, and what each has left once the overhead is on it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from orlop.model.errors import Invalid
from orlop.placement import devices, rules, values
from orlop.placement.cluster import Cluster
from orlop.placement.explanation import Obstacle
from orlop.placement.node import READY, Node
from orlop.placement.request import Request, addresses_clash
from orlop.placement.values import GPU, UNIT, show

_NAMED_TYPES = 4  # In one reason.


@dataclass(frozen=True)
class MachineType(Node):
    """A node that can be bought. Requests judge it as they would a node of this name."""

    _: KW_ONLY
    price: float = 1
    limit: int | None = None  # The most machines of this type. None is any number.

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["price"] = values.number("price", self.price)
        if self.limit is not None:
            vars(self)["limit"] = values.whole_number("limit", self.limit)


def clash(one: Request, other: Request) -> bool:
    """Whether the two can share no node, however large."""
    if one.name in other.anti_affinity or other.name in one.anti_affinity:
        return True
    return any(a[1:] == b[1:] and addresses_clash(a[0], b[0]) for a in one.ports for b in other.ports)


class Blank:
    """A new machine of one type, which runs only the overhead."""

    def __init__(self, kind: MachineType, overhead: Sequence[Request]) -> None:
        self.type = kind
        self.free = dict(kind.limits)
        self.devices = list(kind.device_limits)
        self.overhead: list[Request] = []
        self.fault = "" if kind.state == READY else f"is {kind.state}"  # Completes "small ...".
        self._passes: dict[rules.Terms, bool] = {}
        for request in overhead:
            if self.fault or not self.allows(request):
                continue
            if not self.takes([request]):
                self.fault = f"cannot run the global service {request.name}: it {self.why_not(request)}"
                continue
            self.overhead.append(request)
            for name, amount in request.amounts.items():
                self.free[name] -= amount
            if gpu := request.amounts.get(GPU):
                self.devices = devices.after(self.devices, gpu, devices.pick(self.devices, gpu))

    def allows(self, request: Request) -> bool:
        terms = rules.terms(request)
        if terms not in self._passes:
            self._passes[terms] = rules.passes(request, self.type)
        return self._passes[terms] and rules.is_listed(request, self.type)

    def takes(self, members: Sequence[Request]) -> bool:
        """Whether one replica of each fits here together, if they do not clash among themselves."""
        needed = total(members)
        if self.fault or any(self.free.get(name, 0) < amount for name, amount in needed.items()):
            return False
        if (gpu := needed.get(GPU)) and not devices.fits(self.devices, gpu):
            return False
        kinds = distinct(members)
        return all(self.allows(m) and not any(clash(m, other) for other in self.overhead) for m in kinds)

    def why_not(self, request: Request) -> str:
        """Completes "small ..."."""
        if self.fault:
            return self.fault
        cluster = Cluster([self.type])
        for each in self.overhead:
            cluster.add(each, [self.type.name])
        explanation = cluster.choose(replace(request, count=1, waive=(), affinity=())).explanation
        if not explanation.nearest:
            return f"is ruled out: {explanation.cause or 'it lacks room for the replicas that go with it'}"
        return " and ".join(map(self._describe, explanation.nearest.obstacles))

    def _describe(self, obstacle: Obstacle) -> str:
        name = obstacle.resource
        takers = [request.name for request in self.overhead if name in request.amounts]
        if not takers or obstacle.asked is None or obstacle.free is None:
            return obstacle.text
        free, asked = (show(name, round(amount * UNIT)) for amount in (obstacle.free, obstacle.asked))
        services = f"service{'s' * (len(takers) > 1)} {', '.join(takers)}"
        return f"would have {free} {name} left after the global {services}, and {asked} is asked"


def distinct(members: Sequence[Request]) -> Sequence[Request]:
    return members if len(members) == 1 else list(dict(zip(map(id, members), members, strict=True)).values())


def total(members: Sequence[Request]) -> Mapping[str, int]:
    """What replicas that travel together need. Their GPU shares count as one, or as whole devices."""
    if len(members) == 1:
        return members[0].amounts
    amounts: Counter[str] = Counter()
    counts = Counter(map(id, members))
    for member in distinct(members):
        amounts.update({name: amount * counts[id(member)] for name, amount in member.amounts.items()})
    if amounts[GPU] > UNIT:
        gpus = [member.amounts.get(GPU, 0) for member in members]
        shares = [gpu for gpu in gpus if 0 < gpu < UNIT]
        amounts[GPU] += UNIT * (len(shares) if sum(shares) > UNIT else bool(shares)) - sum(shares)
    return amounts


class Catalogue:
    def __init__(self, types: Sequence[MachineType], overhead: Sequence[Request]) -> None:
        for name, count in Counter(kind.name for kind in types).items():
            if count > 1:
                raise Invalid(f"two machine types are named {name!r}")
        self.blanks = [Blank(kind, overhead) for kind in types]

    def takers(self, members: Sequence[Request]) -> tuple[bool, ...]:
        """For each type, whether a new machine of it takes these replicas together."""
        kinds = distinct(members)
        needed = {name for m in kinds for name in m.affinity} - {m.name for m in kinds}
        return tuple(
            blank.takes(members) and (not needed or needed <= {each.name for each in blank.overhead})
            for blank in self.blanks
        )

    def why_none(self, request: Request) -> str:
        if not self.blanks:
            return "there are no machine types"
        if any(blank.takes([request]) for blank in self.blanks):
            partners = " and ".join(request.affinity)
            return f"it must share a node with {partners}, and no new machine would have both room and that"
        # Those that only lack room are nearer than those of the wrong kind.
        blanks = sorted(self.blanks, key=lambda blank: (not blank.allows(request), -blank.type.price))
        reasons = [f"{blank.type.name} {blank.why_not(request)}" for blank in blanks[:_NAMED_TYPES]]
        more = len(blanks) - len(reasons)
        return f"it fits no machine type: {'; '.join(reasons)}" + (f"; and {more} more" if more else "")
