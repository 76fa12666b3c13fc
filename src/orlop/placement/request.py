"""A request for replicas."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from operator import is_, itemgetter
from typing import Any

from orlop.model.constraints import NODE_LABEL, STRATEGIES, parse_constraint
from orlop.model.errors import Invalid
from orlop.placement import values
from orlop.placement.values import GPU, UNIT

Port = tuple[str, int, str]

_EVERY_ADDRESS = ("0.0.0.0", "::")
_NAME_LISTS = ("spread", "constraints", "pools", "affinity", "anti_affinity", "avoid", "waive")
_TEXTS = ("target", "user", "driver", "platform", "scan_from")
_options = itemgetter(*_NAME_LISTS, *_TEXTS, "nodes", "ports", "max_per_node")


@dataclass(frozen=True)
class Request:
    """`count` equal replicas. Replicas are counted by `name`, which a service's revisions share."""

    name: str
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)
    count: int = 1
    strategy: str = "spread"
    spread: Sequence[str] = ()  # Label keys, outermost first.
    constraints: Sequence[str] = ()
    _: KW_ONLY
    infer_domains: bool = False  # Without `spread`, find the domains from the nodes' labels.
    pools: Sequence[str] = ()  # Empty is any.
    nodes: Sequence[str] | None = None  # An allow-list. None is any, and empty is none.
    target: str = ""  # A node's name or id.
    target_fallback: bool = False
    user: str = ""
    driver: str = ""
    platform: str = ""
    networked: bool = False  # It needs the cluster's network.
    ports: Sequence[Port] = ()  # Each is (host_ip, port, protocol). An empty host_ip is every address.
    max_per_node: int = 0  # 0 is no limit.
    affinity: Sequence[str] = ()  # Names that must all have a replica on the node.
    anti_affinity: Sequence[str] = ()  # Names that may share no node with this one, whichever comes first.
    avoid: Sequence[str] = ()  # Nodes that rank last.
    waive: Sequence[str] = ()  # Resources whose limit is waived once no node has room.
    scan_from: str = ""  # The node where `fewest-tasks` and `most-tasks` start to look, which settles ties.

    amounts: Mapping[str, int] = field(init=False, repr=False, compare=False)  # In thousandths, none zero.

    def __post_init__(self) -> None:
        own = vars(self)  # The way past `frozen`, for construction only.
        values.text("a request's name", self.name, required=True)
        own["resources"] = values.mapping("resources", self.resources)
        own["amounts"] = values.thousandths(self.resources)
        own["count"] = values.whole_number("count", self.count)
        if self.strategy not in STRATEGIES:
            raise Invalid(f"unknown strategy {self.strategy!r}", f"Use one of {', '.join(STRATEGIES)}.")
        if (gpu := self.amounts.get(GPU, 0)) > UNIT and gpu % UNIT:
            raise Invalid(
                f"gpu {self.resources[GPU]!r} is neither a share of one device nor a number of whole devices"
            )
        if not all(map(is_, _options(own), _DEFAULTS)):  # Most requests set none.
            self._settle_options(own)

    @cached_property
    def allow_list(self) -> frozenset[str] | None:
        return None if self.nodes is None else frozenset(self.nodes)

    def _settle_options(self, own: dict[str, Any]) -> None:
        own["max_per_node"] = values.whole_number("max_per_node", self.max_per_node)
        for key in _TEXTS:
            if type(own[key]) is not str:
                values.text(key, own[key])
        for key in _NAME_LISTS:
            if own[key] != ():
                own[key] = values.names(key, own[key])
        if self.nodes is not None:
            own["nodes"] = values.names("nodes", self.nodes)
        if self.ports != ():
            own["ports"] = tuple(dict.fromkeys(map(_port, values.sequence("ports", self.ports))))
        if self.spread:
            own["spread"] = values.names("spread", [key.removeprefix(NODE_LABEL) for key in self.spread])
        for constraint in self.constraints:
            parse_constraint(constraint)
        if self.name in self.affinity:
            raise Invalid(f"{self.name!r} has affinity for itself, so its first replica could go nowhere")


_DEFAULTS = _options(vars(Request))


def _port(given: Any) -> Port:
    match given:
        case (str(host_ip), int(port), str(protocol)) if 0 < port < 65536 and protocol and port is not True:
            return ("" if host_ip in _EVERY_ADDRESS else host_ip, port, protocol.lower())
    raise Invalid(f"{given!r} is not a port", "Write it like ('', 5432, 'tcp').")


def addresses_clash(one: str, other: str) -> bool:
    return not one or not other or one == other
