"""A first fleet: the best-filled machine around the largest item that is left, again and again."""

import numpy as np

from orlop.placement.fleet.budget import Budget
from orlop.placement.fleet.filling import fill, machine_of
from orlop.placement.fleet.problem import Machine, Problem
from orlop.placement.values import Ints

_WINDOW = 256  # The most shapes that one machine chooses from.
_MOST_LANES = 32


def pack_greedily(problem: Problem, demand: Ints, stock: Ints, budget: Budget) -> list[Machine]:
    """Runs to the end whatever the budget, since a fleet must hold all that the stock allows."""
    left, stock, fleet = demand.copy(), stock.copy(), []
    # What few types take goes first, before others use those up.
    scarcity = problem.allowed.sum(1) if (stock < demand.sum()).any() else np.zeros(len(left))
    order = np.lexsort((-problem.worth, scarcity))
    while len(waiting := order[(left[order] > 0) & (problem.allowed @ (stock > 0))[order]]):
        # With very many shapes, a machine sees only every nth, and n machines are filled in turn.
        stride = -(-len(waiting) // _WINDOW)
        machine = _best_machine(problem, waiting[::stride], left, stock, budget)
        copies = min(stock[machine.type], *(left[item] // count for item, count in machine.load))
        for item, count in machine.load:
            left[item] -= count * copies
        stock[machine.type] -= copies
        fleet += [machine] * copies
    return fleet


def _best_machine(problem: Problem, items: Ints, left: Ints, stock: Ints, budget: Budget) -> Machine:
    types = np.flatnonzero(problem.allowed[items[0]] & (stock > 0))
    worth = problem.worth[items]
    # The higher the power, the more it prefers large items to a snug fit.
    powers = np.array([2.0, 1.3] if 2 * len(types) <= _MOST_LANES and not budget.spent else [2.0])
    appeal = np.repeat((worth / worth.max()) ** powers[:, None], len(types), 0)
    types = np.tile(types, len(powers))
    counts = fill(problem, types, items, left[items], appeal, budget, np.zeros(len(types), np.int64))
    held = counts @ worth
    # Among equal bargains, the larger machine.
    best = (held / problem.price[types] * (1 + 1e-6 * held / held.max())).argmax()
    budget.spend(100)
    return machine_of(problem, types[best], items, counts[best])
