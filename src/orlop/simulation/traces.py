"""Reads a trace: which work arrives when, and how long it runs."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from orlop.model.constraints import parse_constraint
from orlop.model.errors import Invalid
from orlop.model.validation import check_amounts, check_replicas
from orlop.simulation import cells
from orlop.simulation.tables import IGNORED, RESOURCE_COLUMNS, Row, Warn, read_rows

_LATEST_S = 10 * 365 * 86400
_COLUMNS = {
    **RESOURCE_COLUMNS,
    **{name: name for name in ("name", "kind", "priority", "constraints", "resource.")},
    **dict.fromkeys(("arrive", "arrive_s", "arrival", "arrival_s", "creation_time"), "arrive"),
    **dict.fromkeys(("lifetime", "lifetime_s", "duration", "duration_s"), "lifetime"),
    **dict.fromkeys(("depart", "depart_s", "departure", "deletion_time"), "depart"),
    **dict.fromkeys(("count", "replicas"), "count"),
    # The rest are those of Alibaba's GPU trace and of the extract of Azure's.
    **{name: name for name in ("gpu_milli", "gpu_spec", "scheduled_time")},
    **dict.fromkeys(("batch", "qos", "pod_phase"), IGNORED),
}
_ANY: tuple[str, ...] = ()
_KINDS = ("service", "job", "gang")


class Arrival(NamedTuple):
    """Alike tasks that are submitted together."""

    time_s: float
    resources: Mapping[str, float]
    lifetime_s: float | None = None  # From when a task starts. None runs to the end.
    replicas: int = 1
    name: str = ""
    kind: str = "service"
    priority: int = 0
    constraints: tuple[str, ...] = ()


def read_trace(path: Path, warn: Warn = lambda text: None) -> list[Arrival]:
    """In order of time. If the file has dates, the first of them is time 0."""
    arrivals = []
    shapes: dict[tuple[tuple[str, float], ...], Mapping[str, float]] = {}  # Long traces have few.
    dated = None
    for row in read_rows(path, _COLUMNS, warn):
        if "arrive" in row.headings and "arrive" not in row.values:
            raise row.error("the row has no time", "Write 0 for work that is there at the start.", "arrive")
        time = row.values.get("arrive", "")
        dated = cells.is_date(time) if dated is None else dated
        if dated != cells.is_date(time):
            raise row.error(f"{time!r} mixes dates with times from the start", column="arrive")
        resources = _resources(row)
        arrivals.append(_arrival(row, shapes.setdefault(tuple(resources.items()), resources)))
    if not arrivals:
        raise Invalid(f"{path} has a header and no rows")
    arrivals.sort(key=lambda arrival: arrival.time_s)
    if dated or arrivals[0].time_s > _LATEST_S:  # The latter are seconds since 1970.
        origin = arrivals[0].time_s
        arrivals = [arrival._replace(time_s=arrival.time_s - origin) for arrival in arrivals]
    if (last := max(a.time_s + (a.lifetime_s or 0) for a in arrivals)) > _LATEST_S:
        raise Invalid(f"{path} spans {last:,.0f} s, which is over ten years", "Are its times in seconds?")
    return [arrival for arrival in arrivals if arrival.replicas]


def _arrival(row: Row, resources: Mapping[str, float]) -> Arrival:
    time_s = row.get("arrive", cells.moment, 0.0)
    constraints = row.get("constraints", _constraints, _ANY) + row.get("gpu_spec", _models, _ANY)
    return Arrival(
        time_s,
        resources,
        _lifetime(row, time_s),
        row.get("count", _count, 1),
        _name(row.values.get("name", "")),
        row.get("kind", _kind, "service"),
        row.get("priority", cells.whole, 0),
        constraints,
    )


def _name(text: str) -> str:
    """As near as the name of a service can come. What has none is numbered when it arrives."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", plain).strip(".-")[:100]


def _resources(row: Row) -> dict[str, float]:
    resources = row.resources()
    if gpus := resources.pop("gpu", 0) * row.get("gpu_milli", cells.amount, 1000.0) / 1000:
        if gpus > 1 and not gpus.is_integer():
            raise row.error(f"{gpus:g} is neither a share of one GPU nor whole ones", column="gpus")
        resources["gpu"] = gpus
    try:
        check_amounts("the reservation", resources)
    except Invalid as error:
        raise row.error(error.message, "It is too large.") from error
    return resources


def _lifetime(row: Row, time_s: float) -> float | None:
    if "depart" not in row.values:
        return row.get("lifetime", cells.seconds, None)
    if "lifetime" in row.values:
        raise row.error("the row has both a lifetime and a time of departure", "Keep one of them.")
    # The time that it waited in the cluster where the trace was taken is no part of its work.
    lifetime_s = row.get("depart", cells.moment, 0.0) - row.get("scheduled_time", cells.moment, time_s)
    if lifetime_s < 0:
        raise row.error(f"{row.values['depart']!r} is before the work begins", column="depart")
    return lifetime_s


def _count(text: str, mark: str) -> int:
    check_replicas(count := cells.whole(text, mark))
    return count


def _kind(text: str, mark: str) -> str:
    if text.lower() not in _KINDS:
        raise Invalid(f"{text!r} is not one of {', '.join(_KINDS)}")
    return text.lower()


def _constraints(text: str, mark: str) -> tuple[str, ...]:
    constraints = tuple(part.strip() for part in text.split("&&"))
    for constraint in constraints:
        parse_constraint(constraint)
    return constraints


def _models(text: str, mark: str) -> tuple[str, ...]:
    return _constraints(f"node.labels.model in ({', '.join(dict.fromkeys(text.split('|')))})", mark)
