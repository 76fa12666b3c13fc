"""The framing of an event stream: a record's length in bytes, in decimal, a line feed, and the record."""

from collections.abc import Iterator

MAX_RECORD_BYTES = 64 * 2**20
_MOST_DIGITS = 20


class FramingError(ValueError):
    """Where the next record begins is no longer known, so the stream is of no more use."""


def frame(record: bytes) -> bytes:
    return b"%d\n%b" % (len(record), record)


class Decoder:
    def __init__(self, max_record_bytes: int = MAX_RECORD_BYTES) -> None:
        self._max_record_bytes = max_record_bytes
        self._buffer = bytearray()
        self._length = 0  # Of the record that is being gathered, or 0 between records.

    @property
    def is_within_record(self) -> bool:
        return bool(self._buffer or self._length)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The records that `data` completes. Those before a fault in the framing come out ahead of it."""
        self._buffer += data
        return self._records()

    def _records(self) -> Iterator[bytes]:
        while (length := self._length or self._take_length()) and len(self._buffer) >= length:
            record, self._length = bytes(self._buffer[:length]), 0
            del self._buffer[:length]
            yield record

    def _take_length(self) -> int:
        digits, line_feed, _ = self._buffer[: _MOST_DIGITS + 1].partition(b"\n")
        if not (digits or line_feed):
            return 0
        if not digits.isdigit() or len(digits) > _MOST_DIGITS:
            raise FramingError(f"a record's length was expected, and {bytes(digits)!r} came")
        if not line_feed:
            return 0
        if not 0 < int(digits) <= self._max_record_bytes:
            raise FramingError(f"a record has {int(digits):,} bytes, not 1 to {self._max_record_bytes:,}")
        del self._buffer[: len(digits) + 1]
        self._length = int(digits)
        return self._length
