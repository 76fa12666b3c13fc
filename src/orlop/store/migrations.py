"""Bringing records of an earlier format up to today's."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from orlop.store import base
from orlop.store.base import Write

Records = dict[str, dict[str, dict[str, Any]]]  # By kind and id, as plain data.

# Each changes records in place, from the format that it is listed under to the next. A step works on plain
# data, and not on the classes in `model`, since those move on.
STEPS: dict[int, Callable[[Records], None]] = {}


def migrated(writes: Iterable[Write], found: int) -> list[Write]:
    if found == base.FORMAT:
        return list(writes)
    records: Records = {}
    for kind, key, value in writes:
        if value is not None:
            records.setdefault(kind, {})[key] = msgspec.msgpack.decode(value)
    for number in range(found, base.FORMAT):
        STEPS[number](records)
    encode = msgspec.msgpack.encode
    return [(kind, key, encode(record)) for kind, table in records.items() for key, record in table.items()]


def difference(before: Iterable[Write], after: Iterable[Write]) -> list[Write]:
    """The commit that turns the one into the other."""
    left = {(kind, key): value for kind, key, value in before}
    changed = [(kind, key, value) for kind, key, value in after if left.pop((kind, key), None) != value]
    return [*changed, *((kind, key, None) for kind, key in left)]
