"""The cheapest set of machines that holds a set of requests.

catalogue   machine types, and what is left of each after the overhead
items       requests as things to pack, with affinity settled by bundling
problem     both as arrays, and the rules that a machine's load must keep
filling     many ways to fill one machine, tried side by side
greedy      a first fleet, one machine at a time
columns     few shapes: column generation and rounding
squeeze     many shapes: take a machine away, and work off the overload
"""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from orlop.model.errors import Invalid
from orlop.placement import values
from orlop.placement.fleet.budget import Budget
from orlop.placement.fleet.catalogue import Catalogue, MachineType
from orlop.placement.fleet.greedy import pack_greedily
from orlop.placement.fleet.items import make_items
from orlop.placement.fleet.problem import Machine, Problem
from orlop.placement.fleet.result import Fleet, FleetNode, make_fleet
from orlop.placement.fleet.squeeze import squeeze
from orlop.placement.request import Request

__all__ = ["Fleet", "FleetNode", "MachineType", "cheapest_fleet"]

_T = TypeVar("_T")
_FEW_SHAPES = 40
_MOST_SHAPES = 250  # For column generation, and then only if shapes repeat.


def cheapest_fleet(
    requests: Iterable[Request],
    types: Iterable[MachineType],
    time_limit_s: float | None = None,
    *,
    effort: float | None = None,
    overhead: Iterable[Request] = (),
) -> Fleet:
    """Chooses machines for all the replicas that any type can take, at as low a price as it can find.

    The search ends after `time_limit_s`, or else after `effort`, a count of work of which 1, the default, is
    about a second's. Without a time limit it reads no clock, and equal calls give equal fleets. One replica
    of each of `overhead` runs on every machine that its constraints allow.
    """
    budget = Budget(time_limit_s, effort)
    catalogue = Catalogue(_each("types", types, MachineType), _each("overhead", overhead, Request))
    items, unfit = make_items(_each("requests", requests, Request), catalogue)
    problem = Problem(items, catalogue)
    return make_fleet(problem, _solve(problem, budget) if items else [], unfit)


def _solve(problem: Problem, budget: Budget) -> list[Machine]:
    random = np.random.default_rng(0)
    fleet = pack_greedily(problem, problem.demand, problem.stock, budget)
    shapes, bound = len(problem.demand), problem.volume_bound()
    if problem.is_best(fleet, bound) or budget.spent:
        return fleet
    if shapes <= _FEW_SHAPES or (shapes <= _MOST_SHAPES and problem.demand.sum() >= 4 * shapes):
        from orlop.placement.fleet.columns import generate  # HiGHS takes a while to load.

        fleet, estimate = generate(problem, fleet, random, budget)
        bound = max(bound, estimate)
    return squeeze(problem, fleet, bound, random, budget)


def _each(what: str, given: Iterable[_T], kind: type[_T]) -> tuple[_T, ...]:
    members = values.sequence(what, given)
    for member in members:
        if not isinstance(member, kind):
            raise Invalid(f"each of {what} must be a {kind.__name__}, not {member!r}")
    return members
