"""A comparison as lines of figures, one for each strategy. The terminal and the report show the same."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from orlop.model.units import format_amount, format_number, plural
from orlop.simulation.outcome import Comparison, Outcome, Recovery

Best = Callable[[list[float]], float] | None


class Line(NamedTuple):
    section: str
    label: str
    texts: list[str]
    best: list[bool]  # All false where strategies tie, or where neither more nor less is better.


def duration(seconds: float) -> str:
    """In up to two units, since 3h would hide the difference between two strategies."""
    if seconds < 120:
        return f"{format_number(round(seconds, 1))}s"
    units = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
    index = next(index for index, (_, length) in enumerate(units) if seconds >= length)
    (large, large_s), (small, small_s) = units[index : index + 2]
    whole, rest = divmod(round(seconds / small_s), large_s // small_s)
    return f"{whole}{large}{rest}{small}" if rest else f"{whole}{large}"


def headline(comparison: Comparison) -> str:
    amounts = (
        f"{format_amount(name, total) if name == 'memory' else f'{total:,.12g}'} {name}"
        for name, total in comparison.resources.items()
    )
    if not comparison.nodes:
        return f"From no nodes, over {duration(comparison.duration_s)}"
    return f"{plural(comparison.nodes, 'node')} ({', '.join(amounts)}) over {duration(comparison.duration_s)}"


def recovery(found: Recovery) -> str:
    if found.note:
        return "no effect"
    if found.recovery_s is None:
        return f"{found.not_recovered:,} of {found.hit:,} not back"
    return f"{duration(found.recovery_s)} ({plural(found.hit, 'task')})" if found.hit else "none hit"


def lines(comparison: Comparison) -> Iterator[Line]:
    outcomes = comparison.outcomes
    figures = [list(_figures(outcome)) for outcome in outcomes]
    for row in zip(*figures, strict=True):
        section, label, _, _, best = row[0]
        known = [figure.value for figure in row if figure.value is not None]
        if not known:
            continue
        texts = [figure.text for figure in row]
        winner = best(known) if best and len(set(known)) > 1 else None
        winning = {figure.text for figure in row if winner is not None and figure.value == winner}
        yield Line(section, label, texts, [text in winning and len(set(texts)) > 1 for text in texts])


class _Figure(NamedTuple):
    section: str
    label: str
    value: float | None
    text: str
    best: Best


def _figures(outcome: Outcome) -> Iterator[_Figure]:
    def count(section: str, label: str, value: float, best: Best) -> _Figure:
        return _Figure(
            section, label, value, f"{value:,}" if isinstance(value, int) else f"{value:,.1f}", best
        )

    def share(section: str, label: str, value: float | None, best: Best) -> _Figure:
        return _Figure(section, label, value, "-" if value is None else f"{value:.1%}", best)

    yield count("Tasks", "placed", outcome.placed, max)
    yield count("Tasks", "left waiting", outcome.left_waiting, min)
    yield count("Tasks", "preempted", outcome.preemptions, min)
    yield count("Tasks", "moved or replaced", outcome.moves, min)
    waits = outcome.waits
    ranks = {"median": waits.p50_s, "p90": waits.p90_s, "p99": waits.p99_s, "longest": waits.max_s}
    for label, seconds in ranks.items():
        yield _Figure("Wait for a node", label, seconds, duration(seconds), min)
    yield count("Nodes in use", "mean", outcome.nodes_in_use_mean, min)
    yield count("Nodes in use", "peak", outcome.nodes_in_use_peak, min)
    yield count("Nodes in use", "node-hours", outcome.node_hours, min)
    if outcome.cost is not None and outcome.machines_bought is not None:
        yield count("Machines", "bought", outcome.machines_bought, None)
        yield _Figure("Machines", "cost", outcome.cost, f"{outcome.cost:,.2f}", min)
    for name, reserved in outcome.reserved.items():
        yield share("Reserved", f"{name}, mean", reserved.mean, None)
        yield share("Reserved", f"{name}, peak", reserved.peak, None)
        yield share("Reserved", f"{name}, of nodes in use", reserved.of_nodes_in_use, max)
    yield share("Share of a service", "on its fullest node", outcome.spread.node, min)
    yield share("Share of a service", "in its fullest zone", outcome.spread.zone, min)
    for found in outcome.faults:
        seconds = float("inf") if found.recovery_s is None else found.recovery_s
        yield _Figure("Time to recover", found.fault, seconds, recovery(found), min)
