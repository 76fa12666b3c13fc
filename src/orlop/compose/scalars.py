"""Unquoted YAML values, typed and printed as Compose does, which follows neither YAML 1.1 nor 1.2.

`22:22`, `no` and `on` are text, but `0440` is octal and `2024-01-01` is a time.
"""

import math
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal


@dataclass(frozen=True)
class Timestamp:
    date: str
    time: str
    offset: str  # Z, or such as +02:00.

    def __str__(self) -> str:
        zone = self.offset.replace(":", "")
        return f"{self.date} {self.time} " + ("+0000 UTC" if zone in ("Z", "+0000") else f"{zone} {zone}")

    def isoformat(self) -> str:
        return f"{self.date}T{self.time}{self.offset}"


Scalar = str | bool | int | float | Timestamp | None

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **dict.fromkeys((".inf", ".Inf", ".INF", "+.inf", "+.Inf", "+.INF"), math.inf),
    **dict.fromkeys(("-.inf", "-.Inf", "-.INF"), -math.inf),
}
_INTEGER = re.compile(
    r"[-+]?(?:(0[0-7]{1,30})|0x[\da-f]{1,20}|0o[0-7]{1,30}|0b[01]{1,64}|0|[1-9]\d{0,19})", re.I | re.A
)
_FLOAT = re.compile(r"[-+]?(?:\.\d+|\d+(?:\.\d*)?)(?:[eE][-+]?\d+)?", re.A)
_CLOCK = r"(\d\d?):(\d\d?):(\d\d?)(\.\d{1,9})?"
_TIME = re.compile(rf"(\d{{4}})-(\d\d?)-(\d\d?)(?:([Tt ]){_CLOCK}(Z|[-+]\d\d:\d\d)?)?", re.A)


def resolve(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    digits = text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if match[1] else 0)
        if -(2**63) <= number < 2**64:
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return _timestamp(text) or text


def _timestamp(text: str) -> Timestamp | None:
    match = _TIME.fullmatch(text)
    if not match or (match[4] in ("T", "t")) != bool(match[9]):
        return None
    year, month, day, hour, minute, second = (int(match[group] or 0) for group in (1, 2, 3, 5, 6, 7))
    with suppress(ValueError):
        date, time = datetime(year, month, day, hour, minute, second).isoformat().split("T")
        return Timestamp(date, time + (match[8] or "").rstrip("0").rstrip("."), match[9] or "Z")
    return None


def as_text(value: Scalar) -> str:
    """What a variable or label with this value holds: `1.10` gives `1.1`, and `True` gives `true`."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value:+}".title()
    shortest = Decimal(repr(value)).normalize()
    if -4 <= shortest.adjusted() < 6:
        return f"{shortest:f}"
    return f"{shortest.scaleb(-shortest.adjusted()):f}e{shortest.adjusted():+03}"


def single_precision(value: float) -> float:
    """The shortest decimal that is the same 32-bit float, which is all that Compose keeps."""
    if not abs(value) < 1e38:
        return value
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((near for near in shorter if struct.pack("f", near) == struct.pack("f", value)), value)


def duration_text(seconds: float) -> str:
    """Such as 500ms, 1m30s or 24h0m0s."""
    if seconds < 0:
        return "-" + duration_text(-seconds)
    nanoseconds = round(Decimal(repr(seconds)) * 10**9)
    for unit, length in (("ns", 1), ("µs", 10**3), ("ms", 10**6)):
        if 0 < nanoseconds < 1000 * length:
            return f"{Decimal(nanoseconds) / length:f}{unit}"
    minutes, nanoseconds = divmod(nanoseconds, 60 * 10**9)
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{Decimal(nanoseconds) / 10**9:f}s"
