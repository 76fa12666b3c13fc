"""What to buy and what to give back. Plain data goes in and comes out, so it needs no Orlop server.

The slot rules say when to act and set the bounds. Trial placement says what to buy and what can go.

picture     what goes in, and the decision that comes out
groups      nodes that are sized together, and the slot rule
offers      the machines that could be bought
trial       a scratch copy of the cluster
node_rules  sizing by the count of tasks, or by memory
demand      which waiting work needs a new node, and whether it has waited long enough
buying      the cheapest machines for some work, within the bounds
growth      every reason to buy
shrinking   idle nodes and dead ones
merging     moving work onto fewer or cheaper nodes
"""

from orlop.control.planner import demand, growth, merging, shrinking
from orlop.control.planner.picture import (
    Buy,
    Decision,
    Member,
    Move,
    Phase,
    Picture,
    Release,
    Supply,
    Verdict,
    Waiting,
    Work,
)
from orlop.control.planner.trial import Trial

__all__ = [
    "Buy",
    "Decision",
    "Member",
    "Move",
    "Phase",
    "Picture",
    "Release",
    "Supply",
    "Verdict",
    "Waiting",
    "Work",
    "plan",
]


def plan(picture: Picture) -> Decision:
    """Equal pictures give equal decisions. It changes nothing, so it may run on another thread."""
    trial = Trial(picture)
    needs = demand.assess(trial)
    growth.grow(trial, needs)
    shrinking.shrink(trial)
    merging.consolidate(trial)
    trial.decision.groups = [group.verdict() for group in trial.groups if group.is_sized]
    open_offers = (offer for offer in trial.offers if offer.allowance()[0] != 0)
    trial.decision.growing = tuple(dict.fromkeys(offer.group.stock.name for offer in open_offers))
    return trial.decision
