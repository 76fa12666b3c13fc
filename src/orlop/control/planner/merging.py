"""Moving work onto fewer nodes, or onto a cheaper one.

Nothing flaps, because a step is taken only in a calm pool, leaves every bound met so that nothing is bought
back, and lowers the price of the pool.
"""

from collections.abc import Collection

from orlop.control.planner import buying, node_rules
from orlop.control.planner.groups import Berth, Stock, offered
from orlop.control.planner.offers import Offer
from orlop.control.planner.picture import Move, Phase, Release, Work, total_of
from orlop.control.planner.shrinking import SWAP_TIME_S, why_needed
from orlop.control.planner.trial import Trial
from orlop.model.units import format_duration, format_number
from orlop.placement import Request
from orlop.placement.values import UNIT

_MOST_FAILURES = 10  # The emptiest nodes are tried first, so after these the rest have little hope.
_MOST_SWAPPED = 4  # Nodes that one new one may replace.
_SHARE_AT_ONCE = 0.1
_GRAIN_S = 30
_FITS = "its work fits on other nodes"

Moving = tuple[Berth, Work]


def consolidate(trial: Trial) -> None:
    for stock in trial.stocks.values():
        _finish_swaps(trial, stock)
        candidates = [berth for berth in stock.berths if _may_be_emptied(berth)]
        if not candidates:
            continue
        if why := _why_not_now(trial, stock):
            for berth in candidates:
                _explain(trial, berth, why)
            continue
        settled = [berth for berth in candidates if _has_settled(trial, berth)]
        if not _merge(trial, stock, [berth for berth in settled if berth.member.own_work]) and stock.kinds:
            _swap(trial, stock, settled)


def _may_be_emptied(berth: Berth) -> bool:
    return berth.phase is Phase.READY and not (berth.member.hindrance or berth.added)


def _explain(trial: Trial, berth: Berth, why: str) -> None:
    if berth.member.own_work:
        trial.decision.staying[berth.name] += f", and {why}"


def _why_not_now(trial: Trial, stock: Stock) -> str:
    scaling = stock.scaling
    if not scaling.consolidate:
        return "consolidate is off"
    if any(buy.pool == stock.name for buy in trial.decision.buy) or stock.nodes[Phase.COMING]:
        return "no work is moved while the pool grows"
    if any(berth.phase is Phase.LEAVING and berth.member.own_work for berth in stock.berths):
        return "no work is moved while other nodes are being emptied"
    if not trial.has_passed(max(berth.member.joined_at for berth in stock.berths) + scaling.settle_time_s):
        return f"no work is moved for {format_duration(scaling.settle_time_s)} after a node has joined"
    return ""


def _has_settled(trial: Trial, berth: Berth) -> bool:
    assert berth.group
    member, rules = berth.member, berth.group.rules
    if trial.has_passed(
        max(member.filled_at + rules.settle_time_s, member.freed_at + rules.idle_time_s), _GRAIN_S
    ):
        return True
    _explain(trial, berth, "its work has changed too lately to be moved")
    return False


def _fullness(berth: Berth) -> float:
    load = berth.member.load
    shares = (load.get(name, 0) / amount for name, amount in offered(berth.node).items() if amount)
    return max(shares, default=0)


def _merge(trial: Trial, stock: Stock, candidates: list[Berth]) -> bool:
    kept, failures = node_rules.nodes_kept(stock), 0
    left = most = max(1, int(len(stock.berths) * _SHARE_AT_ONCE))
    receivers = _receivers(trial)
    for berth in sorted(candidates, key=lambda berth: (_fullness(berth), -stock.in_zone[berth.zone])):
        if berth.added:
            continue  # It has just been given the work of another.
        if failures >= _MOST_FAILURES or not left:
            _explain(trial, berth, "emptier nodes are tried first")
            continue
        mark = trial.mark
        moves, stranded = _evacuate(trial, [berth], receivers, all_or_none=True)
        if why := _why_not_gone(trial, [berth], moves, stranded, kept):
            trial.undo(mark)
            _explain(trial, berth, why)
            failures += 1
        else:
            _release(trial, berth, moves, _FITS)
            left -= 1
    return left < most


def _receivers(trial: Trial) -> list[str] | None:
    """Not nodes that will soon go for being idle: that would move work and save nothing. None is all."""
    idle = {
        name
        for name, berth in trial.berths.items()
        if berth.phase is Phase.COMING
        or (
            berth.group
            and _may_be_emptied(berth)
            and not berth.member.own_work
            and trial.now <= berth.member.freed_at + berth.group.rules.idle_time_s
        )
    }
    return [name for name in trial.berths if name not in idle] if idle else None


def _evacuate(
    trial: Trial, berths: list[Berth], among: Collection[str] | None, *, all_or_none: bool = False
) -> tuple[list[Move], list[Moving]]:
    """The largest work goes first, and work that must be near other work last."""
    for berth in berths:
        trial.set_phase(berth, Phase.LEAVING)

    def order(moving: Moving) -> tuple[bool, float]:
        limits, request = moving[0].node.limits, moving[1].request
        shares = (amount / limits[name] for name, amount in request.amounts.items() if limits.get(name))
        return bool(request.affinity), -max(shares, default=0)

    return _rehouse(
        trial,
        sorted(((b, work) for b in berths for work in b.member.own_work), key=order),
        among,
        all_or_none=all_or_none,
    )


