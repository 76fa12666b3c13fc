"""A cluster as the simulator needs it: what decides where work goes, and nothing that could be a secret."""

from msgspec import Struct
from msgspec.structs import replace

from orlop.model.spec import HealthCheck, Mount, Network, ServiceSpec, TaskSpec
from orlop.model.status import TaskState
from orlop.model.views import NodeView, PoolView


class PlacedTask(Struct, frozen=True):
    slot: int
    node: str
    state: TaskState
    gpus: tuple[int, ...]
    reserved: dict[str, float]  # In the middle of an update, not what its service now asks for.


class RunningService(Struct, frozen=True):
    app: str
    owner: str
    spec: ServiceSpec  # An outline.
    tasks: list[PlacedTask]


class PinnedVolume(Struct, frozen=True):
    name: str
    node: str
    app: str
    service: str  # With `slot`, set for a volume that the image declares.
    slot: int


class Snapshot(Struct, frozen=True):
    pools: list[PoolView]
    nodes: list[NodeView]
    volumes: list[PinnedVolume]
    services: list[RunningService]


def outline(spec: ServiceSpec) -> ServiceSpec:
    """Passwords turn up in commands, variables, labels and mount options alike, so the task is built again
    from the few fields that are needed. One that is added to it later stays out."""
    task = spec.task
    return replace(
        spec,
        labels={key: value for key, value in spec.labels.items() if _names_a_volume(key, task)},
        task=TaskSpec(
            driver=task.driver,
            image=task.image,
            platform=task.platform,
            ports=task.ports,
            mounts=tuple(
                Mount(m.kind, m.target, m.source, m.read_only, m.shared, local_path=m.local_path, live=m.live)
                for m in task.mounts
            ),
            scratch_volumes=task.scratch_volumes,
            networks=tuple(
                Network(n.name, ipv4_address=n.ipv4_address, ipv6_address=n.ipv6_address)
                for n in task.networks
            ),
            network_mode=task.network_mode,
            reservations=task.reservations,
            health=HealthCheck(task.health.kind),
        ),
    )


def _names_a_volume(label: str, task: TaskSpec) -> bool:
    return any(".Labels" in mount.source and label in mount.source for mount in task.mounts)
