"""Reservations, which gate placement, and limits, which the node enforces."""

from collections.abc import Iterator

from orlop.compose.problems import Place, Report
from orlop.compose.tree import Map
from orlop.model.container import DeviceRequest
from orlop.model.spec import Limits
from orlop.model.units import format_number


def limits(service: Map, report: Report) -> Limits:
    declared = service.map("deploy", "resources", "limits")

    def amount(key: str, older_key: str, unlimited: int = 0) -> float:
        owner, key = (declared, key) if key in declared else (service, older_key)
        value: float = owner.get(key, 0)
        return value if value != unlimited and _is_amount(value, owner.at(key), report) else 0

    return Limits(
        cpu=amount("cpus", "cpus"),
        memory_bytes=int(amount("memory", "mem_limit", unlimited=-1)),
        pids=int(amount("pids", "pids_limit", unlimited=-1)),
    )


def reservations(service: Map, extension: Map, report: Report) -> dict[str, float]:
    amounts: dict[str, float] = {}
    for name, amount, at in _reserved(service, extension, report):
        if not amount or not _is_amount(amount, at, report):
            continue
        if name in amounts:
            report.error(at, f"{name} is reserved twice", "Reserve it in one place.")
        elif name == "gpu" and amount > 1 and amount % 1:
            report.error(at, f"{format_number(amount)} is neither a share of one GPU nor a whole number")
        elif amount < 0.001:
            report.error(at, f"{amount} is less than the least amount, 0.001")
        amounts[name] = float(amount)
    return amounts


def _is_amount(amount: float, at: Place, report: Report) -> bool:
    if amount < 0:
        report.error(at, f"{format_number(amount)} is negative")
    return amount >= 0


def _reserved(service: Map, extension: Map, report: Report) -> Iterator[tuple[str, float, Place]]:
    declared = service.map("deploy", "resources", "reservations")
    yield "cpu", declared.get("cpus", 0), declared.at("cpus")
    owner, key = (declared, "memory") if "memory" in declared else (service, "mem_reservation")
    yield "memory", owner.get(key, 0), owner.at(key)
    for resource in declared.seq("generic_resources"):
        spec = resource.map("discrete_resource_spec")
        if spec.get("kind"):
            yield spec["kind"], spec.get("value", 0), spec.at("value")
        else:
            report.error(spec.place, "needs discrete_resource_spec with a 'kind'")
    if counted := _counted_gpus(service):
        yield "gpu", sum(request["count"] for request in counted), counted[0].place
    for request in counted:
        if request.get("options"):
            report.warn(request.at("options"), "is ignored for GPUs that are counted")
    named = extension.map("resources")
    for name, amount in named.items():
        yield name, amount, named.at(name)


def _device_requests(service: Map) -> Iterator[tuple[Map, tuple[str, ...]]]:
    """Each request, with its capabilities."""
    for request in service.seq("gpus"):
        yield request, tuple(dict.fromkeys([*request.seq("capabilities"), "gpu"]))
    for request in service.map("deploy", "resources", "reservations").seq("devices"):
        yield request, tuple(request["capabilities"])


def _is_counted_gpu(request: Map, capabilities: tuple[str, ...]) -> bool:
    driver = request.get("driver")
    return request.get("count", -1) != -1 and (driver == "nvidia" or (not driver and "gpu" in capabilities))


def _counted_gpus(service: Map) -> list[Map]:
    return [request for request, wanted in _device_requests(service) if _is_counted_gpu(request, wanted)]


def gpu_capabilities(service: Map) -> tuple[str, ...]:
    names = {
        name: None
        for request, wanted in _device_requests(service)
        if _is_counted_gpu(request, wanted)
        for name in wanted
    }
    return () if list(names) == ["gpu"] else tuple(names)


def handed_over(service: Map) -> tuple[DeviceRequest, ...]:
    """The requests that go to the engine as they are, and so reserve nothing."""
    return tuple(
        DeviceRequest(capabilities=wanted, **request.pick("driver count device_ids options"))
        for request, wanted in _device_requests(service)
        if not _is_counted_gpu(request, wanted)
    )
