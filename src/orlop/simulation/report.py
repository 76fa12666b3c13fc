"""A comparison as one HTML file, which has no script and loads nothing."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from orlop.simulation import plots, summary
from orlop.simulation.meter import Timeline
from orlop.simulation.outcome import Comparison


def render(comparison: Comparison, timelines: Sequence[Timeline], work: str) -> str:
    environment = Environment(
        loader=PackageLoader("orlop.simulation", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = groupby(summary.lines(comparison), key=lambda line: line.section)
    return environment.get_template("report.html.jinja").render(
        comparison=comparison,
        outcomes=comparison.outcomes,
        work=work,
        headline=summary.headline(comparison),
        sections=[(section, list(lines)) for section, lines in sections],
        plots=list(_plots(comparison, timelines)),
        frame=plots,
    )


def _plots(comparison: Comparison, timelines: Sequence[Timeline]) -> Iterator[plots.Plot]:
    marks_s = [fault.time_s for fault in comparison.outcomes[0].faults]

    def plot(title: str, series: list[list[float]], *, is_share: bool = False) -> plots.Plot:
        return plots.over_time(title, series, comparison.duration_s, marks_s, is_share=is_share)

    yield plot("Nodes in use", [timeline.nodes_in_use for timeline in timelines])
    yield plot("Tasks waiting for a node", [timeline.waiting for timeline in timelines])
    for name in comparison.resources:
        series = [timeline.reserved[name] for timeline in timelines]
        if any(map(any, series)):
            yield plot(f"Reserved {name}, of the nodes in use", series, is_share=True)
