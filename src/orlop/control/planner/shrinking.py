"""Giving back nodes that are idle or dead."""

import heapq

from orlop.control.planner import node_rules
from orlop.control.planner.groups import HAIR, Berth, Group, Stock
from orlop.control.planner.picture import Phase, Release
from orlop.control.planner.trial import Trial
from orlop.model.units import format_duration, format_number, plural

SWAP_TIME_S = 60  # For which a new node goes on trying to take over from those that it replaces.


def shrink(trial: Trial) -> None:
    for stock in trial.stocks.values():
        idle = []
        for berth in stock.berths:
            if berth.phase is Phase.DEAD:
                _bury(trial, berth)
            elif berth.phase in (Phase.READY, Phase.CLOSED):
                if why := _why_not_idle(trial, berth):
                    trial.decision.staying[berth.name] = why
                else:
                    idle.append(berth)
        _release_idle(trial, stock, idle)


def why_needed(group: Group, kept: tuple[int, str]) -> str:
    """The bound that is broken, as the trial stands. Nodes that may never come do not count."""
    rules, active = group.rules, group.slots[Phase.READY]
    if group.stock.nodes[Phase.READY] < kept[0]:
        return f"{kept[1]} keeps {plural(kept[0], 'node')}"
    if active + HAIR < min(group.target, rules.min_slots):
        return f"min_slots keeps {format_number(rules.min_slots)} slots"
    if rules.spare_slots and active + HAIR < group.target:
        return f"spare_slots keeps {format_number(rules.spare_slots)} slots free"
    # Where the slot rule alone buys, it would buy back at once what went below its target.
    if not group.stock.kinds and group.is_due and group.slots_before - active > -group.delta + HAIR:
        return "its slots are counted on for waiting work"
    return ""


def _why_not_idle(trial: Trial, berth: Berth) -> str:
    assert berth.group
    member, limit_s = berth.member, berth.group.rules.idle_time_s
    if member.hindrance:
        return member.hindrance
    if member.own_work:
        return f"it runs {plural(len(member.own_work), 'task')}"
    if name := next((w.request.name for w in berth.added if w.request.name not in trial.in_vain), ""):
        return "by_memory keeps room there" if name == node_rules.HEADROOM else f"{name} is to run there"
    if member.replaces and not trial.has_passed(member.joined_at + SWAP_TIME_S):
        return f"it is to take over from {', '.join(member.replaces)}"
    if not trial.has_passed(member.freed_at + limit_s):
        return f"it has not been idle for {format_duration(limit_s)} yet"
    return ""


def _release_idle(trial: Trial, stock: Stock, idle: list[Berth]) -> None:
    """From the zone with the most nodes; there, the dearest first, and then the longest idle."""
    kept = node_rules.nodes_kept(stock)
    by_zone: dict[str, list[tuple[float, float, str]]] = {}
    for berth in idle:
        heapq.heappush(by_zone.setdefault(berth.zone, []), (-berth.price, berth.member.freed_at, berth.name))
    while zones := [zone for zone in by_zone if by_zone[zone]]:
        zone = min(zones, key=lambda zone: (-stock.in_zone[zone], by_zone[zone][0]))
        berth = trial.berths[heapq.heappop(by_zone[zone])[2]]
        assert berth.group
        mark, was_ready = trial.mark, berth.phase is Phase.READY
        trial.set_phase(berth, Phase.LEAVING)
        if why := was_ready and why_needed(berth.group, kept):
            trial.undo(mark)
            trial.decision.staying[berth.name] = why
        else:
            limit = format_duration(berth.group.rules.idle_time_s)
            trial.decision.release.append(Release(berth.name, f"it has been idle for more than {limit}"))


def _bury(trial: Trial, berth: Berth) -> None:
    """A new node comes first. If none can join, the fault may be ours, and the old one may be well."""
    group = berth.group
    assert group
    pool = group.stock
    is_buying = pool.nodes[Phase.COMING] or any(buy.pool == pool.name for buy in trial.decision.buy)
    has_grown = any(other.member.joined_at > berth.member.freed_at for other in pool.berths)
    if not berth.member.owned or berth.member.keep:
        trial.decision.staying[berth.name] = berth.member.keep or berth.member.hindrance
    elif group.is_stuck or (is_buying and not has_grown):
        trial.decision.staying[berth.name] = "it is dead, but what replaces it has not joined yet"
    else:
        trial.set_phase(berth, Phase.LEAVING)
        trial.decision.release.append(Release(berth.name, "it is dead"))
