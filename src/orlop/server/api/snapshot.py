"""The cluster and its work, for `orlop simulate`."""

from typing import Annotated

from msgspec.structs import replace

from orlop.control import views
from orlop.control.state import State
from orlop.model.records import Intent, Revision, Service, Task
from orlop.model.snapshot import PinnedVolume, PlacedTask, Snapshot, outline
from orlop.model.status import Desired
from orlop.server.routing import Call, Routes

routes = Routes()


@routes.add("GET", "/snapshot", role="viewer")
async def snapshot(call: Call) -> Annotated[object, Snapshot]:
    """Get the pools, the nodes and where work runs."""
    return await call.listing(await call.read(take_snapshot))


def take_snapshot(state: State) -> dict[str, object]:
    """The fields of a `Snapshot`. The long ones are iterators over copies, so all are of this one commit."""
    nodes, revisions, volumes = set(state.nodes), state.revisions.copy(), sorted(state.volumes.items())
    work = [(service, list(state.tasks_of[key])) for key, service in sorted(state.services.items())]
    return {
        "pools": [views.pool_view(state, state.pools[name]) for name in sorted(state.pools)],
        "nodes": views.node_views(state),
        "volumes": (
            PinnedVolume(volume.name, volume.node, volume.app, volume.service, volume.slot)
            for _, volume in volumes
            if volume.pinned and not volume.forgotten
        ),
        "services": (
            _service(service, tasks, nodes, revisions) for service, tasks in work if _has_work(service)
        ),
    }


def _has_work(service: Service) -> bool:
    is_over = service.one_off and (service.progress.completed or service.progress.failed)
    return service.intent is Intent.RUNNING and not is_over


def _service(
    service: Service, tasks: list[Task], nodes: set[str], revisions: dict[str, Revision]
) -> dict[str, object]:
    """The fields of a `RunningService`."""
    placed = (
        PlacedTask(
            task.slot,
            task.node,
            task.status.state,
            task.devices,
            task.reserved or revisions[task.revision].spec.task.reservations,
        )
        for task in tasks
        if task.node in nodes and task.desired is Desired.RUN and task.run == service.run
    )
    spec = replace(outline(revisions[service.revision].spec), replicas=service.replicas)
    return {"app": service.app, "owner": service.owner, "spec": spec, "tasks": placed}
