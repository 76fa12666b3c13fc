from collections.abc import Collection
from typing import Generic, TypeVar

from orlop.model.records import Record

R = TypeVar("R", bound=Record)


class Index(Generic[R]):
    """Records grouped by a key, in the order of their arrival. A record with an empty key is left out."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, R]] = {}

    def __getitem__(self, key: str) -> Collection[R]:
        """A live view: copy it before changing the state in a loop over it."""
        group = self._groups.get(key)
        return group.values() if group else ()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def all(self) -> list[R]:
        return [record for group in self._groups.values() for record in group.values()]

    def update(self, record_id: str, old_key: str | None, new_key: str | None, record: R | None) -> None:
        if old_key and old_key != new_key:
            group = self._groups[old_key]
            del group[record_id]
            if not group:
                del self._groups[old_key]
        if new_key and record is not None:
            try:
                self._groups[new_key][record_id] = record
            except KeyError:
                self._groups[new_key] = {record_id: record}
