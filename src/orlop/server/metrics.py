"""The cluster's state as Prometheus metrics. Nodes are summed by pool, so 5,000 add no series."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from orlop.control.overview import Row
from orlop.model.costs import PoolCost
from orlop.model.overview import ClusterUse, NodeLoad, Use
from orlop.model.records import Availability, NodeState
from orlop.model.views import NodeView, PoolView, ServiceState, ServiceView

Labels = tuple[str, ...]

_STAGES = ("pending", "running", "ready", "completed", "failed", "outdated")


def gauge(name: str, about: str, labels: Sequence[str], values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(f"orlop_{name}", about, labels=labels)
    for key, value in sorted(values.items()):
        family.add_metric(key, value)
    return family


def cluster_metrics(rows: Sequence[Row], usage: ClusterUse, costs: list[PoolCost]) -> Iterator[Metric]:
    nodes = [row.node for row in rows if isinstance(row, NodeLoad)]
    yield from _of_nodes([row.name for row in rows if isinstance(row, PoolView)], nodes)
    services = [row for row in rows if isinstance(row, ServiceView)]
    yield from _of_services(services)
    yield from _of_usage(usage, nodes, services)
    yield from _of_costs(costs)


def _of_nodes(pools: list[str], nodes: list[NodeView]) -> Iterator[Metric]:
    # A state that no node is in is 0, not absent, so that alerts and rates on it work.
    counts = Counter[Labels](
        {(pool, state.value, how.value): 0 for pool in pools for state in NodeState for how in Availability}
    )
    counts.update((node.pool, node.state, node.availability) for node in nodes)
    yield gauge("nodes", "Nodes.", ("pool", "state", "availability"), counts)
    impaired = _sums(((node.pool,), bool(node.problem)) for node in nodes)
    yield gauge("nodes_impaired", "Nodes that report a problem, such as a full disk.", ["pool"], impaired)
    yield gauge("pool_tasks", "Tasks that hold room.", ["pool"], _sums(((n.pool,), n.tasks) for n in nodes))
    present = [node for node in nodes if node.state != NodeState.LOST]
    offered = _sums(((n.pool, name), amount) for n in present for name, amount in n.resources.items())
    reserved = _sums(((n.pool, name), n.reserved.get(name, 0)) for n in present for name in n.resources)
    yield gauge("pool_capacity", "What nodes offer, before overcommit.", ("pool", "resource"), offered)
    yield gauge("pool_reserved", "What tasks reserve.", ("pool", "resource"), reserved)


def _of_services(services: list[ServiceView]) -> Iterator[Metric]:
    states = Counter[Labels]({(state,): 0 for state in get_args(ServiceState)})
    states.update((service.state,) for service in services)
    yield gauge("services", "Services, with one-off tasks among them.", ["state"], states)
    pending = sum(service.pending for service in services)
    yield gauge("tasks_pending", "Tasks that have no node.", (), {(): pending})
    lasting = {(s.app, s.name): s for s in services if not s.one_off}  # A one-off's name is new each time.
    labels = ("app", "service")
    wanted: dict[Labels, float] = {key: service.replicas for key, service in lasting.items()}
    yield gauge("service_replicas", "Replicas wanted.", labels, wanted)
    stages: dict[Labels, float] = {
        (*key, stage): getattr(service, stage) for key, service in lasting.items() for stage in _STAGES
    }
    yield gauge(
        "service_tasks", "Replicas by stage. Those that are ready also run.", (*labels, "stage"), stages
    )
    current: dict[Labels, float] = {(*key, service.state): 1 for key, service in lasting.items()}
    yield gauge("service_state", "1, for the state that a service is in.", (*labels, "state"), current)


def _of_usage(usage: ClusterUse, nodes: list[NodeView], services: list[ServiceView]) -> Iterator[Metric]:
    def amounts(uses: Iterable[tuple[Labels, Use | None]]) -> dict[Labels, float]:
        return _sums(
            ((*key, name), getattr(use, name)) for key, use in uses if use for name in ("cpu", "memory")
        )

    by_pool = amounts(((node.pool,), usage.nodes.get(node.name)) for node in nodes)
    yield gauge("pool_used", "What tasks use.", ("pool", "resource"), by_pool)
    by_service = amounts(
        ((s.app, s.name), usage.services.get(f"{s.app}/{s.name}")) for s in services if not s.one_off
    )
    yield gauge("service_used", "What a service's tasks use.", ("app", "service", "resource"), by_service)


def _of_costs(pools: list[PoolCost]) -> Iterator[Metric]:
    machines = _sums(((pool.name, state), count) for pool in pools for state, count in pool.machines.items())
    yield gauge("pool_machines", "Machines that a provider has made.", ("pool", "state"), machines)
    orders = _sums(((pool.name,), pool.ordering) for pool in pools)
    yield gauge("pool_orders", "Orders that a provider has yet to answer.", ["pool"], orders)
    prices = _sums(((pool.name,), pool.price) for pool in pools)
    yield gauge("pool_price", "The price of a pool's machines together.", ["pool"], prices)


def _sums(items: Iterable[tuple[Labels, float]]) -> dict[Labels, float]:
    sums = defaultdict[Labels, float](float)
    for key, amount in items:
        sums[key] += amount
    return {key: round(total, 6) for key, total in sums.items()}
