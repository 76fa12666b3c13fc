"""The rows of the overview, and which of them a change touches."""

from collections.abc import Iterable, Iterator

from orlop.control import views
from orlop.control.apps import is_visible
from orlop.control.state import Change, State
from orlop.model.overview import NodeLoad, Share
from orlop.model.records import ClusterNetwork, Lease, Node, Pool, Service, Task
from orlop.model.status import TaskState
from orlop.model.views import PoolView, ServiceView

Key = tuple[str, str]  # A table of the overview, and a name in it.
Row = PoolView | NodeLoad | ServiceView


def all_keys(state: State) -> Iterator[Key]:
    for table, names in (("pools", state.pools), ("nodes", state.nodes), ("services", state.services)):
        yield from ((table, name) for name in names)


def touched(state: State, changes: Iterable[Change]) -> Iterator[Key]:
    for kind, key, before, after in changes:
        if kind is Task:
            if node := (after or before).node:
                yield "nodes", node
        elif kind is Service:
            yield "services", key
        elif kind is Pool:
            yield "pools", key
        elif kind is Node:
            yield "nodes", key
            yield from (("pools", node.pool) for node in (before, after) if node)
        elif kind is Lease and key in state.nodes:
            yield "nodes", key
        elif kind is ClusterNetwork:
            yield from (("nodes", name) for name in state.nodes)


def row(state: State, key: Key) -> Row | None:
    table, name = key
    if table == "nodes":
        return node_load(state, state.nodes[name]) if name in state.nodes else None
    if table == "pools":
        return views.pool_view(state, state.pools[name]) if name in state.pools else None
    service = state.services.get(name)
    return views.service_view(state, service) if service and is_visible(service) else None


def node_load(state: State, node: Node) -> NodeLoad:
    gpus = [0.0] * int(node.facts.resources.get("gpu", 0))
    shares: dict[str, Share] = {}
    for task in state.tasks_on[node.id]:
        if claim := state.occupancy.claims.get(task.id):
            asked = claim.request.resources
            earlier = shares.get(task.service) or Share(task.service, 0, 0, 0, 0, 0)
            shares[task.service] = Share(
                task.service,
                earlier.tasks + 1,
                earlier.ready + _is_well(task),
                round(earlier.cpu + asked.get("cpu", 0), 3),
                earlier.memory + asked.get("memory", 0),
                round(earlier.gpu + asked.get("gpu", 0), 3),
            )
            # A node may have come back with fewer devices than its tasks were given.
            for device in filter(len(gpus).__gt__, claim.devices):
                gpus[device] = round(gpus[device] + min(1, asked.get("gpu", 0)), 3)
    return NodeLoad(views.node_view(state, node), [shares[name] for name in sorted(shares)], gpus)


def _is_well(task: Task) -> bool:
    return (
        task.status.state is TaskState.RUNNING and task.status.health in ("", "healthy") and not task.leaving
    )
