"""Values as people type them and as spreadsheets save them. What could mean two things is refused."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from orlop.model.errors import Invalid
from orlop.model.units import parse_duration, parse_size

_LARGEST = 2**52
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I | re.A)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'\u2019_])\d{3}(\1\d{3})*([.,]\d+)?", re.A)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.A)  # 1,200 is 1.2 or 1200.
_FRACTION = re.compile(r"[+-]?(\d+|\d{1,3}[ ,.']\d{3})([.,])\d+ ?[a-z]*", re.I | re.A)
_WITH_UNIT = re.compile(r"(.*\d) ?([a-z]+)", re.I | re.A)
_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.A)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.A)


def decimal_mark(texts: Iterable[str], otherwise: str) -> str:
    """The mark that a file's numbers show it to use. It is empty if they show both."""
    marks = {
        match[2] for text in texts if (match := _FRACTION.fullmatch(text)) if not _is_grouping(text, match[2])
    }
    return otherwise if not marks else marks.pop() if len(marks) == 1 else ""


def _is_grouping(text: str, mark: str) -> bool:
    match = _GROUPED.fullmatch(text.rstrip(" bBkKmMgGtTiIsShHdD"))
    return bool(match and match[1] == mark and not match[3])


def number(text: str, mark: str = ".") -> float:
    """`mark` is the file's decimal mark, or empty where that is not known."""
    plain = text.replace("\u2212", "-")
    if _EITHER.fullmatch(plain):
        if not mark:
            whole, fraction = re.split("[.,]", plain)
            hint = f"Write {whole}{fraction} or, for the fraction, add a fourth decimal."
            raise Invalid(f"{text!r} could be a fraction or a whole number", hint)
        plain = plain if mark in plain else re.sub("[.,]", "", plain)
    elif grouped := _GROUPED.fullmatch(plain):
        plain = plain.replace(grouped[1], "")
    plain = plain.replace(",", ".")
    if not _PLAIN.fullmatch(plain):
        raise Invalid(f"{text[:80]!r} is not a number")
    if not math.isfinite(value := float(plain)) or abs(value) > _LARGEST:
        raise Invalid(f"{text[:80]!r} is too large")
    return value


def amount(text: str, mark: str = ".") -> float:
    if (value := number(text, mark)) < 0:
        raise Invalid(f"{text!r} is negative")
    return value


def whole(text: str, mark: str = ".") -> int:
    if not (value := number(text, mark)).is_integer():
        raise Invalid(f"{text!r} is not a whole number")
    return int(value)


def size(text: str, mark: str = ".") -> float:
    """Bytes."""
    if (match := _WITH_UNIT.fullmatch(text)) and match[2].lower().rstrip("ib") in ("", *"kmgtp"):
        return amount(match[1], mark) * parse_size("1" + match[2].lower().rstrip("ib"))
    if 0 < (value := amount(text, mark)) < 2**20:
        raise Invalid(f"{text!r} has no unit, and is too little to be bytes", f"Write {text}G or {text}M.")
    return value


def seconds(text: str, mark: str = ".") -> float:
    """90, 1m30s or 0:01:30."""
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    if not text[-1:].isalpha():
        return amount(text, mark)
    return parse_duration(text.lower().replace(" ", "").replace("min", "m").replace(mark or ".", "."))


def is_date(text: str) -> bool:
    return bool(_DATE.match(text))


def moment(text: str, mark: str = ".") -> float:
    """Seconds from the start or, for a date, from 1970. A date with no zone is in UTC."""
    try:
        if not is_date(text):
            return seconds(text, mark)
        date = datetime.fromisoformat(text)
    except ValueError as error:
        if not re.search("[/:]|.[.-].*[.-]", text):
            raise
        raise Invalid(f"{text[:80]!r} is not a time", "Write 90, 1m30s or 2025-01-31T12:00:00.") from error
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
