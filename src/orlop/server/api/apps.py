"""Apps, services, tasks and one-off runs."""

import asyncio
from collections.abc import Iterable
from typing import Annotated

import msgspec

from orlop.control import apps, views, why
from orlop.control.dry_run import plan_deploy
from orlop.control.scaling import explain
from orlop.control.state import State
from orlop.model.errors import Invalid, NotFound
from orlop.model.spec import Deployment
from orlop.model.validation import check_deployment
from orlop.model.views import (
    AppView,
    Changes,
    DeployRequest,
    RollbackRequest,
    RunRequest,
    RunView,
    ScaleRequest,
    ServiceDetail,
    ServicesRequest,
    ServiceView,
    TaskView,
    Why,
)
from orlop.server import trials
from orlop.server.routing import Call, Routes
from orlop.server.secrets import seal

routes = Routes()

_LEASE_POLL_S = 5
_LEASE_AFTER_HANGUP_S = 2


async def _accept(call: Call, deployment: Deployment, *, needs_blobs: bool = True) -> apps.Sealed:
    if deployment.app.name != call.path("app"):
        raise Invalid(f"the body is for the app {deployment.app.name}, and the path for {call.path('app')}")
    check_deployment(deployment)
    if needs_blobs:
        await _secure_blobs(call, deployment)
    if trials.uses_volumes(deployment):
        await trials.refresh_volumes(call.server)
    return seal(call.server.sealer, deployment)


async def _secure_blobs(call: Call, deployment: Deployment) -> None:
    wanted = {blob: spec.name for spec in deployment.app.services for blob in spec.task.blobs}
    if not wanted:
        return

    def secured_earlier(state: State) -> set[str]:
        services = state.services_of[deployment.app.name]
        return {
            blob
            for s in services
            for revision in state.revisions_of[s.id]
            for blob in revision.spec.task.blobs
        }

    secured = await call.read(secured_earlier)
    for blob, name in wanted.items():
        if not await call.server.copies.find(blob):
            raise Invalid(f"service {name} needs the blob {blob}", "Upload it first.")
        if blob not in secured:
            await call.server.copies.spread(blob)


@routes.add("PUT", "/apps/{app}", role="deployer")
async def deploy(call: Call) -> msgspec.Raw:
    """Deploy an app."""
    body = await call.body(DeployRequest)
    sealed = await _accept(call, body.deployment)
    if body.check:
        steps = await call.read(lambda state: plan_deploy(state, sealed, body.remove_orphans))
        await trials.try_out(call.server, body.deployment, steps)
    return await call.write(lambda state: apps.deploy(state, sealed, body.remove_orphans))


@routes.add("POST", "/apps/{app}/plan", role="deployer")
async def plan(call: Call) -> Changes:
    """Show what a deploy would do."""
    body = await call.body(DeployRequest)
    sealed = await _accept(call, body.deployment, needs_blobs=False)
    return await call.read(lambda state: plan_deploy(state, sealed, body.remove_orphans))


@routes.add("GET", "/apps/{app}", role="viewer")
async def app(call: Call) -> AppView:
    """Get an app's services, or wait for a change in them."""
    name = call.path("app")
    await call.wait_for_change(name)
    return await call.read(
        lambda state: AppView(
            name,
            call.server.writer.control.sequence,
            list(views.service_views(state, apps.find_services(state, name))),
        )
    )


@routes.add("DELETE", "/apps/{app}", role="deployer")
async def remove(call: Call) -> msgspec.Raw:
    """Remove an app, or some of its services."""
    names = call.request.query.getall("service", [])
    return await call.write(lambda state: apps.remove(state, call.path("app"), names))


@routes.add("POST", "/apps/{app}/scale", role="deployer")
async def scale(call: Call) -> msgspec.Raw:
    """Set the number of services' replicas."""
    body = await call.body(ScaleRequest)
    return await call.write(lambda state: apps.scale(state, call.path("app"), body.replicas))


@routes.add("POST", "/apps/{app}/{action:stop|start|restart}", role="deployer")
async def act(call: Call) -> Annotated[msgspec.Raw, Changes]:
    """Stop, start or restart services."""
    body = await call.body(ServicesRequest)
    command = {"stop": apps.stop, "start": apps.start, "restart": apps.restart}[call.path("action")]
    return await call.write(lambda state: command(state, call.path("app"), body.services))


