"""Few shapes, many replicas.

A linear program chooses how often to use each known way to fill a machine. Its dual prices say what each
shape is worth, and fillings that are worth more than their machine costs are added until none is found.
Whole machines are then fixed a few at a time, with new fillings for what remains, and the last few are
chosen by an integer program.
"""

import math
from collections.abc import Iterable

import highspy
import numpy as np
from numpy.random import Generator

from orlop.placement.fleet.budget import Budget
from orlop.placement.fleet.filling import fill, machine_of
from orlop.placement.fleet.greedy import pack_greedily
from orlop.placement.fleet.problem import Machine, Problem
from orlop.placement.values import Floats, Ints

_LANES = 160  # Fillings tried in one round.
_NEW_COLUMNS = 24  # Kept from one round.
_ENUMERABLE = 4096  # With no more possible loads than this, all are tried.
_MIP_NODES = 200
_LEFT_OUT = 1e4  # What leaving a replica out costs, against its worth. It happens only if stock runs out.


def generate(
    problem: Problem, start: list[Machine], random: Generator, budget: Budget
) -> tuple[list[Machine], float]:
    """A fleet no worse than `start`, and the cost below which there is no use in looking."""
    if _is_small(problem.demand):
        exact = _solve_small(problem, problem.demand, problem.stock, budget)
        best = min(start, _settle(problem, exact, budget), key=problem.rank)
        return best, problem.cost(best)
    program = _Program(problem, problem.demand, problem.stock, start)
    _improve(program, random, budget, patience=6, until=0.5)
    bound = program.cost
    return min(start, _settle(problem, _dive(program, random, budget), budget), key=problem.rank), bound


class _Program:
    """Rows are the items' demand and then the types' stock. The first columns leave an item out."""

    def __init__(self, problem: Problem, demand: Ints, stock: Ints, machines: Iterable[Machine]) -> None:
        self.problem, self.demand, self.stock = problem, demand, stock
        self.machines: dict[Machine, None] = {}
        self.highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("presolve", "off")
        highs.setOptionValue("simplex_strategy", 4)  # Primal, which a new column leaves feasible.
        none = np.zeros(0, np.int32)
        lower = np.concatenate([demand.astype(np.float64), np.zeros(len(stock))])
        upper = np.concatenate([np.full(len(demand), np.inf), np.where(stock < demand.sum(), stock, np.inf)])
        highs.addRows(len(lower), lower, upper, 0, none, none, np.zeros(0))
        for item, worth in enumerate(problem.worth.tolist()):
            self._add_column(max(_LEFT_OUT * worth, 2), [item], [1])
        self.add(machines)
        self.cost = 0.0
        self.uses: Floats = np.zeros(0)
        self.duals: Floats = np.zeros(0)

    def add(self, machines: Iterable[Machine]) -> int:
        before = len(self.machines)
        for machine in machines:
            if machine.load and machine not in self.machines:
                self.machines[machine] = None
                items, counts = zip(*machine.load, strict=True)
                rows = [*items, len(self.demand) + machine.type]
                self._add_column(self.problem.price[machine.type], rows, [*counts, 1])
        return len(self.machines) - before

    def solve(self, budget: Budget) -> None:
        self.highs.run()
        solution, info = self.highs.getSolution(), self.highs.getInfo()
        columns = len(self.machines)
        budget.spend(300 + 2 * columns + max(info.simplex_iteration_count, 0) * (10 + columns / 30))
        self.uses = np.array(solution.col_value[len(self.demand) :])
        self.duals = np.array(solution.row_dual)
        self.cost = float(self.uses @ self.problem.price[[machine.type for machine in self.machines]])

    def solve_in_whole_numbers(self, budget: Budget) -> list[Machine]:
        highs, count = self.highs, len(self.machines)
        columns = np.arange(len(self.demand), len(self.demand) + count, dtype=np.int32)
        highs.changeColsIntegrality(count, columns, np.ones(count, np.uint8))
        highs.setOptionValue("presolve", "on")
        highs.setOptionValue("simplex_strategy", 1)
        highs.setOptionValue("mip_max_nodes", _MIP_NODES)
        highs.setOptionValue("mip_rel_gap", 1e-7)
        highs.setOptionValue("time_limit", budget.seconds_left)
        self.solve(budget)
        budget.spend(5000 + 100 * count)
        if not highs.getSolution().value_valid:
            return []
        uses = np.rint(self.uses).astype(np.int64).tolist()
        return [machine for machine, copies in zip(self.machines, uses, strict=True) for _ in range(copies)]

    def _add_column(self, cost: float, rows: list[int], values: list[int]) -> None:
        self.highs.addCol(cost, 0, np.inf, len(rows), np.array(rows, np.int32), np.array(values, float))


def _improve(program: _Program, random: Generator, budget: Budget, patience: int, until: float) -> None:
    misses = 0
    program.solve(budget)
    while misses < patience and budget.used < until:
        # The cost is no guide: it may stand still for many rounds while the prices settle.
        if program.add(_bargains(program, random, budget, 0.4 * (1 + misses))):
            program.solve(budget)
            misses = 0
        else:
            misses += 1


