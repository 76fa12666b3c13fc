"""The cheapest fleet for one app, on its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import Struct

from orlop.control.requests import describe_service
from orlop.model.records import Service
from orlop.model.scaling import MachineSpec
from orlop.model.spec import AppSpec, ServiceSpec
from orlop.model.volumes import is_local_data, slot_data
from orlop.placement import Cluster, Fleet, MachineType, Request, cheapest_fleet

Slot = tuple[str, int]  # A service's name and a number.


class SizedNode(Struct, frozen=True):
    type: str
    services: dict[str, int]  # Replicas, those of global services included.


class LeftOut(Struct, frozen=True):
    service: str
    count: int
    reason: str


class Sizing(Struct, frozen=True):
    price: float
    nodes: list[SizedNode]
    reserved: dict[str, float]  # The fraction of each resource that is asked for.
    unfit: list[LeftOut]
    unreserved: list[str]  # Services that ask for nothing.


def size_app(app: AppSpec, kinds: Sequence[MachineSpec], time_limit_s: float | None = None) -> Sizing:
    requests = {spec.name: _request(app.name, spec) for spec in app.services if _count(spec)}
    overhead = [requests[spec.name] for spec in app.services if spec.mode.is_global]
    types = {
        kind.name: MachineType(
            kind.name,
            kind.resources,
            kind.labels,
            drivers=kind.drivers,
            platform=kind.platform or "linux",
            price=kind.price,
            limit=kind.max_nodes,
        )
        for kind in kinds
    }
    work = list(_tied_by_data(app, {name: r for name, r in requests.items() if r not in overhead}))
    # An app of global services alone still needs somewhere to run.
    fleet = cheapest_fleet(work or overhead, types.values(), time_limit_s, overhead=overhead if work else ())
    nodes = list(_nodes(fleet, types, requests, overhead if work else []))
    unfit = Counter[tuple[str, str]]()
    for each in fleet.unfit:
        unfit[each.request, each.reason] += each.count * (each.request in requests)
    return Sizing(
        round(fleet.price, 9),
        nodes,
        _reserved(nodes, types, requests),
        [LeftOut(name, count, reason) for (name, reason), count in unfit.items() if count],
        [name for name, request in requests.items() if not request.amounts],
    )


def _count(spec: ServiceSpec) -> int:
    if spec.mode.is_global:
        return 1
    return min(spec.replicas, spec.max_concurrent or spec.replicas) if spec.mode.is_job else spec.replicas


def _request(app: str, spec: ServiceSpec) -> Request:
    """Named without its app, since there is no other. Nor are there pools."""
    request = describe_service(Service(spec.name, app, spec.name, "", spec.replicas, ""), spec)
    return replace(
        request,
        count=_count(spec),
        pools=(),
        affinity=[name.removeprefix(f"{app}/") for name in request.affinity],
        anti_affinity=[name.removeprefix(f"{app}/") for name in request.anti_affinity],
    )


def _tied_by_data(app: AppSpec, requests: dict[str, Request]) -> Iterator[Request]:
    """Slots that share data run together. Each such set gets a weightless stand-in for it to be near."""
    left = Counter({name: request.count for name, request in requests.items()})
    alike: dict[tuple[tuple[str, int], ...], list[str]] = {}
    for data, slots in _sharers([spec for spec in app.services if spec.name in requests], app.name).items():
        if len(slots) > 1:
            alike.setdefault(tuple(Counter(name for name, _ in slots).items()), []).append(data)
    for members, names in alike.items():
        yield (anchor := Request(f"all else that uses {names[0]}", count=len(names)))
        for name, count in members:
            left[name] -= count * len(names)
            yield replace(
                requests[name], count=count * len(names), affinity=(*requests[name].affinity, anchor.name)
            )
    yield from (replace(requests[name], count=count) for name, count in left.items() if count)


def _sharers(specs: list[ServiceSpec], app: str) -> dict[str, list[Slot]]:
    """The slots that written data joins, directly or in a chain, by the name of some of that data."""
    uses = {
        (spec.name, slot): slot_data(app, spec, slot)
        for spec in specs
        if any(map(is_local_data, spec.task.mounts))
        for slot in range(1, _count(spec) + 1)
    }
    leader = {data.name: data.name for found in uses.values() for data in found if not data.mount.read_only}

    def lead(name: str) -> str:
        while leader[name] != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    written = {slot: [data.name for data in found if data.name in leader] for slot, found in uses.items()}
    for names in written.values():
        for name in names[1:]:
            leader[lead(name)] = lead(names[0])
    sharers: dict[str, list[Slot]] = {}
    for slot, names in written.items():
        if names:
            sharers.setdefault(lead(names[0]), []).append(slot)
    return sharers


def _nodes(
    fleet: Fleet, types: dict[str, MachineType], requests: dict[str, Request], overhead: list[Request]
) -> Iterator[SizedNode]:
    cluster = Cluster(types.values())
    everywhere = {kind: [each.name for each in overhead if cluster.allows(each, kind)] for kind in types}
    for node in fleet.nodes:
        if own := [name for name in node.requests if name in requests]:
            yield SizedNode(node.type, dict(Counter(sorted([*own, *everywhere[node.type]]))))


def _reserved(
    nodes: list[SizedNode], types: dict[str, MachineType], requests: dict[str, Request]
) -> dict[str, float]:
    asked, offered = Counter[str](), Counter[str]()
    for node in nodes:
        offered.update(types[node.type].limits)
        for name, count in node.services.items():
            asked.update({resource: amount * count for resource, amount in requests[name].amounts.items()})
    return {resource: round(amount / offered[resource], 4) for resource, amount in sorted(asked.items())}
