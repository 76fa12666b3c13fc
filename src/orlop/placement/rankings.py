"""How each strategy orders the nodes of a domain, to add a replica or to remove one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orlop.placement import devices
from orlop.placement.ledger import Ledger
from orlop.placement.request import Request
from orlop.placement.values import Devices, Ints

# A node in the running: two keys, then its row, which breaks ties, how many more replicas it can take, and
# its name. The lowest wins. Plain tuples, because heaps compare those in C.
Entry = tuple[Any, Any, int, int, str]
Keys = tuple[NDArray[Any], NDArray[Any]]


class Ranking(ABC):
    """Made for one decision. A node's keys may change only when that node takes or gives up a replica."""

    @abstractmethod
    def keys(self, rows: Ints) -> Keys: ...

    @abstractmethod
    def next(self, entry: Entry) -> Entry:
        """The node's entry once it has won."""

    @abstractmethod
    def why(self, winner: Entry, rival: Entry) -> str:
        """What set the two apart. It is called later, so it must not read the cluster."""

    def take_devices(self, row: int, free: Sequence[int], gpu: int) -> Devices:
        """The devices of a replica that has just won this row. Called before `next`."""
        return devices.pick(free, gpu)


class Spread(Ranking):
    """The fewest replicas of this name, then the fewest tasks. A sign of -1 ranks for removal."""

    def __init__(self, ledger: Ledger, own: Ints, sign: int = 1) -> None:
        self._ledger, self._own, self._sign = ledger, own, sign

    def keys(self, rows: Ints) -> Keys:
        own, tasks = self._own[rows], self._ledger.tasks[rows]
        return (own, tasks) if self._sign > 0 else (-own, -tasks)

    def next(self, entry: Entry) -> Entry:
        own, tasks, row, room, name = entry
        return own + 1, tasks + 1, row, room - 1, name

    def why(self, winner: Entry, rival: Entry) -> str:
        if winner[0] != rival[0]:
            return f"fewest replicas: {winner[0]} against {rival[0]} on {rival[4]}"
        if winner[1] != rival[1]:
            return f"fewest tasks: {winner[1]} against {rival[1]} on {rival[4]}, replicas tied at {winner[0]}"
        return f"first in order: tied with {rival[4]} on replicas ({winner[0]}) and tasks ({winner[1]})"


class ByTasks(Ranking):
    """The fewest tasks or, with a sign of -1, the most. Ties go to the first met in a circular scan."""

    def __init__(self, ledger: Ledger, sign: int, scan_from: int, removing: bool = False) -> None:
        self._ledger, self._scan_from, self._step = ledger, scan_from, sign
        self._sign = -sign if removing else sign

    def keys(self, rows: Ints) -> Keys:
        return self._sign * self._ledger.tasks[rows], (rows - self._scan_from) % self._ledger.size

    def next(self, entry: Entry) -> Entry:
        tasks, turn, row, room, name = entry
        return tasks + self._step, turn, row, room - 1, name

    def why(self, winner: Entry, rival: Entry) -> str:
        if winner[0] == rival[0]:
            return f"next in turn: tied with {rival[4]} on tasks ({abs(winner[0])})"
        extreme = "most" if winner[0] < 0 else "fewest"
        return f"{extreme} tasks: {abs(winner[0])} against {abs(rival[0])} on {rival[4]}"


class ByLoad(Ranking):
    """The lowest load, then the fewest tasks; with a sign of -1, the highest. A node's load is the fraction
    in use of the fullest resource requested, counting the new replica."""

    def __init__(self, ledger: Ledger, request: Request, sign: int = 1, removing: bool = False) -> None:
        self._ledger, self._sign = ledger, sign
        self._asked = [(ledger.resource(name), amount) for name, amount in request.amounts.items()]
        self._ahead, self._step = (0, -1) if removing else (1, 1)

    def keys(self, rows: Ints) -> Keys:
        load = np.zeros(len(rows))
        for resource, amount in self._asked:
            limit = resource.limit[rows]
            used = (limit - resource.free[rows]).astype(float) + float(self._ahead * amount)
            np.maximum(load, used / np.maximum(limit, 1).astype(float), out=load)
        return self._sign * load, self._sign * self._ledger.tasks[rows]

    def next(self, entry: Entry) -> Entry:
        _, signed_tasks, row, room, name = entry
        tasks = self._sign * signed_tasks + self._step
        extra = tasks - self._ledger.tasks.item(row) + self._ahead
        load = 0.0
        for resource, amount in self._asked:
            limit = resource.limit.item(row)
            load = max(load, float(limit - resource.free.item(row) + extra * amount) / max(limit, 1))
        return self._sign * load, self._sign * tasks, row, room - 1, name

    def why(self, winner: Entry, rival: Entry) -> str:
        if winner[0] != rival[0]:
            ours, theirs = percentages(winner[0], rival[0])
            return f"lowest load: {ours} against {theirs} on {rival[4]}"
        load = f"{winner[0]:.1%}"
        if winner[1] != rival[1]:
            return f"fewest tasks: {winner[1]} against {rival[1]} on {rival[4]}, load tied at {load}"
        return f"first in order: tied with {rival[4]} on load ({load}) and tasks ({winner[1]})"


def percentages(one: float, other: float) -> tuple[str, str]:
    """With enough digits to tell them apart, within reason."""
    for digits in (1, 3, 6):
        texts = f"{one:.{digits}%}", f"{other:.{digits}%}"
        if texts[0] != texts[1]:
            break
    return texts
