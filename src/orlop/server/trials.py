"""Asks nodes about a deploy before it is committed, so that one that cannot start changes nothing."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from orlop.control.state import State
from orlop.control.volumes import note_reported
from orlop.model.errors import OrlopError, Unavailable
from orlop.model.node import VolumeReport
from orlop.model.spec import Deployment, Port, ServiceSpec
from orlop.model.views import Changes
from orlop.model.volumes import is_local_data
from orlop.model.wire import Bundle, ListVolumes, Trial, TryPorts
from orlop.server.context import Context
from orlop.server.groups import request_group

_MOST_NODES_TRIED = 8  # For each service.
_MOST_NODES_ASKED = 200  # Beyond this, the agents' own reports must do. They are a few seconds old at most.
_AT_ONCE = 32
_VOLUMES_TIMEOUT_S = 5


async def refresh_volumes(server: Context) -> None:
    """A volume made, or let go of, a moment ago must not be missed: the deploy might start an empty one."""

    async def refresh(node: str) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_VOLUMES_TIMEOUT_S):
                answer = await server.channels.ask(node, ListVolumes())
            reports = msgspec.json.decode(answer, type=list[VolumeReport])
            await server.writer.write(
                lambda state: note_reported(state, node, reports) if node in state.nodes else None
            )

    if len(server.agents.links) <= _MOST_NODES_ASKED:
        await _all(refresh(node) for node in list(server.agents.links))


def uses_volumes(deployment: Deployment) -> bool:
    return any(is_local_data(mount) for spec in deployment.app.services for mount in spec.task.mounts)


async def try_out(server: Context, deployment: Deployment, plan: Changes) -> None:
    """Raises the first reason why a task could not start. Images that are fetched stay for the real start."""
    nodes: dict[str, dict[str, None]] = {}
    for step in plan.steps:
        if step.node and step.app == plan.app and step.node in server.agents.links:
            nodes.setdefault(step.service, {})[step.node] = None
    ours = await server.writer.read(_published)
    await _all(
        _try_on(server, node, spec, TryPorts(ports))
        for spec in deployment.app.services
        if (ports := _new_ports((port for port in spec.task.ports if port.balanced), ours))
        for node in list(server.agents.links)[:_MOST_NODES_ASKED]
    )
    await _all(
        _try_on(server, node, spec, _trial(deployment, spec, ours))
        for spec in deployment.app.services
        for node in list(nodes.get(spec.name, ()))[:_MOST_NODES_TRIED]
    )


def _published(state: State) -> set[tuple[int, str]]:
    """Ports that our own tasks may hold. Admission and placement decide who gets those."""
    revisions = [revision for key in state.publishers for revision in state.revisions_of[key]]
    used = {task.revision for key in state.publishers for task in state.tasks_of[key]}
    used.update(
        state.services[key].revision for key in state.publishers if state.services[key].intent == "running"
    )
    return {(port.published, port.protocol) for r in revisions if r.id in used for port in r.spec.task.ports}


def _new_ports(ports: Iterable[Port], ours: set[tuple[int, str]]) -> tuple[tuple[str, int, str], ...]:
    return tuple(
        (port.host_ip, port.published, port.protocol)
        for port in ports
        if (port.published, port.protocol) not in ours
    )


def _trial(deployment: Deployment, spec: ServiceSpec, ours: set[tuple[int, str]]) -> Trial:
    ports = _new_ports((port for port in spec.task.ports if port.balanced or port.fixed), ours)
    contents = {file.content: deployment.contents[file.content] for file in spec.task.files}
    return Trial(Bundle(deployment.app.name, spec, contents, deployment.logins.get(spec.task.image)), ports)


async def _try_on(server: Context, node: str, spec: ServiceSpec, trial: Trial | TryPorts) -> None:
    if link := server.agents.links.get(node):
        if isinstance(trial, Trial):
            link.trial_blobs.update(spec.task.blobs)
        try:
            await server.channels.ask(node, trial)
        except OrlopError as error:
            if link.closed.done() or (isinstance(trial, TryPorts) and isinstance(error, Unavailable)):
                return  # The node is at fault and not the deploy, which may well run elsewhere.
            raise type(error)(f"{spec.name} cannot start on {node}: {error.message}", error.hint) from error


async def _all(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    waiting = iter(jobs)

    async def work() -> None:
        for job in waiting:
            await job

    async with request_group() as group:
        for _ in range(_AT_ONCE):
            group.create_task(work())
