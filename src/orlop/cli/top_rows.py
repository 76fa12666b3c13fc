"""What `orlop top` shows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from orlop.client import Client, NotFound
from orlop.model.overview import ClusterUse, NodeLoad, Use
from orlop.model.units import format_number, format_size
from orlop.model.views import ServiceView, View

T = TypeVar("T")

VIEWS = ("nodes", "services", "tasks")
_AMOUNTS = ("CPU USED", "CPU RESERVED", "MEMORY USED", "MEMORY RESERVED", "GPU RESERVED")
HEADINGS = {
    "nodes": ("NODE", "STATE", "TASKS", *_AMOUNTS),
    "services": ("SERVICE", "STATE", "TASKS", *_AMOUNTS),
    "tasks": ("TASK", "NODE", "ID", *_AMOUNTS),
}


class Row(View, frozen=True, omit_defaults=True):
    """The fields of `--json`."""

    name: str
    used: Use | None  # None until it has been measured.
    reserved: dict[str, float]
    resources: dict[str, float] | None = None  # A node's.
    state: str = ""
    tasks: int | None = None
    node: str = ""  # This and the id are a task's.
    id: str = ""


class Sight:
    """The cluster as last seen. After the first look, only what has changed is sent."""

    def __init__(self, client: Client, app: str, node: str) -> None:
        self._client, self._app, self._node = client, app, node
        self._cursor = ""
        self.nodes: dict[str, NodeLoad] = {}
        self.services: dict[str, ServiceView] = {}
        self.usage = ClusterUse({}, {})

    def look(self, view: str, sort: str) -> list[Row]:
        self._update()
        rows = (
            self._task_rows(sort)
            if view == "tasks"
            else self._node_rows()
            if view == "nodes"
            else self._service_rows()
        )
        return sorted(
            rows, key=lambda row: (-getattr(row.used, sort, 0), -row.reserved.get(sort, 0), row.name)
        )

    def _update(self) -> None:
        news, is_first = self._client.overview(self._cursor), not self._cursor
        self.nodes = _merged({} if news.whole else self.nodes, news.nodes)
        self.services = _merged({} if news.whole else self.services, news.services)
        self._cursor, self.usage = news.cursor, self._client.usage()
        if is_first and self._node and self._node not in self.nodes:
            raise NotFound(f"there is no node {self._node}", "See `orlop node ls`.")
        if is_first and self._app and all(service.app != self._app for service in self.services.values()):
            raise NotFound(f"there is no app {self._app}", "See `orlop ls`.")

    def _node_rows(self) -> Iterator[Row]:
        for name, load in self.nodes.items():
            has_app = not self._app or any(share.service.startswith(f"{self._app}/") for share in load.shares)
            if has_app and self._node in ("", name):
                node = load.node
                state = (
                    node.availability
                    if node.state == "ready" and node.availability != "active"
                    else node.state
                )
                yield Row(name, self.usage.nodes.get(name), node.reserved, node.resources, state, node.tasks)

    def _service_rows(self) -> Iterator[Row]:
        sums = defaultdict[str, list[float]](lambda: [0, 0, 0, 0])
        for load in self.nodes.values():
            for share in load.shares:
                tasks, cpu, memory, gpu = sums[share.service]
                sums[share.service] = [
                    tasks + share.tasks,
                    cpu + share.cpu,
                    memory + share.memory,
                    gpu + share.gpu,
                ]
        for key, service in self.services.items():
            if self._app in ("", service.app):
                tasks, *amounts = sums[key]
                reserved = {
                    name: round(a, 3) for name, a in zip(("cpu", "memory", "gpu"), amounts, strict=True) if a
                }
                yield Row(key, self.usage.services.get(key), reserved, None, service.state, int(tasks))

    def _task_rows(self, sort: str) -> Iterator[Row]:
        for task in self._client.task_usage(self._app, node=self._node, sort=sort):
            name = f"{task.app}/{task.service}.{task.slot or task.node}"
            yield Row(name, task.used, task.reserved, node=task.node, id=task.id)


def _merged(known: dict[str, T], news: dict[str, T | None]) -> dict[str, T]:
    return {name: row for name, row in (known | news).items() if row is not None}


def amount(resource: str, value: float) -> str:
    return format_size(value) if resource == "memory" else format_number(round(value, 2))


def cells(view: str, row: Row) -> list[str]:
    def used(resource: str) -> str:
        return amount(resource, getattr(row.used, resource)) if row.used else "-"

    def reserved(resource: str) -> str:
        value, total = row.reserved.get(resource, 0), (row.resources or {}).get(resource)
        return (
            f"{amount(resource, value)}/{amount(resource, total)}"
            if total
            else amount(resource, value)
            if value
            else ""
        )

    about = [row.node, row.id] if view == "tasks" else [row.state, str(row.tasks)]
    return [
        row.name,
        *about,
        used("cpu"),
        reserved("cpu"),
        used("memory"),
        reserved("memory"),
        reserved("gpu"),
    ]
