"""The cheapest machines for some work, within the bounds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orlop.control.planner.demand import Need, grouped_by_name, seat_on
from orlop.control.planner.offers import Offer
from orlop.control.planner.picture import Buy
from orlop.control.planner.trial import Trial
from orlop.model.units import plural
from orlop.placement import Request, cheapest_fleet

NOT_YET = "it is left for the next round of purchases"
_MOST_ROUNDS = 4
_MOST_EFFORT = 0.5  # About half a second.
_REPLICAS_PER_EFFORT = 10_000
MOST_AT_ONCE = 500  # Machines in one decision. It bounds the harm of a slip in a replica count, too.


def buy_for(trial: Trial, needs: list[Need]) -> None:
    """A fleet can be told each type's limit, but not one that types share. So its machines are taken while
    the bounds allow, and another is asked for whatever is then left."""
    by_name = grouped_by_name(needs)
    rank = {name: index for index, name in enumerate(by_name)}
    for _ in range(_MOST_ROUNDS):
        short = [need for need in needs if need.left and need.offers]
        offers = [offer for need in short for offer in need.offers if offer.kind]
        requests = [replace(need.request, count=need.left) for need in short]
        machines = choose(requests, list(dict.fromkeys(offers)), trial.picture.overhead)
        bought = len(trial.decision.buy)
        for offer, names in sorted(machines, key=lambda machine: min(map(rank.__getitem__, machine[1]))):
            counts = Counter(names)
            _buy_one(trial, offer, counts, by_name)
        if len(trial.decision.buy) == bought:
            return


def _buy_one(trial: Trial, offer: Offer, counts: Counter[str], by_name: dict[str, list[Need]]) -> None:
    suited = [o for o in trial.offers if all(any(o in n.offers for n in by_name[name]) for name in counts)]
    if chosen := balance(trial, offer, suited):
        mark, berth = trial.mark, trial.add(chosen)
        if planned := seat_on(trial, berth, counts, by_name):
            record(trial, chosen, berth.slots, _for_whom(planned), planned)
        else:
            trial.undo(mark)


def choose(
    requests: Sequence[Request], offers: Sequence[Offer], overhead: Sequence[Request] = ()
) -> list[tuple[Offer, list[str]]]:
    """The machines of the cheapest fleet, each with the name of every replica on it."""
    allowed = {offer.node.name: (offer, limit) for offer in offers if (limit := offer.allowance()[0]) != 0}
    if not (requests and allowed):
        return []
    types = [
        replace(offer.node, limit=MOST_AT_ONCE if limit is None else min(limit, MOST_AT_ONCE))
        for offer, limit in allowed.values()
    ]
    effort = min(_MOST_EFFORT, sum(request.count for request in requests) / _REPLICAS_PER_EFFORT + 0.01)
    fleet = cheapest_fleet(requests, types, effort=effort, overhead=overhead)
    return [(allowed[node.type][0], node.requests) for node in fleet.nodes]


def balance(trial: Trial, offer: Offer, suited: Sequence[Offer]) -> Offer | None:
    """Of the offers of this type that the bounds allow, that in the zone with the fewest nodes."""
    stock = offer.group.stock
    if len(trial.decision.buy) >= MOST_AT_ONCE:
        return None
    alike = [o for o in suited if o.group.stock is stock and o.kind is offer.kind and o.allowance()[0] != 0]
    return min(alike, key=lambda other: (len(other.given), stock.in_zone[other.zone]), default=None)


def record(
    trial: Trial,
    offer: Offer,
    slots: float,
    reason: str,
    planned: Mapping[str, int] | None = None,
    replaces: tuple[str, ...] = (),
) -> None:
    group = offer.group
    buy = Buy(
        group.stock.name, offer.type, offer.zone, offer.labels, offer.given, slots, offer.node.price, reason
    )
    timeout_s = group.rules.boot_timeout_s
    trial.decision.buy.append(
        replace(buy, planned=planned or {}, replaces=replaces, boot_timeout_s=timeout_s)
    )


def _for_whom(planned: Mapping[str, int]) -> str:
    names = ", ".join(list(planned)[:3]) + (f" and {len(planned) - 3} more" if len(planned) > 3 else "")
    return f"for {plural(sum(planned.values()), 'waiting task')} of {names}"


def for_whom(needs: Sequence[Need]) -> tuple[str, dict[str, int]]:
    planned = Counter[str]()
    for need in needs:
        planned[need.name] += need.left
    return _for_whom(planned), dict(planned)


def why_not_bought(offers: Sequence[Offer], otherwise: str = "") -> str:
    """Also marks the groups that a provider has let down."""
    for offer in offers:
        offer.group.is_stuck |= bool(offer.shortage)
    limits = dict.fromkeys(text for offer in offers for count, text in [offer.allowance()] if count == 0)
    return "; ".join(list(limits)[:4]) or otherwise or NOT_YET
