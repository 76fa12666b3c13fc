"""GPUs. An amount under one is a share of one device; any other is whole devices of one node."""

from collections.abc import Sequence

import numpy as np

from orlop.placement.values import UNIT, Devices, Ints, grown


def split(gpu: int) -> tuple[int, int]:
    """How many devices an amount takes, and how much of each."""
    return (1, gpu) if gpu < UNIT else (gpu // UNIT, UNIT)


def fits(free: Sequence[int], gpu: int) -> bool:
    count, each = split(gpu)
    return sum(left >= each for left in free) >= count


def pick(free: Sequence[int], gpu: int) -> Devices:
    """A share goes to the fullest device that has room, which keeps others whole. Whole devices, and a
    share that fits nowhere, go to the emptiest."""
    count, each = split(gpu)
    if each < UNIT and (roomy := [left for left in free if left >= each]):
        return (free.index(min(roomy)),)
    return tuple(sorted(sorted(range(len(free)), key=free.__getitem__, reverse=True)[:count]))


def after(free: Sequence[int], gpu: int, devices: Devices, sign: int = 1) -> list[int]:
    """What is free once a replica has taken these devices or, with a sign of -1, given them back."""
    each = split(gpu)[1] * sign
    return [left - each if index in devices else left for index, left in enumerate(free)]


class DeviceLedger:
    """Who holds which device, with two summaries for each row that tell whether an amount fits."""

    def __init__(self) -> None:
        self.free: list[list[int]] = []  # A row's list is replaced, never changed, so it may be kept.
        self.largest: Ints = np.zeros(0, np.int64)  # The most that is free on one device.
        self.whole: Ints = np.zeros(0, np.int64)  # Devices with room for a whole one.
        self.count: Ints = np.zeros(0, np.int64)
        self._held: dict[int, dict[tuple[str, int], list[Devices]]] = {}

    def grow(self, size: int) -> None:
        self.free.extend([] for _ in range(size - len(self.free)))
        self.largest = grown(self.largest, size)
        self.whole = grown(self.whole, size)
        self.count = grown(self.count, size)

    def set_limits(self, row: int, limits: Sequence[int]) -> None:
        free = list(limits)
        for (_, gpu), replicas in self._held.get(row, {}).items():
            for devices in replicas:
                free = after(free, gpu, devices)
        self.count[row] = len(free)
        self._set(row, free)

    def held(self, row: int, name: str, gpu: int) -> list[Devices]:
        return self._held.get(row, {}).get((name, gpu), [])

    def add(self, row: int, name: str, gpu: int, devices: Devices) -> None:
        devices = devices or pick(self.free[row], gpu)
        self._held.setdefault(row, {}).setdefault((name, gpu), []).append(devices)
        self._set(row, after(self.free[row], gpu, devices))

    def remove(self, row: int, name: str, gpu: int, devices: Devices) -> None:
        held = self._held[row]
        replicas = held[name, gpu]
        devices = replicas.pop(replicas.index(devices) if devices else -1)
        if not replicas:
            del held[name, gpu]
        if not held:
            del self._held[row]
        self._set(row, after(self.free[row], gpu, devices, -1))

    def _set(self, row: int, free: list[int]) -> None:
        self.free[row] = free
        self.largest[row] = max(free, default=0)
        self.whole[row] = len([left for left in free if left >= UNIT])