def _rehouse(
    trial: Trial, moving: list[Moving], among: Collection[str] | None, *, all_or_none: bool = False
) -> tuple[list[Move], list[Moving]]:
    alike: dict[tuple[Berth, Request], list[Work]] = {}
    for source, work in moving:
        alike.setdefault((source, work.request), []).append(work)
    moves: list[Move] = []
    stranded: list[Moving] = []
    for (source, request), group in alike.items():
        seats = trial.place(
            group[0].choices or (request,), len(group), _allowed(trial, source, request, among)
        )
        moves += [Move(each.id, source.name, seat.name) for each, seat in zip(group, seats, strict=False)]
        stranded += [(source, each) for each in group[len(seats) :]]
        if stranded and all_or_none:
            break
    return moves, stranded


def _allowed(
    trial: Trial, source: Berth, request: Request, among: Collection[str] | None
) -> Collection[str] | None:
    """A spread that was asked for by name is not given up to save money."""
    if not request.spread or len(trial.replicas[request.name]) < 2:
        return among
    key, names = request.spread[0], trial.berths if among is None else among
    return [name for name in names if trial.berths[name].node.labels.get(key) == source.node.labels.get(key)]


def _why_not_gone(
    trial: Trial, berths: list[Berth], moves: list[Move], stranded: list[Moving], kept: tuple[int, str]
) -> str:
    if stranded:
        return f"{stranded[0][1].request.name} fits nowhere else"
    own = [berth.group for berth in berths]
    for group in dict.fromkeys([*own, *(trial.berths[move.target].group for move in moves)]):
        if group and (why := why_needed(group, kept if group in own else (0, ""))):
            return why
    return ""


def _release(trial: Trial, berth: Berth, moves: list[Move], reason: str) -> None:
    trial.decision.staying.pop(berth.name, None)
    trial.decision.release.append(
        Release(berth.name, reason, tuple(m for m in moves if m.source == berth.name))
    )


def _swap(trial: Trial, stock: Stock, candidates: list[Berth]) -> None:
    """Tries the node that wastes the most money, then the two that do, and so on."""
    wasteful = sorted(candidates, key=lambda berth: -berth.price * (1 - _fullness(berth)))[:_MOST_SWAPPED]
    kept, receivers = node_rules.nodes_kept(stock), _receivers(trial)
    offers = [offer for offer in trial.offers if offer.group.stock is stock and not offer.blank.fault]
    for count in range(1, len(wasteful) + 1):
        old = wasteful[:count]
        price = sum(berth.price for berth in old)
        cheaper = [
            o
            for o in offers
            if o.node.price < price and o.node.price <= price * (1 - stock.scaling.min_saving)
        ]
        cheaper = [offer for offer in cheaper if offer.allowance()[0] != 0]
        if not cheaper:
            continue
        mark = trial.mark
        moves, stranded = _evacuate(trial, old, receivers)
        if not _why_not_gone(trial, old, moves, stranded, kept):
            for berth in old:
                _release(trial, berth, moves, _FITS)
            return
        for offer in sorted(cheaper, key=lambda o: (o.node.price, len(o.given), stock.in_zone[o.zone])):
            if _try_instead(trial, offer, old, moves, stranded, kept):
                return
        trial.undo(mark)


def _try_instead(
    trial: Trial,
    offer: Offer,
    old: list[Berth],
    moves: list[Move],
    stranded: list[Moving],
    kept: tuple[int, str],
) -> bool:
    needed = total_of(work for _, work in stranded)
    if any(round(amount * UNIT) > offer.blank.free.get(name, 0) for name, amount in needed.items()):
        return False
    mark, new = trial.mark, trial.add(offer)
    trial.set_phase(new, Phase.READY)
    more, stranded = _rehouse(trial, stranded, [new.name], all_or_none=True)
    if _why_not_gone(trial, old, moves + more, stranded, kept):
        trial.undo(mark)
        return False
    trial.set_phase(new, Phase.COMING)
    names = tuple(berth.name for berth in old)
    prices = f"{format_number(offer.node.price)} in place of {format_number(sum(b.price for b in old))}"
    buying.record(trial, offer, new.slots, f"to replace {', '.join(names)}, at {prices}", replaces=names)
    for name in names:
        trial.decision.staying[name] = "a cheaper node is to replace it, and has not joined yet"
    return True


def _finish_swaps(trial: Trial, stock: Stock) -> None:
    """Repeats the trial that the new node was bought on. If that now fails, the node will go as idle."""
    for new in stock.berths:
        old = [trial.berths[name] for name in new.member.replaces if name in trial.berths]
        old = [berth for berth in old if _may_be_emptied(berth)]
        if new.phase is not Phase.READY or not old or trial.now > new.member.joined_at + SWAP_TIME_S:
            continue
        mark, kept, receivers = trial.mark, node_rules.nodes_kept(stock), _receivers(trial)
        others = [name for name in (trial.berths if receivers is None else receivers) if name != new.name]
        moves, stranded = _evacuate(trial, old, others)
        more, stranded = _rehouse(trial, stranded, [new.name])
        if _why_not_gone(trial, old, moves + more, stranded, kept):
            trial.undo(mark)
            continue
        for berth in old:
            _release(trial, berth, moves + more, f"{new.name} replaces it, and costs less")
