"""Checks on what callers pass in, and the exact form that amounts take inside the engine."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orlop.model.errors import Invalid
from orlop.model.units import format_amount

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Devices = tuple[int, ...]

UNIT = 1000  # Amounts are whole thousandths, so sums never drift.
GPU = "gpu"
MAX_AMOUNT = 10**24
MAX_DEVICES = 1024


def number(what: str, value: Any) -> int | float:
    if type(value) is not float and type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Real | Decimal):
            raise Invalid(f"{what} must be a number, not {value!r}")
        value = int(value) if isinstance(value, Integral) else float(value)
    if not 0 <= value <= MAX_AMOUNT:  # Also catches NaN.
        raise Invalid(f"{what} must be from 0 to {MAX_AMOUNT:.0e}, not {value!r}")
    checked: int | float = value
    return checked


def whole_number(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or value < 0:
        raise Invalid(f"{what} must be a whole number, 0 or more, not {value!r}")
    return int(value)


def text(what: str, value: Any, *, required: bool = False) -> str:
    if not isinstance(value, str) or (required and not value):
        raise Invalid(f"{what} must be {'a name' if required else 'text'}, not {value!r}")
    return value


def sequence(what: str, values: Any) -> tuple[Any, ...]:
    # A bare string would be taken letter by letter.
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise Invalid(f"{what} must be a list, not {values!r}")
    return tuple(sorted(values, key=str) if isinstance(values, set | frozenset) else values)


def names(what: str, values: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text(f"each of {what}", v, required=True) for v in sequence(what, values)))


def mapping(what: str, values: Any) -> dict[str, Any]:
    """A copy, so that what the caller does to the original later changes nothing here."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise Invalid(f"{what} must be a mapping, not {values!r}")
    for key in values:
        if not isinstance(key, str) or not key:
            raise Invalid(f"each key of {what} must be a name, not {key!r}")
    return dict(values)


def thousandths(resources: Mapping[str, Any]) -> dict[str, int]:
    """Leaves out what is zero. Any other amount counts for at least a thousandth."""
    amounts = {}
    for name, given in resources.items():
        if value := number(name, given):
            whole = int(value)
            amounts[name] = whole * UNIT + round((value - whole) * UNIT) or 1
    return amounts


def show(resource: str, amount: int) -> str:
    return format_amount(resource, amount / UNIT)


def grown(array: NDArray[Any], size: int) -> NDArray[Any]:
    return np.concatenate([array, np.zeros(size - len(array), array.dtype)])
