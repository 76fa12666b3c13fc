"""The least-cost set of occupants that clears enough from one node.

This is a covering knapsack, so it is hard in general. Nodes hold few kinds of occupant, though, and branch
and bound over how many of each kind to take settles most at once. A greedy set stands in if the
search runs out of steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

from orlop.placement import devices
from orlop.placement.values import Devices

Price = tuple[float, int]  # The cost, then the number of occupants.

_DIGITS = 9  # Costs are compared rounded, so that the order of a sum cannot decide.


class Item(NamedTuple):
    cost: float
    gains: tuple[int, ...]  # Towards each need.
    gpu: int
    devices: Devices
    partner: int  # Which affinity it satisfies, or -1.


class _State(NamedTuple):
    needs: Sequence[int]
    free: Sequence[int]
    spare: Sequence[int]


class Cover:
    """`spare` is how many replicas of each affinity may go. `gpu` must fit in what `free` becomes."""

    def __init__(
        self, needs: list[int], items: list[Item], spare: list[int], gpu: int, free: Sequence[int]
    ) -> None:
        self._start, self._gpu, self._items = _State(needs, free, spare), gpu, items
        self.steps = 0
        self._members: dict[Item, list[int]] = {}
        for index, item in enumerate(items):
            if item.devices or any(item.gains):
                self._members.setdefault(item, []).append(index)

    def solve(self, ceiling: Price | None, max_steps: int) -> tuple[Price, list[int]] | None:
        """The price and the positions of the best set that costs no more than `ceiling`."""
        kinds = sorted(self._members, key=self._dearness)
        if ceiling and self._bound(self._start, kinds) > ceiling:
            return None
        best = self._greedy(kinds)
        if best is None and not self._start.spare:
            return None
        if best is not None and (ceiling is None or self._price(best) <= ceiling):
            ceiling = self._price(best)
        else:
            best = None
        best = self._search(kinds, best, ceiling, max_steps)
        if best is None:
            return None
        best = self._trimmed(best)
        return self._price(best), best

    def _search(
        self, kinds: list[Item], best: list[int] | None, ceiling: Price | None, max_steps: int
    ) -> list[int] | None:
        stack: list[tuple[int, _State, list[int]]] = [(0, self._start, [])]
        while stack and self.steps < max_steps:
            self.steps += 1
            depth, state, chosen = stack.pop()
            cost, count = self._price(chosen)
            more_cost, more = self._bound(state, kinds[depth:])
            least = (round(cost + more_cost, _DIGITS), count + more)
            if ceiling and (least > ceiling or (least == ceiling and best is not None)):
                continue
            if self._is_clear(state):
                best, ceiling = chosen, (cost, count)
            elif depth < len(kinds) and more_cost < float("inf"):
                stack.append((depth + 1, state, chosen))
                for index in self._members[kinds[depth]]:
                    if not self._helps(state, kinds[depth]):
                        break
                    state, chosen = self._without(state, kinds[depth]), [*chosen, index]
                    stack.append((depth + 1, state, chosen))
        return best

    def _greedy(self, kinds: list[Item]) -> list[int] | None:
        state, chosen = self._start, []
        for kind in kinds:
            for index in self._members[kind]:
                if self._helps(state, kind):
                    state = self._without(state, kind)
                    chosen.append(index)
        return self._trimmed(chosen) if self._is_clear(state) else None

    def _trimmed(self, chosen: list[int]) -> list[int]:
        """Spares each occupant that the others make needless, dearest first."""
        state, kept = self._start, []
        for index in chosen:
            state = self._without(state, self._items[index])
        for index in sorted(chosen, key=lambda index: -self._items[index].cost):
            if self._is_clear(spared := self._without(state, self._items[index], -1)):
                state = spared
            else:
                kept.append(index)
        return kept

    def _bound(self, state: _State, kinds: list[Item]) -> Price:
        """The dearest single need, if occupants could be taken in part."""
        cost, count = 0.0, 0
        for axis, need in enumerate(state.needs):
            if need <= 0:
                continue
            offers = sorted(
                (kind.cost / gain, gain * len(self._members[kind]), gain, kind.cost)
                for kind in kinds
                if (gain := min(kind.gains[axis], need))
            )
            left, paid = need, 0.0
            for rate, supply, _, _ in offers:
                paid += rate * min(supply, left)
                left -= min(supply, left)
            if left:
                return float("inf"), 0
            fewest = -(-need // max(offer[2] for offer in offers))
            cost, count = max(cost, paid, fewest * min(offer[3] for offer in offers)), max(count, fewest)
        return round(cost, _DIGITS), count

    def _dearness(self, item: Item) -> tuple[float, float]:
        worth = sum(min(gain / need, 1) for gain, need in zip(item.gains, self._start.needs, strict=True))
        return item.cost / (worth or 1e-9), -worth

    def _price(self, chosen: list[int]) -> Price:
        return round(sum(self._items[index].cost for index in chosen), _DIGITS), len(chosen)

    def _has_devices(self, state: _State) -> bool:
        return not self._gpu or devices.fits(state.free, self._gpu)

    def _is_clear(self, state: _State) -> bool:
        return all(need <= 0 for need in state.needs) and self._has_devices(state)

    def _helps(self, state: _State, item: Item) -> bool:
        if item.partner >= 0 and not state.spare[item.partner]:
            return False
        if item.devices and not self._has_devices(state):
            return True
        return any(gain and need > 0 for gain, need in zip(item.gains, state.needs, strict=True))

    def _without(self, state: _State, item: Item, sign: int = 1) -> _State:
        return _State(
            [need - sign * gain for need, gain in zip(state.needs, item.gains, strict=True)],
            devices.after(state.free, item.gpu, item.devices, -sign) if item.devices else state.free,
            [spare - sign * (index == item.partner) for index, spare in enumerate(state.spare)],
        )