@routes.add("POST", "/apps/{app}/services/{service}/rollback", role="deployer")
async def rollback(call: Call) -> msgspec.Raw:
    """Return a service to an earlier revision."""
    body = await call.body(RollbackRequest)
    return await call.write(
        lambda state: apps.rollback(state, call.path("app"), call.path("service"), body.revision)
    )


@routes.add("GET", "/apps/{app}/services/{service}", role="viewer")
async def service(call: Call) -> Annotated[object, ServiceDetail]:
    """Get a service's spec, revisions and tasks."""
    app, name = call.path("app"), call.path("service")

    def find(state: State) -> dict[str, object]:
        found = views.task_views(state, apps.find_services(state, app, [name]), past=True, limit=_limit(call))
        return msgspec.structs.asdict(views.service_detail(state, app, name)) | {"tasks": found}

    return await call.listing(await call.read(find))


def _limit(call: Call) -> int | None:
    return None if (limit := call.number("limit")) is None else int(limit)


@routes.add("GET", "/apps/{app}/services/{service}/why", role="viewer")
async def why_service(call: Call) -> Why:
    """Explain a service."""
    name = call.path("service")
    return await call.read(
        lambda state: why.why_service(state, apps.find_services(state, call.path("app"), [name])[0])
    )


@routes.add("GET", "/services", role="viewer")
async def services(call: Call) -> Annotated[object, list[ServiceView]]:
    """List services."""
    name = call.text("app")
    found = await call.read(
        lambda state: views.service_views(state, state.services_of[name] if name else state.services.values())
    )
    return await call.listing(found)


@routes.add("GET", "/tasks", role="viewer")
async def tasks(call: Call) -> Annotated[object, list[TaskView]]:
    """List tasks."""
    name, node, past = call.text("app"), call.text("node"), call.flag("all")
    names = call.request.query.getall("service", [])

    def find(state: State) -> Iterable[TaskView]:
        everything = state.services_of[name] if name else state.services.values()
        chosen = apps.find_services(state, name, names) if names else everything
        return views.task_views(state, chosen, past=past, node=node, limit=_limit(call))

    return await call.listing(await call.read(find))


@routes.add("GET", "/tasks/{task}", role="viewer")
async def task(call: Call) -> TaskView:
    """Get a task."""
    return await call.read(lambda state: views.task_view(state, views.find_task(state, call.path("task"))))


@routes.add("GET", "/tasks/{task}/why", role="viewer")
async def why_task(call: Call) -> Why:
    """Explain a task."""
    return await call.read(lambda state: why.why_task(state, views.find_task(state, call.path("task"))))


@routes.add("POST", "/apps/{app}/runs", role="deployer")
async def begin_run(call: Call) -> msgspec.Raw:
    """Start a one-off task.

    Unless it is queued, the task is removed if its caller stops asking after it before keeping it.
    """
    body = await call.body(RunRequest)
    sealed = await _accept(call, body.deployment)

    def begin(state: State) -> Changes:
        changes = apps.begin_run(state, sealed, leased=not body.queue)
        for name in changes.services:
            call.server.writer.control.liveness.renew_lease(f"{changes.app}/{name}")
        return changes

    return await call.write(begin)


@routes.add("GET", "/apps/{app}/runs/{service}", role="viewer")
async def run(call: Call) -> RunView:
    """Follow a one-off task."""
    name, control = call.path("app"), call.server.writer.control
    key = f"{name}/{call.path('service')}"
    control.liveness.renew_lease(key)
    try:
        await call.wait_for_change(name, _LEASE_POLL_S)
    except asyncio.CancelledError:
        control.liveness.renew_lease(key, _LEASE_AFTER_HANGUP_S)
        raise

    def find(state: State) -> RunView:
        (service,) = apps.find_services(state, name, [call.path("service")])
        tasks = sorted(state.tasks_of[service.id], key=lambda task: task.id)
        if not service.one_off or not tasks:
            raise NotFound(f"{key} is not a one-off task")
        no_room = "" if tasks[-1].held_on else explain.lack_of_room(state, service)
        return RunView(control.sequence, views.task_view(state, tasks[-1]), no_room)

    return await call.read(find)


@routes.add("POST", "/apps/{app}/runs/{service}/keep", role="deployer")
async def keep_run(call: Call) -> msgspec.Raw:
    """Let a one-off task outlive its caller."""
    return await call.write(lambda state: apps.keep_run(state, call.path("app"), call.path("service")))
