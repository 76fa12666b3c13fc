"""A server's own copy of the records. A standby keeps it current, and so has little to read on winning."""

from collections.abc import Sequence

from kazoo.exceptions import NoNodeError

from orlop.store.base import Write
from orlop.store.zookeeper import journal
from orlop.store.zookeeper.session import Session

_LEAST_LOG_BYTES = 2**20
_MOST_LOG_ENTRIES = 2_000  # Far fewer than would make the list of them too long for ZooKeeper's own tools.


class Replica:
    def __init__(self) -> None:
        self.records: dict[str, dict[str, bytes]] = {}
        self.sequence = 0
        self.snapshot_bytes = self._log_bytes = self._log_entries = 0

    @property
    def needs_snapshot(self) -> bool:
        """Once the log is as large as the last one, so that snapshots cost about what the commits did."""
        is_large = self._log_bytes > max(_LEAST_LOG_BYTES, self.snapshot_bytes)
        return is_large or self._log_entries > _MOST_LOG_ENTRIES

    def note_snapshot(self) -> None:
        self._log_bytes = self._log_entries = 0

    def apply(self, sequence: int, writes: Sequence[Write], size: int) -> None:
        for kind, key, value in writes:
            if value is None:
                self.records.get(kind, {}).pop(key, None)
            else:
                self.records.setdefault(kind, {})[key] = value
        self.sequence = sequence
        self._log_bytes += size
        self._log_entries += 1

    def catch_up(self, session: Session, last: int) -> None:
        while self.sequence < last:
            try:
                for entry in journal.read_log(session, self.sequence + 1, last):
                    self.apply(entry.sequence, *journal.writes_of(session, entry))
            except NoNodeError:
                self._load_snapshot(session)

    def _load_snapshot(self, session: Session) -> None:
        tried = self.sequence
        while (entry := journal.read_entry(session, "snapshot")).sequence > tried:
            try:
                writes, size = journal.writes_of(session, entry)
            except NoNodeError:
                tried = entry.sequence  # The leader may have replaced it meanwhile.
                continue
            self.records = {}
            self.apply(entry.sequence, writes, size)
            self.snapshot_bytes = size
            self.note_snapshot()
            return
        raise journal.damaged(session, f"a commit after number {self.sequence} is missing")
