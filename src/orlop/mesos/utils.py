"""How Mesos writes bytes and durations."""

import base64
import re
from typing import Any

Message = dict[str, Any]

DAY = 86_400

_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 1e-3,
    "secs": 1,
    "mins": 60,
    "hrs": 3600,
    "days": DAY,
    "weeks": 7 * DAY,
}
_DURATION = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]+)\s*")


def encode_data(data: bytes) -> str:
    """Bytes, as the text that a message's `data` field holds."""
    return base64.b64encode(data).decode()


def decode_data(data: str | bytes) -> bytes:
    return base64.b64decode(data)


def parse_duration(s: str) -> float:
    """Seconds, from such as `5secs` or `1.5mins`."""
    match = _DURATION.fullmatch(s)
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"{s!r} is not a duration: give a number and one of {', '.join(_SECONDS)}")
    return float(match[1]) * _SECONDS[match[2]]
