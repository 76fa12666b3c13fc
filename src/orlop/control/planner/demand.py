"""Which waiting work needs a new node, and whether it has waited long enough for one."""

from collections import Counter
from dataclasses import dataclass, field

from orlop.control.planner.groups import Berth, Group
from orlop.control.planner.offers import Offer
from orlop.control.planner.picture import Phase, Waiting
from orlop.control.planner.trial import Trial
from orlop.model.units import format_duration, plural
from orlop.placement import Request

NOT_ADDED = "no node is added"
_NAMED_OFFERS = 4  # In one reason.


@dataclass(eq=False)
class Need:
    waiting: Waiting
    request: Request  # Of its choices, the first that a new machine would take.
    offers: list[Offer]  # Those that would, in order of preference.
    seats: list[Berth] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def left(self) -> int:
        return self.waiting.request.count - len(self.seats)

    def seat(self, trial: Trial, count: int, among: list[str] | None = None) -> int:
        seats = trial.place(self.waiting.choices or (self.request,), min(count, self.left), among)
        self.seats += seats
        return len(seats)


def assess(trial: Trial) -> list[Need]:
    """Places what the present and coming nodes can take, and returns the rest that is due."""
    needs = [_need(trial, waiting) for waiting in trial.picture.waiting]
    _seat_as_planned(trial, needs)
    for need in needs:
        need.seat(trial, need.left)
        _count(need)
    for group in trial.groups:
        _judge(trial, group)
    hopeless = {
        need.waiting.gang: need for need in needs if need.waiting.gang and need.left and not need.offers
    }
    due = []
    for need in needs:
        misfit = hopeless.get(need.waiting.gang)
        if misfit:
            trial.in_vain.add(need.name)
        if not need.left:
            say_what_is_coming(trial, need)
        elif not need.offers:
            refuse(trial, need, _why_none(trial, need))
        elif misfit:
            refuse(trial, need, f"its gang starts together, and no machine would take {misfit.name}")
        elif (home := need.offers[0].group).is_due:
            due.append(need)
        else:
            trial.decision.waiting[need.name] = f"the pool {home.stock.name} grows {_condition(home)}"
    return due


def refuse(trial: Trial, need: Need, why: str) -> None:
    if why:
        trial.decision.waiting[need.name] = f"{NOT_ADDED}: {why}"
    stocks = [s for s in trial.stocks.values() if not need.request.pools or s.name in need.request.pools]
    for group in [offer.group for offer in need.offers] or [stock.groups[-1] for stock in stocks]:
        group.note(f"does not grow for {need.name}: {why}")


def say_what_is_coming(trial: Trial, need: Need) -> None:
    coming = {berth.name: berth.node.pool for berth in need.seats if berth.phase is Phase.COMING}
    if coming:
        if not need.left:
            trial.decision.provided_for.add(need.name)
        pools = ", ".join(dict.fromkeys(coming.values()))
        trial.decision.waiting[need.name] = f"{plural(len(coming), 'node')} on the way in the pool {pools}"


def _need(trial: Trial, waiting: Waiting) -> Need:
    for request in waiting.choices or (waiting.request,):
        if offers := [offer for offer in trial.offers if offer.takes(request)]:
            # The group of the first decides when to buy, so a dear group never wins by being quicker.
            offers.sort(key=lambda offer: (offer.allowance()[0] == 0, not offer.kind, offer.node.price))
            return Need(waiting, request, offers)
    return Need(waiting, waiting.request, [])


def _seat_as_planned(trial: Trial, needs: list[Need]) -> None:
    """A fleet is packed more tightly than one-by-one placement can repeat, which would buy more at once."""
    by_name = grouped_by_name(needs)
    for berth in list(trial.berths.values()):
        if berth.phase is Phase.COMING:
            seat_on(trial, berth, Counter(berth.member.planned), by_name)


def grouped_by_name(needs: list[Need]) -> dict[str, list[Need]]:
    by_name: dict[str, list[Need]] = {}
    for need in needs:
        by_name.setdefault(need.name, []).append(need)
    return by_name


def seat_on(
    trial: Trial, berth: Berth, counts: Counter[str], by_name: dict[str, list[Need]]
) -> dict[str, int]:
    """Returns how many of each it took."""
    taken = Counter[str]()
    for name, count in counts.items():
        for need in by_name.get(name, ()):
            if need.left and taken[name] < count:
                taken[name] += need.seat(trial, count - taken[name], [berth.name])
    return dict(+taken)


def _count(need: Need) -> None:
    counts = Counter(berth.group for berth in need.seats)
    if need.left and need.offers:
        counts[need.offers[0].group] += need.left
    for group, count in counts.items():
        if group:
            group.waiting_count += count
            group.waiting_slots += count * group.rules.slots_for(need.request.resources)
            group.waiting_since = min(group.waiting_since, need.waiting.since)


def _judge(trial: Trial, group: Group) -> None:
    if group.waiting_count:
        rules = group.rules
        is_enough = group.waiting_count > rules.wait_count
        group.is_due = is_enough and trial.has_passed(group.waiting_since + rules.wait_time_s)
        if not group.is_due:
            group.note(f"has {plural(group.waiting_count, 'task')} waiting, and grows {_condition(group)}")


def _condition(group: Group) -> str:
    if group.waiting_count <= group.rules.wait_count:
        return f"once more than {plural(group.rules.wait_count, 'task')} wait"
    return f"once work has waited for {format_duration(group.rules.wait_time_s)}"


def _why_none(trial: Trial, need: Need) -> str:
    """Empty if the work may use no pool that has a provider."""
    reasons: dict[str, None] = {}
    for request in need.waiting.choices or (need.request,):
        offers = [o for o in trial.offers if not request.pools or o.group.stock.name in request.pools]
        # Those that only lack room are nearer than those of the wrong kind.
        for offer in sorted(offers, key=lambda offer: (not offer.blank.allows(request), -offer.node.price)):
            if len(reasons) < _NAMED_OFFERS:
                reasons[_why_not(offer, request)] = None
    return "; ".join(reasons)


def _why_not(offer: Offer, request: Request) -> str:
    stock = offer.group.stock
    if request.name in stock.supply.refused:
        return f"the provider of the pool {stock.name} has refused it"
    if request.nodes is not None or (request.target and not request.target_fallback):
        return "it may run only on certain nodes"
    if offer.blank.takes([request]):
        return f"it must share a node with {' and '.join(request.affinity)}"
    return f"{offer.node.name} {offer.blank.why_not(request)}"
