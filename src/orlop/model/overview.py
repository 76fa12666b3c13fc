"""The cluster at a glance, and signing a browser in. All of this is public: add, never change."""

from typing import Literal

from orlop.model.views import NodeView, PoolView, ServiceView, View


class Share(View, frozen=True, array_like=True):
    """One service's tasks on one node, and what they reserve. There may be 100,000, so it is a list."""

    service: str  # APP/NAME
    tasks: int
    ready: int
    cpu: float
    memory: float
    gpu: float


class NodeLoad(View, frozen=True):
    node: NodeView
    shares: list[Share]
    gpus: list[float]  # How much of each device is reserved, from 0 to 1.


class Overview(View, frozen=True):
    """Everything, or what has changed since a cursor. What is null has gone."""

    cursor: str
    whole: bool
    time: float
    pools: dict[str, PoolView | None]
    nodes: dict[str, NodeLoad | None]
    services: dict[str, ServiceView | None]  # By APP/NAME.


class Use(View, frozen=True):
    cpu: float
    memory: int


class ClusterUse(View, frozen=True):
    """What tasks use. A node or service is absent if none of its tasks has been measured."""

    nodes: dict[str, Use]
    services: dict[str, Use]  # By APP/NAME.


class TaskUse(View, frozen=True):
    id: str
    app: str
    service: str
    slot: int
    node: str
    used: Use
    reserved: dict[str, float]


class Session(View, frozen=True):
    id: str  # Revoking it signs out.
    token: str
    expires_at: float


class Health(View, frozen=True):
    role: Literal["leader", "standby"]
