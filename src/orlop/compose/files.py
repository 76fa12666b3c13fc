"""Reading the user's files, whichever editor saved them."""

import codecs
import os
import sys
from pathlib import Path

from orlop.model.errors import Invalid
from orlop.model.limits import MAX_FILE_BYTES
from orlop.model.units import format_size

STDIN = Path("-")

# The mark of UTF-32 begins with that of UTF-16, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def absolute(path: str | Path, directory: Path, home: str = "") -> str:
    """Like Compose, it follows no link, and leaves an absolute path exactly as written."""
    text = str(path)
    if text.startswith("~") and home:
        return os.path.normpath(f"{home}/{text[1:]}")
    return text if os.path.isabs(text) else os.path.normpath(directory / text)


def shown(path: Path) -> str:
    """A path for messages: short where it lies under the current folder."""
    if path == STDIN:
        return "<stdin>"
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path == STDIN:
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with path.open("rb") as file:
                data = file.read(limit + 1)
    except FileNotFoundError:
        raise Invalid(f"{shown(path)} does not exist") from None
    except OSError as error:
        raise Invalid(f"cannot read {shown(path)}: {error.strerror}") from error
    except ValueError as error:
        raise Invalid(f"{shown(path)!r} is not a file name") from error
    if len(data) > limit:
        raise Invalid(f"{shown(path)} is larger than the limit of {format_size(limit)}")
    return data


def read_text(path: Path, *, lenient: bool = False) -> str:
    """With `lenient`, bytes that are not UTF-8 are left for `valid_text` to refuse where they matter."""
    data = read_bytes(path, MAX_FILE_BYTES)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape" if lenient else "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"line {line} of {shown(path)} is not valid {encoding.upper()}"
        raise Invalid(message, "Save the file as UTF-8.") from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n")
    return text if "\n" in text else text.replace("\r", "\n")


def valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Invalid("the value is not valid UTF-8", "Check the encoding of its file or variable.") from None
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, the zero half of an ASCII first character gives UTF-16 away.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8")
