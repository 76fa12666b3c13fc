"""Which replicas to remove: the ranking of placement, in reverse."""

from collections.abc import Mapping

import numpy as np

from orlop.model.errors import Invalid
from orlop.model.units import plural
from orlop.placement import contest, rules, values
from orlop.placement.domains import domains_for, replicas_by_domain
from orlop.placement.ledger import Ledger
from orlop.placement.rankings import ByLoad, ByTasks, Ranking, Spread
from orlop.placement.request import Request
from orlop.placement.table import NodeTable
from orlop.placement.values import Ints


def victims(
    table: NodeTable, ledger: Ledger, request: Request, count: int, among: Mapping[str, int] | None
) -> list[str]:
    own = ledger.own(request.name).copy()
    allowed = own.copy() if among is None else _allowed(table, ledger, request, among)
    if values.whole_number("count", count) > (most := int(allowed.sum())):
        raise Invalid(f"cannot remove {plural(count, 'replica')} of {request.name}: there are only {most:,}")
    taken: list[int] = []
    for tier in _tiers(table, request, np.flatnonzero(allowed)):
        if len(tier) and len(taken) < count:
            more = _take(table, ledger, request, tier, own, allowed, count - len(taken))
            np.subtract.at(own, more, 1)
            taken += more
    return [table.names[row] for row in taken]


def _allowed(table: NodeTable, ledger: Ledger, request: Request, among: Mapping[str, int]) -> Ints:
    allowed = np.zeros(len(table), np.int64)
    for name, most in among.items():
        values.whole_number(f"the number to take from {name}", most)
        if (row := table.rows.get(name)) is not None:
            allowed[row] = min(most, ledger.replicas(request.name, row))
    return allowed


def _tiers(table: NodeTable, request: Request, rows: Ints) -> list[Ints]:
    """Stranded, avoided, ordinary and target nodes. Stranded ones would not be given the replica now."""
    tier = np.full(len(rows), 2)
    if request.avoid:
        tier[np.isin(rows, table.rows_of(request.avoid))] = 1
    if request.target:
        tier[np.isin(rows, rules.target_rows(table, request.target))] = 3
    tier[~rules.standing(table, request).open[rows]] = 0
    if (listed := rules.listed_rows(table, request)) is not None:
        tier[~np.isin(rows, listed)] = 0
    return [rows[tier == number] for number in range(4)]


def _take(
    table: NodeTable, ledger: Ledger, request: Request, rows: Ints, own: Ints, allowed: Ints, count: int
) -> list[int]:
    # Absent nodes lie in no domain, and replicas on unusable ones count towards none.
    usable = rules.usable(table, request)
    levels = domains_for(table, request).levels if usable[rows].all() else ()
    tallies = [-tally for tally in replicas_by_domain(levels, own, usable)]
    ranking = _reversed(ledger, request, own)
    field = rows, ranking.keys(rows), table.names, levels, tallies
    record = contest.pick_many(field, count, allowed.take, ranking.next)
    return [entry[2] for entry in record.winners]


def _reversed(ledger: Ledger, request: Request, own: Ints) -> Ranking:
    match request.strategy:
        case "least-loaded":
            return ByLoad(ledger, request, -1, removing=True)
        case "pack":  # The emptiest node first, so that it may be given back.
            return ByLoad(ledger, request, 1, removing=True)
        case "fewest-tasks":
            return ByTasks(ledger, 1, 0, removing=True)
        case "most-tasks":
            return ByTasks(ledger, -1, 0, removing=True)
    return Spread(ledger, own, -1)
