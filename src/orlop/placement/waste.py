"""How much GPU capacity a node will end up wasting, if it is filled with requests like those seen so far.

Both estimates follow one recursion. From a state, the next request is drawn from the mix. If it fits, the
waste is that of the state it leaves. If it does not, it will usually just go elsewhere, so only with a
small weight does the filling end there and waste all that is free.
"""

import numpy as np

from orlop.placement.values import UNIT, Floats, Ints

GRID = 48  # Steps along each axis on which stranding is solved.
FINE = 384  # Steps along each axis on which it is read, so that a look-up needs no interpolation.

_MISFIT = 0.004  # The weight of a request that does not fit, against 1 for one that does.
_DIGITS = 9  # Linear algebra libraries differ in their last digits, which must not decide a tie.


def holes(shares: Ints, weights: Floats) -> Floats:
    """For each amount free on one device, the part of a device that no share will ever fill, beyond
    the rate at which a whole device is wasted anyway."""
    expected = np.arange(UNIT + 1) / UNIT
    if not len(shares):
        return np.zeros(UNIT + 1)
    chance = np.bincount(shares, weights / weights.sum(), UNIT + 1)
    fitting = chance.cumsum()
    shares = chance.nonzero()[0]
    # A state depends only on those at least the smallest share below it, so that many are solved at once.
    for start in range(shares[0], UNIT + 1, shares[0]):
        free = np.arange(start, min(start + shares[0], UNIT + 1))
        onward = expected[np.maximum(free[:, None] - shares, 0)] @ chance[shares]
        ending = _MISFIT * (1 - fitting[free])
        expected[free] = (onward + ending * expected[free]) / (fitting[free] + ending)
    expected -= expected[UNIT] * np.arange(UNIT + 1) / UNIT
    return expected.round(_DIGITS)


def stranding(gpu: Floats, other: Floats, weights: Floats) -> Floats:
    """The GPU that is left when another resource runs out, by what is free of the GPU and of the other.

    All amounts, in and out, are fractions of the most that a node has.
    """
    chance = _on_grid(gpu * GRID, other * GRID, weights)
    steps = np.arange(GRID + 1)
    gap = steps[:, None] - steps
    # moves[g] takes the states at one level of GPU to those g levels lower.
    moves = np.where(gap >= 0, chance[:, np.maximum(gap, 0)], 0)
    fitting = chance.cumsum(0).cumsum(1)
    expected = np.zeros((GRID + 1, GRID + 1))
    for level in range(1, GRID + 1):
        onward = np.einsum("gij,gj->i", moves[1 : level + 1], expected[level - 1 :: -1])
        ending = _MISFIT * np.maximum(1 - fitting[level], 0)
        total = fitting[level] + ending
        expected[level] = np.linalg.solve(np.diag(total) - moves[0], onward + ending * level / GRID)
    return _refined(_refined(expected).T).T.round(_DIGITS)


def _on_grid(gpu: Floats, other: Floats, weights: Floats) -> Floats:
    """Shares each request among the four grid points around it, which keeps its mean size."""
    chance = np.zeros((GRID + 2, GRID + 2))
    gpu, other = np.minimum(gpu, GRID), np.minimum(other, GRID)
    row, column = gpu.astype(int), other.astype(int)
    for down, vertical in enumerate((1 - (gpu - row), gpu - row)):
        for across, horizontal in enumerate((1 - (other - column), other - column)):
            np.add.at(chance, (row + down, column + across), weights * vertical * horizontal)
    chance[0, 0] = 0  # It changes no state.
    kept: Floats = chance[:-1, :-1] / chance.sum()
    return kept


def _refined(table: Floats) -> Floats:
    position = np.linspace(0, GRID, FINE + 1)
    below = np.minimum(position.astype(int), GRID - 1)
    part = (position - below)[:, None]
    refined: Floats = table[below] * (1 - part) + table[below + 1] * part
    return refined