def _bargains(program: _Program, random: Generator, budget: Budget, daring: float) -> list[Machine]:
    """Fillings that are worth more, at the program's prices, than their machines cost."""
    problem, shapes = program.problem, len(program.demand)
    items, types = np.flatnonzero(program.demand), np.flatnonzero(program.stock)
    if not len(types):
        return []
    types = np.resize(random.permutation(types), max(_LANES, len(types)))
    worth = np.maximum(program.duals[items], 1e-9)
    noise = random.uniform(0, daring, (len(types), 1)) * random.standard_normal((len(types), len(items)))
    appeal = worth ** random.uniform(1, 1.5, (len(types), 1)) * np.exp(noise)
    first = random.integers(len(items), size=len(types))
    counts = fill(problem, types, items, program.demand[items], appeal, budget, first)
    costs = problem.price - np.minimum(program.duals[shapes:], 0)  # A limit can only make a type dearer.
    gain = counts @ worth / costs[types]
    best = [lane for lane in np.argsort(-gain, kind="stable")[:_NEW_COLUMNS] if gain[lane] > 1 + 1e-6]
    budget.spend(200 + 30 * len(best))
    return [machine_of(problem, types[lane], items, counts[lane]) for lane in best]


def _dive(program: _Program, random: Generator, budget: Budget) -> list[Machine]:
    problem, fleet = program.problem, list[Machine]()
    while program.uses.max(initial=0) > 1e-6:
        machines = list(program.machines)
        copies = np.floor(program.uses + 1e-6).astype(np.int64)
        if not copies.any():
            copies[program.uses.argmax()] = 1
        fleet += [machines[index] for index in np.repeat(np.arange(len(copies)), copies).tolist()]
        demand = np.maximum(problem.demand - problem.placed(fleet), 0)
        stock = problem.stock - problem.bought(fleet)
        if not demand.any() or budget.spent:
            break
        if _is_small(demand):
            return fleet + _solve_small(problem, demand, stock, budget)
        used = [machine for machine, uses in zip(machines, program.uses, strict=True) if uses > 1e-6]
        program = _Program(problem, demand, stock, (_within(problem, machine, demand) for machine in used))
        program.add(pack_greedily(problem, demand, stock, budget))
        _improve(program, random, budget, patience=1, until=0.85)
    return fleet


def _within(problem: Problem, machine: Machine, demand: Ints) -> Machine:
    load = tuple((item, min(count, demand.item(item))) for item, count in machine.load if demand.item(item))
    return problem.trimmed(Machine(machine.type, load))


def _is_small(demand: Ints) -> bool:
    return math.prod((demand + 1).tolist()) <= _ENUMERABLE


def _solve_small(problem: Problem, demand: Ints, stock: Ints, budget: Budget) -> list[Machine]:
    """Offers the integer program every load to which its machine can add nothing."""
    items = np.flatnonzero(demand)
    shape = tuple((demand[items] + 1).tolist())
    loads = np.indices(shape).reshape(len(items), -1).T
    present, machines = loads > 0, list[Machine]()
    legal = (loads <= problem.most[items]).all(1)
    if problem.clashes is not None:
        legal &= ~(present @ problem.clashes[np.ix_(items, items)] & present).any(1)
    sizes = loads @ problem.size[items]
    for kind in np.flatnonzero(stock).tolist():
        fits = legal & (sizes <= problem.capacity[kind]).all(1) & ~(present @ ~problem.allowed[items, kind])
        for index in np.flatnonzero(fits) if problem.has_shares else ():
            load = tuple(zip(items.tolist(), loads[index].tolist(), strict=True))
            fits[index] = problem.lay_out(Machine(kind, load)) is not None
            budget.spend(20)
        grid = fits.reshape(shape)
        full = grid.copy()
        for axis in range(len(shape)):
            np.moveaxis(full, axis, 0)[:-1] &= ~np.moveaxis(grid, axis, 0)[1:]
        machines += [machine_of(problem, kind, items, loads[index]) for index in np.flatnonzero(full)]
    return _Program(problem, demand, stock, machines).solve_in_whole_numbers(budget)


def _settle(problem: Problem, fleet: list[Machine], budget: Budget) -> list[Machine]:
    """The programs cover the demand, and may pass it. Takes the excess off, and packs what they missed."""
    left, stock, settled = problem.demand.copy(), problem.stock - problem.bought(fleet), []
    for machine in fleet:
        if any(count > left.item(item) for item, count in machine.load):
            stock[machine.type] += 1
            machine = _within(problem, machine, left)
            if not machine.load:
                continue
            machine = problem.cheapest_for(machine, stock)
            stock[machine.type] -= 1
        for item, count in machine.load:
            left[item] -= count
        settled.append(machine)
    return settled + pack_greedily(problem, left, stock, budget)
