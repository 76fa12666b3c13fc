"""Nodes and services, in the placement engine's terms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orlop import placement
from orlop.control.ceilings import excess
from orlop.model.network import cluster_networks
from orlop.model.records import DEFAULT_POOL, Node, Pool, Service
from orlop.model.spec import ServiceSpec


def describe_node(node: Node, pool: Pool | None, off_network: str = "") -> placement.Node:
    facts = node.facts
    return placement.Node(
        node.id,
        resources=facts.resources,
        labels=node.all_labels,
        pool=node.pool,
        state=node.condition,
        reserved_for=node.reserved_for,
        drivers=facts.drivers,
        platform=facts.platform,
        off_network=off_network,
        attributes={
            "node.role": node.role,
            "node.ip": facts.address,
            "node.hostname": facts.hostname or node.id,
            **{f"engine.labels.{key}": value for key, value in facts.engine_labels.items()},
        },
        overcommit=pool.overcommit if pool else {},
    )


def describe_service(service: Service, spec: ServiceSpec) -> placement.Request:
    wishes, task = spec.placement, spec.task
    return placement.Request(
        service.id,
        resources=task.reservations,
        spread=wishes.spread,
        constraints=wishes.constraints,
        infer_domains=wishes.infer_domains,
        pools=wishes.pools,
        nodes=wishes.nodes or None,
        target=wishes.target,
        target_fallback=wishes.target_fallback,
        user=service.owner,
        driver=task.driver,
        platform=task.platform,
        networked=bool(cluster_networks(task)),
        ports=tuple((port.host_ip, port.published, port.protocol) for port in task.ports if port.fixed),
        max_per_node=wishes.max_per_node,
        affinity=service_ids(service.app, wishes.affinity),
        anti_affinity=service_ids(service.app, wishes.anti_affinity),
    )


def varied(request: placement.Request, **changes: Any) -> placement.Request:
    """A new request is checked all over again, so none is made where nothing differs."""
    return request if changes.items() <= vars(request).items() else replace(request, **changes)


def service_ids(app: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name if "/" in name else f"{app}/{name}" for name in names)


def open_pools(pools: Mapping[str, Pool], spec: ServiceSpec) -> list[Pool]:
    """The pools that a service may use, in the order in which they are tried."""
    return [pool for pool in named_pools(pools, spec) if not (pool.ceiling and excess(pool, spec.task))]


def named_pools(pools: Mapping[str, Pool], spec: ServiceSpec) -> list[Pool]:
    """Those that it names, or else those that need no naming, whatever their ceilings."""
    if spec.placement.pools:
        return [pools.get(name) or Pool(name) for name in spec.placement.pools]
    shared = [pool for pool in pools.values() if not pool.exclusive]
    return shared if len(shared) < 2 else sorted(shared, key=lambda pool: (pool.id != DEFAULT_POOL, pool.id))


def by_pool(
    request: placement.Request, pools: Mapping[str, Pool], spec: ServiceSpec
) -> list[placement.Request]:
    """One request for each set of pools that would treat the service alike. Usually there is one."""
    groups: dict[tuple[str, tuple[tuple[str, float], ...]], list[str]] = {}
    for pool in open_pools(pools, spec):
        resources = spec.task.reservations or pool.default_reservation
        key = (spec.placement.strategy or pool.strategy, tuple(sorted(resources.items())))
        groups.setdefault(key, []).append(pool.id)
    requests = []
    for (strategy, amounts), names in groups.items():
        is_every_pool = len(names) == len(pools) and not spec.placement.pools
        changed = varied(request, strategy=strategy, pools=() if is_every_pool else tuple(names))
        requests.append(
            changed if spec.task.reservations or not amounts else replace(changed, resources=dict(amounts))
        )
    return requests
