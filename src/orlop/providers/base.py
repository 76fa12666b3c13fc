"""What an autoscaler asks of a provider."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from orlop.model.machines import Machine, Order
from orlop.model.scaling import MachineSpec
from orlop.model.settings_file import Document

T = TypeVar("T")


@dataclass(frozen=True)
class Account:
    """Whose machines these are. A provider sees and releases those of no other account."""

    owner: str  # The cluster's id.
    pool: str
    directory: Path  # For the provider's own files. It may not exist yet, and another server has another.


class Provider(ABC):
    """Calls may overlap, and any may be cut short by a crash and made again. None may block the loop."""

    def __init__(self, settings: Mapping[str, Any], account: Account) -> None:
        """Does no I/O. Each single value in `settings` is text."""
        self.settings, self.account = settings, account

    @abstractmethod
    def check(self, kind: MachineSpec | None) -> None:
        """Raises `Invalid` if the settings will not do for this type, or for orders with none. No I/O."""

    @abstractmethod
    async def buy(self, order: Order) -> list[Machine]:
        """Starts the machines and does not wait for them to join. A repeated key gets the same ones.

        `SoldOut` and `Refused` promise that nothing was bought. After any other error something may have
        been: repeat the order, or look for its key in `machines`.
        """

    @abstractmethod
    async def release(self, names: Sequence[str]) -> list[str]:
        """Destroys machines. Returns those of `names` that are now surely gone, even if they were before."""

    @abstractmethod
    async def machines(self) -> list[Machine]:
        """All that were bought and are not gone, joined or not. If it cannot tell, it raises."""

    async def report_missing(self, name: str) -> None:  # noqa: B027 (optional)
        """Hears that a machine did not join in time, before it is released."""

    def _read(self, shape: type[T], kind: MachineSpec | None = None) -> T:
        """The pool's settings with the type's over them, as a record."""
        given = {**self.settings, **(kind.settings if kind else {})}
        return Document(given).convert(given, shape, "settings")
