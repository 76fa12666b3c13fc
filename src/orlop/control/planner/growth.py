"""Every reason to buy: waiting work first, and then the minimums and the room to be kept spare."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from orlop.control.planner import buying, demand, node_rules
from orlop.control.planner.demand import Need
from orlop.control.planner.groups import HAIR, Group, Stock, offered
from orlop.control.planner.offers import Offer
from orlop.control.planner.picture import Phase
from orlop.control.planner.trial import Trial
from orlop.model.units import format_number, plural
from orlop.placement import Request

_MOST_ROUNDS = 4


def grow(trial: Trial, needs: list[Need]) -> None:
    _buy_for_work(trial, [need for need in needs if need.offers[0].kind])
    for group in trial.groups:
        if not group.stock.kinds and group.is_sized:
            _ask_for_slots(trial, group, [need for need in needs if need.offers[0].group is group])
    for stock in trial.stocks.values():
        if stock.kinds:
            _keep_headroom(trial, stock)
            for group in stock.groups:
                if group.is_sized:
                    _keep_slots(trial, group)
            _keep_nodes(trial, stock)


def _buy_for_work(trial: Trial, needs: list[Need]) -> None:
    """A gang that the bounds would leave incomplete is dropped, and the purchases are chosen again."""
    while needs:
        mark, seated = trial.mark, [len(need.seats) for need in needs]
        buying.buy_for(trial, needs)
        short = {need: buying.why_not_bought(need.offers) for need in needs if need.left}
        gang, why = next(((n.waiting.gang, why) for n, why in short.items() if n.waiting.gang), ("", ""))
        if not gang:
            for need in needs:
                demand.say_what_is_coming(trial, need)
                if short.get(need, buying.NOT_YET) != buying.NOT_YET:
                    demand.refuse(trial, need, short[need])
            return
        trial.undo(mark)
        for need, count in zip(needs, seated, strict=True):
            del need.seats[count:]
            if need.waiting.gang == gang:
                trial.in_vain.add(need.name)
                demand.refuse(
                    trial, need, f"its gang starts together, and with only part of it placed, {why}"
                )
        needs = [need for need in needs if need.waiting.gang != gang]


def _ask_for_slots(trial: Trial, group: Group, needs: list[Need]) -> None:
    """The provider chooses the machines, so the slot rule says how much to ask for. Free slots may be
    scattered, though, and work that would fit one of its machines does not wait on those."""
    by_offer: dict[Offer, list[Need]] = {}
    for need in needs:
        by_offer.setdefault(need.offers[0], []).append(need)
    if plainest := next((offer for offer in trial.offers if offer.group is group), None):
        by_offer[plainest] = by_offer.pop(plainest, [])  # It comes last, and gets what is left to ask for.
    short, asked = max(0, group.delta), 0
    for offer, own in by_offer.items():
        # What is on its way may be larger than was asked for, so it is waited for first.
        sure = [n for n in own if not group.slots[Phase.COMING] and _may_fit(trial, group.stock, n.request)]
        by_rule = short - asked if offer is plainest else min(short - asked, _slots(group, own))
        wanted = max(by_rule, _slots(group, sure), int(bool(sure)))
        slots = int(min(wanted, group.headroom - asked)) if offer.allowance()[0] != 0 else 0
        if slots > 0:
            asked += slots
            reason, planned = buying.for_whom(own) if own else ("to keep min_slots and spare_slots", {})
            pool = group.stock.name
            buying.record(trial, offer, slots, reason, planned)
            for need in own:
                trial.decision.waiting[need.name] = f"the pool {pool} grows by {plural(slots, 'slot')}"
            continue
        is_bounded = wanted > 0 or offer.allowance()[0] == 0
        why = buying.why_not_bought([offer]) if is_bounded else "the pool has the slots, but not on one node"
        for need in own:
            if group.slots[Phase.COMING] and not is_bounded:
                trial.decision.waiting[need.name] = f"slots are on the way in the pool {group.stock.name}"
            else:
                demand.refuse(trial, need, why)
        if wanted > 0 and not own:
            group.note(f"is {plural(wanted, 'slot')} short, but {why}")


def _slots(group: Group, needs: list[Need]) -> int:
    return math.ceil(sum(need.left * group.rules.slots_for(need.request.resources) for need in needs) - HAIR)


def _may_fit(trial: Trial, stock: Stock, request: Request) -> bool:
    """Until one of the provider's machines has been seen, anything may."""
    sample = trial.templates[stock.name].sample
    if sample is None:
        return True
    free = Counter(offered(sample))
    for each in (*trial.picture.overhead, request):
        free.subtract(each.resources)
    return min(free.values(), default=0) > -HAIR


def _keep_headroom(trial: Trial, stock: Stock) -> None:
    request = node_rules.headroom(stock)
    if request and not trial.place([request], 1):
        offers = [offer for offer in trial.offers if offer.takes(request)]
        _buy(trial, request, offers, "to keep room for the largest task (by_memory)", trial.picture.overhead)
        if not trial.place([request], 1):
            stock.groups[-1].note(f"has no room for the largest task, but {buying.why_not_bought(offers)}")


def _keep_slots(trial: Trial, group: Group) -> None:
    """The minimum counts all slots, and the spare ones only those that global services leave free."""
    offers = [offer for offer in trial.offers if offer.group is group and not offer.blank.fault]
    for setting, overhead in (("min_slots", ()), ("spare_slots", trial.picture.overhead)):
        wanted = group.rules.min_slots if setting == "min_slots" else group.target
        if (short := math.ceil(wanted - group.counted - HAIR)) > 0:
            _buy(
                trial, Request("(slot)", group.rules.slot_size, short), offers, f"to keep {setting}", overhead
            )
            if wanted - group.counted > HAIR:
                why = buying.why_not_bought(offers, "no machine type would bring it a free slot")
                group.note(f"is {format_number(wanted - group.counted)} short of its {setting}, but {why}")
                return


def _buy(
    trial: Trial, request: Request, offers: list[Offer], reason: str, overhead: Sequence[Request]
) -> None:
    for _ in range(_MOST_ROUNDS):  # As in `buying.buy_for`.
        before = request.count
        for offer, replicas in buying.choose([replace(request, pools=())], offers, overhead):
            if chosen := buying.balance(trial, offer, offers):
                buying.record(trial, chosen, trial.add(chosen).slots, reason)
                request = replace(request, count=request.count - len(replicas))
        if request.count in (0, before):
            return


def _keep_nodes(trial: Trial, stock: Stock) -> None:
    wanted, setting = node_rules.nodes_wanted(stock)
    offers = [offer for offer in trial.offers if offer.group.stock is stock and not offer.blank.fault]
    offers.sort(key=lambda offer: offer.node.price)
    while stock.counted < wanted:
        chosen = next(filter(None, (buying.balance(trial, offer, offers) for offer in offers)), None)
        if chosen is None:
            short = plural(wanted - stock.counted, "node")
            stock.groups[-1].note(f"is {short} short of its {setting}, but {buying.why_not_bought(offers)}")
            return
        buying.record(trial, chosen, trial.add(chosen).slots, f"to keep {setting}")
