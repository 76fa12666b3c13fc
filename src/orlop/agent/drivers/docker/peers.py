"""Other containers, whose namespaces or volumes a task shares."""

from dataclasses import dataclass

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.docker import marks
from orlop.agent.drivers.docker.api import Api, route
from orlop.model.errors import CouldNotStart


@dataclass(frozen=True)
class Peer:
    id: str
    mounted: frozenset[str]  # The targets of its mounts.


async def find_peers(api: Api, launch: Launch) -> dict[str, Peer]:
    """By the words that name them in the spec: `service:NAME` or `container:NAME`."""
    options = launch.spec.container
    namespaces = (launch.spec.network_mode, options.ipc, options.pid)
    references = [mode for mode in namespaces if mode.startswith(("service:", "container:"))]
    references += [split_access(entry)[0] for entry in options.volumes_from]
    return {reference: await _find(api, launch, reference) for reference in dict.fromkeys(references)}


def split_access(entry: str) -> tuple[str, str]:
    """Parts an entry of `volumes_from` into a reference and `ro` or `rw`."""
    kind, name, access = [*entry.split(":"), "", ""][:3]
    return f"{kind}:{name}", access or "rw"


async def _find(api: Api, launch: Launch, reference: str) -> Peer:
    kind, _, name = reference.partition(":")
    target = await _container_of(api, launch, name) if kind == "service" else name
    details = await api.find(route("containers", target, "json")) if target else None
    if details is None:
        raise CouldNotStart(
            f"the task shares with the {kind} {name}, which is not running on its node",
            "Start that first, on the same node",
        )
    return Peer(details["Id"], frozenset(mount["Destination"] for mount in details["Mounts"] or ()))


async def _container_of(api: Api, launch: Launch, service: str) -> str:
    """That of the same slot if there is one, and else the newest, which a rollout is going to keep."""
    wanted = {marks.CLUSTER: launch.cluster_id, marks.APP: launch.app, marks.SERVICE: service}
    running = await api.containers(
        stopped_too=False, label=[f"{key}={value}" for key, value in wanted.items()]
    )
    best = max(
        running,
        key=lambda each: (each["Labels"].get(marks.SLOT) == str(launch.slot), each["Created"]),
        default=None,
    )
    return best["Id"] if best else ""
