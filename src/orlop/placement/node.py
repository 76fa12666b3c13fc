"""A node, as placement sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction

from orlop.model.constraints import NODE_LABEL
from orlop.model.errors import Invalid
from orlop.placement import values
from orlop.placement.values import GPU, MAX_DEVICES, UNIT

READY = "ready"


@dataclass(frozen=True)
class Node:
    """A machine and what it offers. A resource that it does not name is 0 there."""

    name: str
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    _: KW_ONLY
    pool: str = "default"
    state: str = READY  # Any other text takes no new work, and appears in explanations.
    reserved_for: Sequence[str] = ()  # Users. Empty is everyone.
    drivers: Sequence[str] | None = None  # None is any.
    platform: str = ""  # Such as linux/amd64. Empty is unknown, which no request's platform refuses.
    off_network: str = ""  # Why it can take no request that is `networked`, if so.
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)  # Such as node.role.
    overcommit: Mapping[str, float] = field(default_factory=dict, hash=False)  # Ratios, by resource.

    # What may be given out, in thousandths: of each resource, and of each GPU.
    limits: Mapping[str, int] = field(init=False, repr=False, compare=False)
    device_limits: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for key in ("name", "pool", "state"):
            values.text(f"a node's {key}", getattr(self, key), required=True)
        values.text("platform", self.platform)
        values.text("off_network", self.off_network)
        own = vars(self)  # The way past `frozen`, for construction only.
        for key in ("resources", "labels", "attributes", "overcommit"):
            own[key] = values.mapping(key, own[key])
        for texts in (own["labels"], own["attributes"]):
            for key, value in texts.items():
                texts[key] = str(value) if type(value) in (int, float) else values.text(key, value)
        own["reserved_for"] = values.names("reserved_for", self.reserved_for)
        if self.drivers is not None:
            own["drivers"] = values.names("drivers", self.drivers)
        own["limits"], own["device_limits"] = self._limits()

    def _limits(self) -> tuple[dict[str, int], tuple[int, ...]]:
        limits = values.thousandths(self.resources)
        devices, part = divmod(limits.get(GPU, 0), UNIT)
        if part or devices > MAX_DEVICES:
            raise Invalid(
                f"a node's gpu must be a whole number up to {MAX_DEVICES}, not {self.resources[GPU]!r}"
            )
        ratios = {name: _ratio(name, ratio) for name, ratio in self.overcommit.items()}
        for name in limits.keys() & ratios:
            limits[name] = int(limits[name] * ratios[name])
        each = int(UNIT * ratios.get(GPU, 1))
        if devices:
            limits[GPU] = devices * each
        return limits, (each,) * devices

    def attribute(self, name: str) -> str | None:
        """The value that a constraint on `name` is held against, if the node has one."""
        if name.startswith(NODE_LABEL):
            return self.labels.get(name[len(NODE_LABEL) :])
        if name in self.attributes:
            return self.attributes[name]
        match name:
            case "node.name" | "node.id" | "node.hostname":
                return self.name
            case "node.role":
                return "worker"
            case "node.pool":
                return self.pool
            case "node.platform.os":
                return self.platform.partition("/")[0] or None
            case "node.platform.arch":
                return self.platform.partition("/")[2].partition("/")[0] or None
        return None


def _ratio(resource: str, given: float) -> Fraction:
    ratio = values.number(f"the overcommit ratio of {resource}", given)
    if not 0 < ratio <= 1000:
        raise Invalid(f"the overcommit ratio of {resource} must be above 0 and at most 1000, not {given!r}")
    # By way of its decimal form: the float 0.7 is a little under 7/10, and would refuse an exact fit.
    return Fraction(str(ratio))
