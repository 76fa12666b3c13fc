"""What we use of a Swarm's nodes, services and tasks. The engine leaves out, or nulls, whatever is empty."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

Json = dict[str, Any]

_ENDED = {"complete", "shutdown", "failed", "rejected", "orphaned", "remove"}
_UNPLACED = {"new", "allocated", "pending"}
_WANTED = {"ready", "running", "complete"}  # The last is what is desired of a job's tasks.


def dig(data: Any, path: str, default: Any = None) -> Any:
    for key in path.split("."):
        data = data.get(key) if isinstance(data, dict) else None
    return default if data is None else data


class _Object:
    def __init__(self, data: Json) -> None:
        self.data = data
        self.id: str = data["ID"]
        self.version: int = dig(data, "Version.Index", 0)  # One count for the whole Swarm, which only rises.
        self.spec: Json = dig(data, "Spec", {})


class SwarmNode(_Object):
    def __init__(self, data: Json) -> None:
        super().__init__(data)
        self.hostname: str = dig(data, "Description.Hostname", "")
        self.name: str = self.spec.get("Name") or self.hostname or self.id
        self.labels: dict[str, str] = dig(data, "Spec.Labels", {})
        self.availability: str = self.spec.get("Availability", "active")
        self.is_ready = dig(data, "Status.State") == "ready"
        # One that has been demoted is a manager until it has left the quorum.
        self.is_manager = self.spec.get("Role") == "manager" or bool(data.get("ManagerStatus"))

    def answers_to(self, name: str) -> bool:
        return name.lower() in (self.name.lower(), self.hostname.lower(), self.hostname.lower().split(".")[0])


class Service(_Object):
    def __init__(self, data: Json) -> None:
        super().__init__(data)
        self.name: str = self.spec.get("Name", self.id)
        self.template: Json = dig(data, "Spec.TaskTemplate", {})
        mode = dig(data, "Spec.Mode", {})
        self.is_global = "Global" in mode
        self.is_job = "ReplicatedJob" in mode or "GlobalJob" in mode
        self.replicas: int = dig(mode, "Replicated.Replicas", 0)


class Task(_Object):
    def __init__(self, data: Json) -> None:
        super().__init__(data)
        self.service_id: str = data.get("ServiceID", "")  # None, for a plain container on an overlay network.
        self.node_id: str = data.get("NodeID", "")
        self.state: str = dig(data, "Status.State", "new")
        self.has_ended = self.state in _ENDED
        self.is_placed = bool(self.node_id) and self.state not in _UNPLACED and not self.has_ended
        self.is_waiting = not self.node_id and self.state == "pending" and data.get("DesiredState") in _WANTED

    @property
    def created_at(self) -> float:
        return datetime.fromisoformat(self.data["CreatedAt"]).timestamp()


def runs_once(task_spec: Json) -> bool:
    return bool(dig(task_spec, "RestartPolicy.Condition") == "none")


@dataclass(frozen=True)
class Snapshot:
    nodes: dict[str, SwarmNode]
    services: dict[str, Service]
    tasks: list[Task]

    @classmethod
    def of(cls, nodes: Iterable[Json], services: Iterable[Json], tasks: Iterable[Json]) -> "Snapshot":
        return cls(
            {node.id: node for node in map(SwarmNode, nodes)},
            {service.id: service for service in map(Service, services)},
            [Task(task) for task in tasks],
        )

    @cached_property
    def on_node(self) -> dict[str, list[Task]]:
        return self._by("node_id")

    @cached_property
    def of_service(self) -> dict[str, list[Task]]:
        return self._by("service_id")

    @cached_property
    def waiting(self) -> list[Task]:
        return [task for task in self.tasks if task.is_waiting and task.service_id in self.services]

    def is_global(self, task: Task) -> bool:
        return task.service_id in self.services and self.services[task.service_id].is_global

    def own_tasks(self, node: SwarmNode) -> list[Task]:
        """Those that are not there merely because the node is. Ended ones too, while Swarm keeps them."""
        return [task for task in self.on_node[node.id] if not self.is_global(task)]

    def _by(self, field: str) -> dict[str, list[Task]]:
        found = defaultdict(list)
        for task in self.tasks:
            found[getattr(task, field)].append(task)
        return found
