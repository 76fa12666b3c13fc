"""Timed faults as people write them, such as `10m lose zone=a for 5m`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from orlop.model.errors import Invalid
from orlop.model.validation import check_replicas, suggestion
from orlop.simulation import cells
from orlop.simulation.tables import read_text
from orlop.simulation.world import NewNode

_FORMS = {
    "lose": "TIME lose NODE|LABEL=VALUE [for DURATION]",
    "drain": "TIME drain NODE|LABEL=VALUE [for DURATION]",
    "kill": "TIME kill SERVICE[.SLOT]",
    "scale": "TIME scale SERVICE=N",
    "restart-server": "TIME restart-server",
}


class Fault(NamedTuple):
    text: str
    time_s: float
    kind: str
    nodes: tuple[str, ...] = ()
    for_s: float | None = None  # None is for good.
    service: str = ""  # APP/NAME
    number: int = 0  # The replicas to scale to, or the slot to kill: 0 is the first that runs.


class Targets(NamedTuple):
    """What a fault may name."""

    nodes: Mapping[str, NewNode]
    services: Collection[str]


def read_faults(path: Path, targets: Targets) -> list[Fault]:
    lines = (line.partition("#")[0].strip() for line in read_text(path).split("\n"))
    return [parse_fault(line, targets, f"{path}:{n}") for n, line in enumerate(lines, 1) if line]


def parse_fault(text: str, targets: Targets, place: str = "--fault") -> Fault:
    try:
        return _parse(text.split(), targets)
    except Invalid as error:
        raise Invalid(f"{place}: {text[:200]!r}: {error.message}", error.hint) from error


def _parse(words: list[str], targets: Targets) -> Fault:
    if len(words) < 2 or words[1] not in _FORMS:
        hint = suggestion(words[1], _FORMS) if len(words) > 1 else ""
        raise Invalid(f"a fault is a time and one of {', '.join(_FORMS)}", hint or "Write `10m lose node-1`.")
    fault = Fault(" ".join(words), cells.seconds(words[0]), words[1])
    match words[1:]:
        case ["lose" | "drain", target]:
            return fault._replace(nodes=_nodes(target, targets.nodes))
        case ["lose" | "drain", target, "for", duration]:
            return fault._replace(nodes=_nodes(target, targets.nodes), for_s=cells.seconds(duration))
        case ["kill", target]:
            name, _, slot = target.rpartition(".")
            if slot.isdecimal() and name and not _matches(target, targets.services):
                return fault._replace(service=_service(name, targets.services), number=cells.whole(slot))
            return fault._replace(service=_service(target, targets.services))
        case ["scale", target] if "=" in target:
            name, _, count = target.partition("=")
            check_replicas(replicas := cells.whole(count))
            return fault._replace(service=_service(name, targets.services), number=replicas)
        case ["restart-server"]:
            return fault
    raise Invalid("the fault is not complete, or has too much", f"Write `{_FORMS[fault.kind]}`.")


def _nodes(target: str, nodes: Mapping[str, NewNode]) -> tuple[str, ...]:
    key, is_label, value = target.partition("=")
    if not is_label:
        if target not in nodes:
            known = (
                f"The first is {next(iter(nodes))}." if nodes else "A fault cannot name one that is bought."
            )
            hint = suggestion(target, nodes) or known
            raise Invalid(f"there is no node {target}", hint)
        return (target,)
    found = tuple(name for name, node in nodes.items() if node.facts.labels.get(key) == value)
    if not found:
        values = sorted({node.facts.labels[key] for node in nodes.values() if key in node.facts.labels})
        raise Invalid(
            f"no node has the label {target}", f"There are {', '.join(values[:10])}." * bool(values)
        )
    return found


def _matches(name: str, services: Collection[str]) -> list[str]:
    return sorted(key for key in services if name in (key, key.partition("/")[2]))


def _service(name: str, services: Collection[str]) -> str:
    found = _matches(name, services)
    if not found:
        names = sorted(key.partition("/")[2] for key in services)
        raise Invalid(f"there is no service {name}", suggestion(name, names))
    if len(found) > 1:
        raise Invalid(f"several apps have a service {name}", f"Write {' or '.join(found[:5])}.")
    return found[0]
