"""Amounts as Mesos counts them, and how much of them a node has free."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orlop.control.requests import describe_node
from orlop.control.state import State
from orlop.model import mesos
from orlop.model.errors import Invalid
from orlop.model.records import Node, Task

UNIT = 1000
FIRST_PORT, LAST_PORT = 31000, 32000

_MEBIBYTE = 2**20
_MESOS_NAMES = {"cpu": "cpus", "memory": "mem", "gpu": "gpus"}
_ORLOP_NAMES = {theirs: ours for ours, theirs in _MESOS_NAMES.items()}
_ALL_PORTS = 2 ** (LAST_PORT - FIRST_PORT + 1) - 1
# Frameworks pass over offers without disk, and Orlop counts none unless a node declares it.
_NOMINAL_DISK = 100 * 1024 * UNIT
_LEAST = {"cpus": UNIT // 100, "mem": 32 * UNIT}


@dataclass(frozen=True)
class Resources:
    scalars: Mapping[str, int] = field(default_factory=dict)  # In thousandths, none zero. `mem` is in MiB.
    ports: int = 0  # A bit for each, from FIRST_PORT up.

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(Counter(self.scalars) + Counter(other.scalars), self.ports | other.ports)

    def __sub__(self, other: "Resources") -> "Resources":
        """Nothing goes below zero."""
        return Resources(Counter(self.scalars) - Counter(other.scalars), self.ports & ~other.ports)

    def __le__(self, other: "Resources") -> bool:
        return not self.ports & ~other.ports and all(
            amount <= other.scalars.get(name, 0) for name, amount in self.scalars.items()
        )

    def __bool__(self) -> bool:
        return bool(self.scalars or self.ports)

    def __str__(self) -> str:
        parts = [f"{name} {amount / UNIT:g}" for name, amount in self.scalars.items()]
        parts += [f"ports {first}-{last}" for first, last in self.port_ranges[:5]]
        return ", ".join(parts)

    def capped(self, most: Mapping[str, int]) -> "Resources":
        amounts = {name: min(amount, most.get(name, amount)) for name, amount in self.scalars.items()}
        return Resources({name: amount for name, amount in amounts.items() if amount > 0}, self.ports)

    @property
    def is_worth_offering(self) -> bool:
        return any(self.scalars.get(name, 0) >= least for name, least in _LEAST.items())

    @property
    def port_ranges(self) -> list[tuple[int, int]]:
        ranges, bits, port = [], self.ports, FIRST_PORT
        while bits:
            skipped = (bits & -bits).bit_length() - 1
            bits >>= skipped
            length = (~bits & (bits + 1)).bit_length() - 1
            ranges.append((port + skipped, port + skipped + length - 1))
            bits, port = bits >> length, port + skipped + length
        return ranges


def total(parts: Iterable[Resources]) -> Resources:
    return sum(parts, Resources())


def scalars_of(thousandths: Mapping[str, int]) -> dict[str, int]:
    """From Orlop's names and units. It rounds down, so that all of an offer can be used."""
    scalars = {}
    for name, amount in thousandths.items():
        if name in _ORLOP_NAMES or name == "ports":
            continue  # An operator's own resource, under a name that Mesos has taken.
        if name == "gpu":
            amount -= amount % UNIT
        scalars[_MESOS_NAMES.get(name, name)] = amount // _MEBIBYTE if name == "memory" else amount
    return scalars


def reservations_of(resources: Resources, node: Node) -> dict[str, float]:
    return {
        _ORLOP_NAMES.get(name, name): amount * _MEBIBYTE // UNIT if name == "mem" else amount / UNIT
        for name, amount in resources.scalars.items()
        if name != "disk" or "disk" in node.facts.resources
    }


def read_resources(given: Iterable[mesos.Resource]) -> Resources:
    scalars, ports = Counter[str](), 0
    for resource in given:
        name = resource.name
        if resource.role != "*" or resource.reservation is not None or resource.reservations:
            raise Invalid(f"its {name} is reserved for a role, and Orlop has no reservations")
        if resource.disk or resource.revocable is not None:
            raise Invalid(f"its {name} is a volume or is revocable, and Orlop offers neither")
        if name == "ports" and resource.type == "RANGES":
            for each in resource.ranges.range if resource.ranges else ():
                if not FIRST_PORT <= each.begin <= each.end <= LAST_PORT:
                    raise Invalid(f"the ports {each.begin}-{each.end} were not offered")
                ports |= (2 ** (each.end - each.begin + 1) - 1) << (each.begin - FIRST_PORT)
        elif resource.type != "SCALAR" or resource.scalar is None:
            raise Invalid(f"no {name} of type {resource.type} was offered, or it has no value")
        elif not (math.isfinite(amount := resource.scalar.value) and 0 <= amount < 2**52):
            raise Invalid(f"it asks for {amount} of {name}")
        else:
            scalars[name] += round(amount * UNIT)
    if scalars["gpus"] % UNIT:
        raise Invalid("it asks for part of a GPU")
    return Resources(+scalars, ports)


class Room(NamedTuple):
    """One node, before offers are taken off."""

    capacity: dict[str, int]
    free: Resources
    used_by: dict[str, Counter[str]]  # By framework.


def room_on(state: State, node: Node, balanced_ports: int) -> Room:
    described = describe_node(node, state.pools.get(node.pool))
    left, ports = Counter(described.limits), _ALL_PORTS & ~balanced_ports
    busy_devices: set[int] = set()
    used_by: dict[str, Counter[str]] = {}
    for task in (*state.tasks_on[node.id], *state.holds_on[node.id]):
        if claim := state.occupancy.claims.get(task.id):
            left.subtract(claim.request.amounts)
            busy_devices.update(claim.devices)
            ports &= ~port_bits(_ports_of(state, task))
            if key := state.services[task.service].framework_task:
                used_by.setdefault(key.partition("/")[0], Counter()).update(scalars_of(claim.request.amounts))
    left["gpu"] = UNIT * (len(described.device_limits) - len(busy_devices))
    free = +Counter({"disk": _NOMINAL_DISK} | scalars_of(left))
    return Room(+Counter(scalars_of(described.limits)), Resources(free, ports), used_by)


def port_bits(ports: Iterable[int]) -> int:
    return sum(1 << (port - FIRST_PORT) for port in set(ports) if FIRST_PORT <= port <= LAST_PORT)


def _ports_of(state: State, task: Task) -> list[int]:
    fixed = [port.published for port in state.spec(task).task.ports if port.fixed]
    return fixed + [endpoint.port for endpoint in task.status.endpoints]
