"""The HTTP API as Python. It is synchronous, and safe to share between threads.

client = Client()  # The cluster that the command line would use.
client.scale("shop", {"web": 5})
for app in client.watch("shop", timeout_s=60):
    if all(service.settled for service in app.services):
        break
"""

from orlop.client.api import Client
from orlop.model.container import ContainerOptions
from orlop.model.errors import (
    Conflict,
    CouldNotStart,
    Forbidden,
    Invalid,
    NoRoom,
    NotFound,
    OrlopError,
    Overloaded,
    TimedOut,
    Unauthorized,
    Unavailable,
)
from orlop.model.scaling import ByCount, ByMemory, Group, MachineSpec, Scaling
from orlop.model.spec import (
    AppSpec,
    Autoscale,
    Dependency,
    Deployment,
    File,
    HealthCheck,
    Limits,
    Mode,
    Mount,
    Network,
    PlacementSpec,
    Port,
    RegistryLogin,
    RestartPolicy,
    Schedule,
    ServiceSpec,
    TaskSpec,
    UpdatePolicy,
)

__all__ = [
    "AppSpec",
    "Autoscale",
    "ByCount",
    "ByMemory",
    "Client",
    "Conflict",
    "ContainerOptions",
    "CouldNotStart",
    "Dependency",
    "Deployment",
    "File",
    "Forbidden",
    "Group",
    "HealthCheck",
    "Invalid",
    "Limits",
    "MachineSpec",
    "Mode",
    "Mount",
    "Network",
    "NoRoom",
    "NotFound",
    "OrlopError",
    "Overloaded",
    "PlacementSpec",
    "Port",
    "RegistryLogin",
    "RestartPolicy",
    "Scaling",
    "Schedule",
    "ServiceSpec",
    "TaskSpec",
    "TimedOut",
    "Unauthorized",
    "Unavailable",
    "UpdatePolicy",
]
