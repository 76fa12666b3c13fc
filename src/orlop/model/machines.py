"""What passes between an autoscaler and a provider."""

from msgspec import Struct

from orlop.model.errors import OrlopError
from orlop.model.scaling import MachineSpec


class Order(Struct, frozen=True):
    """For one machine of a type or, with no type, for as many machines as make up `slots`."""

    key: str  # A repeated order has the same. It is a valid name, and is not used again after a release.
    name: str  # For the node. A provider may choose another, and says so in its answer.
    join_token: str = ""  # A repeated order may have another, and the earlier one must stay good.
    type: MachineSpec | None = None
    labels: dict[str, str] = {}  # For the node, beside its type's. `zone` says where to put it.
    slots: float = 0
    cpus: float = 0  # What the first waiting service reserves,
    image: str = ""  # and runs.
    service_ids: tuple[str, ...] = ()  # Those that wait.
    swarm_manager: str = ""  # If set, the machine is to join the Docker Swarm at this address, and not Orlop.

    @property
    def all_labels(self) -> dict[str, str]:
        return self.labels | (self.type.labels if self.type else {})

    def __repr__(self) -> str:
        return f"Order(key={self.key!r}, name={self.name!r})"  # Without the token.


class Machine(Struct, frozen=True, omit_defaults=True):
    name: str  # Its node's, once it has joined.
    key: str = ""  # Of the order that bought it, if that is known.
    slots: float | None = None  # If the provider says.


class SoldOut(OrlopError):
    """Nothing was bought. Another type or zone may do, or the same one later."""

    code = "sold_out"


class Refused(OrlopError):
    """Nothing was bought, and there is no use in asking again for the same work."""

    code = "refused"
