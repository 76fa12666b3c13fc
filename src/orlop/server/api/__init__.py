"""The routes under `/v1`."""

from orlop.server.api import agents, apps, cluster, logs, nodes, sessions, snapshot, storage

ROUTES = [
    route
    for module in (cluster, apps, logs, sessions, nodes, storage, snapshot, agents)
    for route in module.routes
]
