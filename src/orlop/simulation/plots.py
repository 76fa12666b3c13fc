"""The geometry of the report's plots. The template draws them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from orlop.simulation.summary import duration

WIDTH, HEIGHT = 560, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 542, 24, 222

_TIME_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Tick(NamedTuple):
    at: float
    label: str


class Plot(NamedTuple):
    title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    marks: list[Tick]
    lines: list[str]  # The points of one polyline for each strategy.


def over_time(
    title: str, series: Sequence[list[float]], duration_s: float, marks_s: Sequence[float], *, is_share: bool
) -> Plot:
    highest = max(1, *(round(max(values), 6) for values in series))
    step = _round_step(highest / 5) if is_share else max(1, _round_step(highest / 5))
    levels = math.ceil(highest / step - 1e-9)

    def x(seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * seconds / duration_s, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / (levels * step), 1)

    step_s = _time_step(duration_s / 7)
    label = "{:.0%}" if is_share else "{:,.0f}"
    return Plot(
        title,
        [
            Tick(x(n * step_s), duration(n * step_s) if n else "0")
            for n in range(int(duration_s / step_s) + 1)
        ],
        [Tick(y(n * step), label.format(n * step)) for n in range(levels + 1)],
        [Tick(x(seconds), str(number)) for number, seconds in enumerate(marks_s, 1)],
        [_points(values, duration_s, x, y) for values in series],
    )


def _points(
    values: list[float], duration_s: float, x: Callable[[float], float], y: Callable[[float], float]
) -> str:
    step_s = duration_s / len(values)
    return " ".join(f"{x((index + 0.5) * step_s)},{y(value)}" for index, value in enumerate(values))


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))


def _time_step(least_s: float) -> float:
    return next((step for step in _TIME_STEPS_S if step >= least_s), 86400 * _round_step(least_s / 86400))
