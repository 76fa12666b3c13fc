"""Sizes and durations, read as Compose reads them and written for people."""

import re

from orlop.model.errors import Invalid

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) ?(?:([kmgtp])(?:i?b)?|b)?", re.I | re.A)
_DURATION_PART = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(ns|us|µs|ms|s|m|h|d|w)", re.A)
_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86400,
    "w": 604800,
}


def parse_size(text: str) -> int:
    """Bytes. Units are binary and ignore case, so 1g, 1GB and 1GiB are equal."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise Invalid(f"{text!r} is not a size", "Write it like 512M or 1.5G.")
    power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
    return int((float(match[1]) if "." in match[1] else int(match[1])) * 1024**power)


def parse_duration(text: str) -> float:
    """Seconds. Every part needs its unit, as in 1m30s."""
    if text == "0":
        return 0.0
    if not text or _DURATION_PART.sub("", text):
        raise Invalid(f"{text!r} is not a duration", "Write it with units, like 10s or 1m30s.")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def format_number(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{format_number(round(size, 2))} {unit}"
        size /= 1024
    return f"{format_number(round(size, 2))} TiB"


def format_amount(resource: str, amount: float) -> str:
    return format_size(amount) if resource == "memory" else format_number(amount)


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)}{unit}"
    return f"{format_number(round(seconds, 1 if seconds < 10 else 0))}s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
