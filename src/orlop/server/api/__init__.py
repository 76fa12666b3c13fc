"""The routes under `/v1`."""

from orlop.server.api import agents, apps, cluster, logs, nodes, sessions, storage

ROUTES = [
    route for module in (cluster, apps, logs, sessions, nodes, storage, agents) for route in module.routes
]
