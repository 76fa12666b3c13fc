"""What the server asks of a store. Calls block, and come from one thread."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from orlop.model.errors import Invalid, NoLeader, Unavailable

# Raised, with a step in `migrations`, for any change that an older server could not safely ignore.
FORMAT = 1

Write = tuple[str, str, bytes | None]  # Kind, id and value. None deletes.


class NotCommitted(Unavailable):
    """Nothing of the commit was stored."""


class OutcomeUnknown(Unavailable):
    """The commit may or may not have been stored. Only loading again can tell."""


class Deposed(NoLeader):
    """The term is over, so this server may write no more. A commit that met this may have been stored."""


class Damaged(Unavailable):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint or "Restore a backup with `orlop restore`. Tasks keep running.")


class Term(NamedTuple):
    epoch: int
    sequence: int  # Of the last commit.


class Store(Protocol):
    format: int

    @property
    def is_leading(self) -> bool:
        """False once another server may have taken over. It does not block, and any thread may ask."""

    def lead(self) -> Term:
        """Begins a new epoch, which fences out every earlier leader."""

    def load(self, kind: str) -> Iterable[bytes]:
        """The values of one kind, in the order of their ids."""

    def dump(self) -> list[Write]:
        """Every record, of whatever kind."""

    def commit(self, term: Term, writes: Sequence[Write]) -> None:
        """Stores all of the writes durably, or none. `term.sequence` is this commit's."""

    def convert(self, term: Term, writes: Sequence[Write], to_format: int) -> None:
        """A commit that also changes the format."""

    def close(self) -> None: ...


def check_format(found: int, what: str) -> None:
    if found > FORMAT:
        raise Invalid(
            f"{what} has format {found}, and this version of Orlop reads up to {FORMAT}",
            "Upgrade Orlop. Nothing was changed.",
        )
