"""The cluster and its work, for `orlop simulate`."""

from msgspec.structs import replace

from orlop.control import views
from orlop.control.state import State
from orlop.model.records import Intent, Service
from orlop.model.snapshot import PinnedVolume, PlacedTask, RunningService, Snapshot, outline
from orlop.model.status import Desired
from orlop.server.routing import Call, Routes

routes = Routes()


@routes.add("GET", "/snapshot", role="viewer")
async def snapshot(call: Call) -> Snapshot:
    """Get the pools, the nodes and where work runs."""
    return await call.read(take_snapshot)


def take_snapshot(state: State) -> Snapshot:
    return Snapshot(
        [views.pool_view(state, state.pools[name]) for name in sorted(state.pools)],
        [views.node_view(state, state.nodes[name]) for name in sorted(state.nodes)],
        [
            PinnedVolume(volume.name, volume.node, volume.app, volume.service, volume.slot)
            for _, volume in sorted(state.volumes.items())
            if volume.pinned and not volume.forgotten
        ],
        [_service(state, service) for _, service in sorted(state.services.items()) if _has_work(service)],
    )


def _has_work(service: Service) -> bool:
    is_over = service.one_off and (service.progress.completed or service.progress.failed)
    return service.intent is Intent.RUNNING and not is_over


def _service(state: State, service: Service) -> RunningService:
    tasks = [
        PlacedTask(
            task.slot,
            task.node,
            task.status.state,
            task.devices,
            task.reserved or state.spec(task).task.reservations,
        )
        for task in state.tasks_of[service.id]
        if task.node in state.nodes and task.desired is Desired.RUN and task.run == service.run
    ]
    spec = replace(outline(state.spec(service)), replicas=service.replicas)
    return RunningService(service.app, service.owner, spec, tasks)
