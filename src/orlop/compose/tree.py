"""A project's data: plain dicts and lists that remember where each entry was written."""

from collections.abc import Iterator
from typing import Any

from orlop.compose.problems import Place


class Map(dict[str, Any]):
    """Keys that start with an underscore are notes from one stage to a later one, and are never printed."""

    __slots__ = ("damaged", "dropped", "place", "places")

    def __init__(self, place: Place) -> None:
        self.place = place
        self.places: dict[str, Place] = {}
        self.dropped: set[str] = set()  # Keys tagged !reset or !override, which inherit nothing.
        self.damaged = False  # An entry was refused, so what seems to be missing may not be.

    def put(self, key: str, value: object, at: Place) -> None:
        self[key] = value
        self.places[key] = at

    def at(self, key: str) -> Place:
        return self.places.get(key, self.place)

    def map(self, *keys: str) -> "Map":
        """The mapping under these keys, or an empty one."""
        found = self
        for key in keys:
            inner = found.get(key)
            found = Map(found.at(key)) if inner is None else inner
        return found

    def seq(self, key: str) -> "Seq":
        return self.get(key) or Seq()

    def pick(self, keys: str = "", /, **renamed: str) -> dict[str, Any]:
        """Arguments for a spec: those of the keys that are set. `field="key"` gives one another name."""
        picked = {}
        for name, key in ({key: key for key in keys.split()} | renamed).items():
            if (value := self.get(key)) is not None:
                picked[name] = _plain(value)
        return picked

    def clone(self) -> "Map":
        """A copy, one level deep."""
        twin = Map(self.place)
        twin.update(self)
        twin.places, twin.dropped, twin.damaged = dict(self.places), set(self.dropped), self.damaged
        return twin


class Seq(list[Any]):
    __slots__ = ("places",)

    def __init__(self) -> None:
        self.places: list[Place] = []

    def add(self, value: object, at: Place) -> None:
        self.append(value)
        self.places.append(at)

    def placed(self) -> Iterator[tuple[Any, Place]]:
        return zip(self, self.places, strict=True)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    return dict(value) if isinstance(value, dict) else value


def weigh(value: object) -> tuple[int, int]:
    """How many values and characters it holds."""
    values, characters, todo = 0, 0, [value]
    while todo:
        item = todo.pop()
        values += 1
        if isinstance(item, str):
            characters += len(item)
        elif isinstance(item, dict):
            todo += [*item, *item.values()]
        elif isinstance(item, list):
            todo += item
    return values, characters
