"""What an agent knows about its machine."""

from msgspec import Struct

from orlop.model.network import NetworkFacts


class Endpoint(Struct, frozen=True, array_like=True):
    """A task's port, and the port on its node that leads there."""

    target: int
    protocol: str
    port: int
    host_ip: str = ""  # Set where the port is bound to one address only.


class VolumeReport(Struct, frozen=True, omit_defaults=True):
    name: str
    used_by: str = ""  # A running container that is not Orlop's, if there is one.


class NodeFacts(Struct, frozen=True, omit_defaults=True):
    address: str = ""
    hostname: str = ""
    platform: str = ""  # Such as linux/amd64.
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    drivers: tuple[str, ...] = ()
    missing_drivers: dict[str, str] = {}  # Why each is missing.
    engine_id: str = ""  # Equal for agents that share an engine, and so its volumes.
    engine_labels: dict[str, str] = {}
    guest_store: str = ""  # Equal for nodes that share a folder, and so can resume each other's guests.
    problem: str = ""  # Why it can take no new work, such as a nearly full disk.
    warnings: tuple[str, ...] = ()
    version: str = ""
    network: NetworkFacts | None = None  # None where it runs no containers.


class Usage(Struct, frozen=True, array_like=True):
    """What a task uses just now."""

    cpu: float
    memory_bytes: int


class Stranger(Struct, frozen=True):
    """A task that the agent runs, but that this incarnation of the cluster neither made nor knows."""

    id: str
    app: str
    service: str
