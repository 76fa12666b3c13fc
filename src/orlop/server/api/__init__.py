"""The routes under `/v1`."""

from orlop.server.api import (
    agents,
    apps,
    cluster,
    dashboard,
    frameworks,
    freezing,
    hooks,
    logs,
    network,
    nodes,
    scaling,
    servers,
    sessions,
    snapshot,
    storage,
    users,
)

ROUTES = [
    route
    for module in (
        cluster,
        apps,
        freezing,
        hooks,
        logs,
        scaling,
        sessions,
        nodes,
        network,
        storage,
        snapshot,
        users,
        dashboard,
        servers,
        frameworks,
        agents,
    )
    for route in module.routes
]
