"""One decision: where the replicas of one request go."""

import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from orlop.placement import contest, devices, room, rules
from orlop.placement.domains import domains_for, replicas_by_domain
from orlop.placement.explanation import Explanation
from orlop.placement.ledger import Ledger
from orlop.placement.packer import Packer
from orlop.placement.rankings import ByLoad, ByTasks, Entry, Ranking, Spread
from orlop.placement.reasons import Round, reasons
from orlop.placement.refusal import Refusal
from orlop.placement.request import Request
from orlop.placement.result import Placement
from orlop.placement.table import NodeTable
from orlop.placement.values import GPU, Devices, Ints, Mask

_ONLY = "the only node that fits"


class Decision:
    """Goes through the nodes in tiers, each tried only once those before it are full: the target, the
    ordinary nodes, the avoided ones, and then all three again under the waiver.

    A later tier, and the explanation of what is left over, must see the replicas placed so far. Those are
    entered in the ledger for the time being and taken out again before `make` returns.
    """

    def __init__(self, table: NodeTable, ledger: Ledger, packer: Packer, request: Request) -> None:
        self._table, self._ledger, self._packer, self._request = table, ledger, packer, request
        self._domains = domains_for(table, request)
        self._rounds: list[Round] = []
        self._names: list[str] = []
        self._entered = 0
        self.rows: list[int] = []
        self.devices: list[Devices] = []

    def make(self) -> Placement:
        request, notes = self._request, self._domains.notes
        listed = rules.listed_rows(self._table, request)
        explain: Callable[[], Explanation]
        try:
            self._fill_tiers(listed, ())
            if request.waive and (with_room := len(self.rows)) < request.count:
                self._enter()
                self._fill_tiers(listed, request.waive)
                if over := len(self.rows) - with_room:
                    notes += (
                        f"{over:,} placed past the limit on {', '.join(request.waive)}, which is waived",
                    )
            placed = len(self.rows)
            if placed == request.count:
                explain = partial(Explanation, request.name, placed, notes=notes)
            else:
                self._enter()
                refusal = Refusal(self._table, self._ledger, request, listed)
                explain = _constant(refusal.explain(placed, request.count - placed, notes))
        finally:
            if self._entered:
                self._ledger.remove(request, self.rows[: self._entered], self.devices[: self._entered], False)
        return Placement(
            self._names, self.devices, request.count - placed, partial(reasons, self._rounds), explain
        )

    def _enter(self) -> None:
        if self._entered < len(self.rows):
            self._ledger.add(self._request, self.rows[self._entered :], self.devices[self._entered :], False)
            self._entered = len(self.rows)

    def _fill_tiers(self, listed: Ints | None, waived: Collection[str]) -> None:
        request = self._request
        rows = room.fitting(self._ledger, request, self._allowed(listed, waived), listed, waived)
        waiver = f"; no node had room, so the limit on {', '.join(waived)} was waived" if waived else ""
        for tier, alone, remark in (
            self._tiers(rows) if request.target or request.avoid else [(rows, _ONLY, "")]
        ):
            if len(tier) and len(self.rows) < request.count:
                self._enter()
                ranking = self._ranking(waived)
                record = self._hold_contest(tier, ranking, waived)
                self._rounds.append((record, ranking.why, alone, remark + waiver))

    def _allowed(self, listed: Ints | None, waived: Collection[str]) -> Mask:
        request = self._request
        standing = rules.standing(self._table, request)
        if request.strategy != "pack" or request.count != 1:
            return standing.open
        if waived or listed is not None or request.target or request.avoid or self._domains.levels:
            return standing.open  # Each of these tells empty nodes of one size apart.
        return self._packer.contenders(standing)

    def _tiers(self, rows: Ints) -> Iterator[tuple[Ints, str, str]]:
        """Each with the reason of a winner that has no rival, and a remark for every reason."""
        request, remark = self._request, ""
        if request.target:
            on_target = np.isin(rows, rules.target_rows(self._table, request.target))
            yield rows[on_target], "the target node", ""
            rows, remark = rows[~on_target], f"; the target {request.target} could not take it"
        if request.avoid:
            avoided = np.isin(rows, self._table.rows_of(request.avoid))
            yield rows[~avoided], f"{_ONLY} and is not avoided" if avoided.any() else _ONLY, remark
            rows, remark = rows[avoided], f"{remark}; only avoided nodes had room"
        yield rows, _ONLY, remark

    def _ranking(self, waived: Collection[str]) -> Ranking:
        ledger, request = self._ledger, self._request
        match request.strategy:
            # With no limit to stop them, the two that pack would heap all the excess on one node.
            case "pack" if not waived:
                return self._packer.ranking(request)
            case "most-tasks" if not waived:
                return ByTasks(ledger, -1, self._scan_start())
            case "least-loaded":
                return ByLoad(ledger, request)
            case "fewest-tasks":
                return ByTasks(ledger, 1, self._scan_start())
        return Spread(ledger, ledger.own(request.name))

    def _scan_start(self) -> int:
        """Were it always the first node, that one would win every tie among short-lived requests. Were it
        the node last chosen, a dry run would change the next decision. So each name has its own start."""
        request, rows = self._request, self._table.rows
        return rows.get(request.scan_from, zlib.crc32(request.name.encode(errors="replace")) % len(rows))

    def _hold_contest(self, rows: Ints, ranking: Ranking, waived: Collection[str]) -> contest.Record:
        request, levels = self._request, self._domains.levels
        count = min(request.count - len(self.rows), 2**40)
        tallies: list[Ints] = []
        if levels:
            own = self._ledger.own(request.name)
            tallies = replicas_by_domain(levels, own, rules.usable(self._table, request))
        field = rows, ranking.keys(rows), self._table.names, levels, tallies
        gpu = request.amounts.get(GPU, 0)
        if count == 1:
            record = contest.pick_one(field)
            _, _, row, _, name = record.trail[len(levels)]
            self.rows.append(row)
            self._names.append(name)
            self.devices.append(ranking.take_devices(row, self._ledger.devices.free[row], gpu) if gpu else ())
            return record
        capacity = partial(room.capacity, self._ledger, request, most=count, waived=waived)
        advance = self._with_devices(ranking, gpu, GPU in waived) if gpu else ranking.next
        record = contest.pick_many(field, count, capacity, advance)
        winners = record.winners
        self.rows += [entry[2] for entry in winners]
        self._names += [entry[4] for entry in winners]
        self.devices += [()] * (len(self.rows) - len(self.devices))
        return record

    def _with_devices(self, ranking: Ranking, gpu: int, waived: bool) -> contest.Advance:
        """Picks each winner's devices as it wins, and retires a node whose devices are full."""
        changed: dict[int, list[int]] = {}

        def advance(entry: Entry) -> Entry:
            row = entry[2]
            free = changed.get(row, self._ledger.devices.free[row])
            self.devices.append(ranking.take_devices(row, free, gpu))
            changed[row] = free = devices.after(free, gpu, self.devices[-1])
            if waived or devices.fits(free, gpu):
                return ranking.next(entry)
            return (*entry[:3], 0, entry[4])

        return advance


def _constant(explanation: Explanation) -> Callable[[], Explanation]:
    return lambda: explanation
