"""What the server asks of a store. Calls block, and come from one thread."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from orlop.model.errors import Unavailable

FORMAT = 1

Write = tuple[str, str, bytes | None]  # Kind, id and value. None deletes.


class NotCommitted(Unavailable):
    """Nothing of the commit was stored."""


class OutcomeUnknown(Unavailable):
    """The commit may or may not have been stored. Only loading again can tell."""


class Deposed(Unavailable):
    """Another server has led since, so this one may write no more."""


class Term(NamedTuple):
    epoch: int
    sequence: int  # Of the last commit.


class Store(Protocol):
    def lead(self) -> Term:
        """Begins a new epoch, which fences out every earlier leader."""

    def load(self, kind: str) -> Iterable[bytes]:
        """The values of one kind, in the order of their ids."""

    def commit(self, term: Term, writes: Sequence[Write]) -> None:
        """Stores all of the writes durably, or none. `term.sequence` is this commit's."""

    def close(self) -> None: ...
