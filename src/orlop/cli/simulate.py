"""`orlop simulate`."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from orlop.cli.options import AMOUNT, SECONDS, SIZE, pairs, resources
from orlop.cli.output import json_option, say, show, show_json, show_table
from orlop.cli.project import ProjectOptions, load, print_warnings, project_options
from orlop.client import Client
from orlop.compose import translate
from orlop.model.constraints import STRATEGIES
from orlop.model.errors import Invalid
from orlop.model.settings_file import read_scaling
from orlop.model.spec import AppSpec
from orlop.model.units import plural
from orlop.model.validation import check_strategy
from orlop.simulation import report, summary
from orlop.simulation.faults import parse_fault, read_faults
from orlop.simulation.fleets import Fleet
from orlop.simulation.outcome import Comparison
from orlop.simulation.scenario import CURRENT, Scenario, run
from orlop.simulation.traces import read_trace
from orlop.simulation.world import new_node

_PATH = click.Path(path_type=Path, dir_okay=False)
_QUIET_S = 1.0  # A shorter run shows no progress.
_LONGEST_S = 20 * 365 * 86400


@click.command()
@project_options
@click.option("--trace", type=_PATH, help="A CSV file of work that arrives and ends.")
@click.option("--snapshot", is_flag=True, help="Begin with the live cluster's pools, nodes and work.")
@click.option(
    "--nodes",
    metavar="N|FILE",
    multiple=True,
    help="So many alike nodes, or a CSV, YAML or JSON file of nodes.",
)
@click.option("--cpus", type=AMOUNT, help="Of each alike node.  [default: 8]")
@click.option("--memory", type=SIZE, help="Of each alike node.  [default: 32G]")
@click.option("--gpus", type=click.IntRange(0), metavar="N", help="Of each alike node.")
@click.option("--resource", metavar="NAME=AMOUNT", multiple=True, help="Any other resource of theirs.")
@click.option("--label", metavar="KEY=VALUE", multiple=True, help="A label of theirs.")
@click.option("--zones", metavar="A,B,...", help="The zones that they are dealt out over.")
@click.option("--scaling", type=_PATH, help="Scaling settings for the default pool, with prices by the hour.")
@click.option(
    "--boot-time", type=SECONDS, default=120, show_default=True, help="What a bought machine takes."
)
@click.option("--fault", "faults", metavar="FAULT", multiple=True, help="Such as '10m lose zone=a for 5m'.")
@click.option("--faults", "fault_file", type=_PATH, help="A file of faults, one a line.")
@click.option("--strategy", "strategies", metavar="NAME", multiple=True, help="One to try. By default, all.")
@click.option("--until", type=SECONDS, help="When to end. By default, 5m after the last thing that is due.")
@click.option("--start-time", type=SECONDS, default=0, show_default=True, help="What a task takes to start.")
@click.option("--job-time", type=SECONDS, default=60, show_default=True, help="How long a Compose job runs.")
@click.option("--seed", type=int, default=0, show_default=True, help="One seed always gives the same output.")
@click.option("--html", type=_PATH, help="Also write a report with plots to this file.")
@json_option
def simulate(
    project: ProjectOptions,
    trace: Path | None,
    snapshot: bool,
    nodes: tuple[str, ...],
    scaling: Path | None,
    boot_time: float,
    faults: tuple[str, ...],
    fault_file: Path | None,
    strategies: tuple[str, ...],
    until: float | None,
    start_time: float,
    job_time: float,
    seed: int,
    html: Path | None,
    as_json: bool,
    **alike: Any,
) -> None:
    """Compare strategies by running the real scheduler on a fake clock. No cluster changes.

    The work is a Compose project, a trace, what the live cluster runs, or several of these.

    \b
    Faults:
      TIME lose NODE|LABEL=VALUE [for DURATION]     TIME kill SERVICE[.SLOT]
      TIME drain NODE|LABEL=VALUE [for DURATION]    TIME scale SERVICE=N
      TIME restart-server
    """
    if html and not html.parent.is_dir():
        raise Invalid(f"--html: there is no folder {html.parent}")
    names = _strategies(strategies, snapshot)
    live = Client().snapshot() if snapshot else None
    fleet = Fleet()
    if live:
        fleet.add_snapshot(live)
    _add_nodes(fleet, nodes, **alike)
    settings = read_scaling(scaling) if scaling else None
    if settings and not settings.types:
        raise Invalid(f"{scaling} has no machine types, so nothing says what would be bought")
    if not (fleet.nodes or settings):
        raise Invalid(
            "there are no nodes to simulate", "Give --nodes N, --nodes FILE, --snapshot or --scaling."
        )
    has_project = project != ProjectOptions() or not (trace or snapshot)
    app = _app(project, local=snapshot and Client().cluster().local) if has_project else None
    arrivals = read_trace(trace, _warn) if trace else []
    scenario = Scenario(fleet, live, app, arrivals, (), until, start_time, job_time, seed)
    scenario = dataclasses.replace(scenario, scaling=settings, boot_s=boot_time)
    scenario = _with_faults(scenario, faults, fault_file)
    _check(scenario)
    with _progress(names) as advance:
        runs = [run(scenario, name, partial(advance, name)) for name in names]
    outcomes = [found.outcome for found in runs]
    comparison = Comparison(len(fleet.nodes), scenario.resources, scenario.duration_s, seed, outcomes)
    (show_json if as_json else _show)(comparison)
    if html:
        parts = ["the live cluster" if live else "", app.name if app else "", trace.name if trace else ""]
        work = " and ".join(filter(None, parts))
        html.write_text(
            report.render(comparison, [found.timeline for found in runs], work), "utf-8", "replace"
        )
        say(f"Wrote {html}")


def _warn(text: str) -> None:
    say(f"warning: {text}")


def _strategies(given: tuple[str, ...], snapshot: bool) -> list[str]:
    names = list(dict.fromkeys(name.strip() for text in given for name in text.split(",")))
    for name in names:
        if name != CURRENT:
            check_strategy(name)
    return names or [*[CURRENT] * snapshot, *STRATEGIES]


def _add_nodes(
    fleet: Fleet,
    sources: tuple[str, ...],
    cpus: float | None,
    memory: float | None,
    gpus: int | None,
    resource: tuple[str, ...],
    label: tuple[str, ...],
    zones: str | None,
) -> None:
    amounts = resources(resource, cpu=cpus, memory=memory, gpu=gpus)
    like = new_node("node", {"cpu": 8, "memory": 32 * 2**30} | amounts, pairs(label))
    counts = [source for source in sources if source.removeprefix("-").isdecimal()]
    if (amounts or label or zones) and not counts:
        raise Invalid("--cpus, --memory and the like describe alike nodes", "Say how many with --nodes N.")
    for source in sources:
        if source in counts:
            fleet.add_alike(like, int(source), (zones or "").replace(",", " ").split())
        else:
            fleet.add_file(Path(source), _warn)


def _app(project: ProjectOptions, *, local: bool) -> AppSpec:
    translation = translate(load(project), local=local)
    print_warnings(translation.warnings)
    return translation.deployment.app


def _with_faults(scenario: Scenario, texts: tuple[str, ...], path: Path | None) -> Scenario:
    targets = scenario.targets
    faults = [parse_fault(text, targets) for text in texts] + (read_faults(path, targets) if path else [])
    return dataclasses.replace(scenario, faults=sorted(faults, key=lambda fault: fault.time_s))


def _check(scenario: Scenario) -> None:
    duration_s = scenario.duration_s
    if not 1 <= duration_s <= _LONGEST_S:
        raise Invalid("a simulation lasts from a second to twenty years", "Set its end with --until.")
    for fault in scenario.faults:
        if fault.time_s > duration_s:
            _warn(f"the fault {fault.text!r} comes after the end, and is left out")
    if own := [spec.name for _, spec in scenario.specs() if spec.placement.strategy]:
        say(f"note: services that name a strategy keep it: {', '.join(dict.fromkeys(own[:10]))}")


@contextmanager
def _progress(names: Sequence[str]) -> Iterator[Callable[[str, float], None]]:
    """Bars on a terminal. Elsewhere, such as in a CI log, a line every ten seconds."""
    console = Console(stderr=True)
    bars = Progress(console=console, transient=True)
    ids = {name: bars.add_task(name, total=1, start=False) for name in names}
    due = time.monotonic() + (_QUIET_S if console.is_interactive else 10)

    def advance(name: str, share: float) -> None:
        nonlocal due
        bars.start_task(ids[name])
        bars.update(ids[name], completed=share)
        if time.monotonic() >= due:
            due = time.monotonic() + 10
            if console.is_interactive:
                bars.start()
            else:
                say(f"Simulating {name}: {share:.0%}")

    try:
        yield advance
    finally:
        if console.is_interactive:
            bars.stop()


def _show(comparison: Comparison) -> None:
    outcomes = comparison.outcomes
    rows, section = [], ""
    for line in summary.lines(comparison):
        rows.append(["" if line.section == section else line.section, line.label, *line.texts])
        section = line.section
    show(f"{summary.headline(comparison)}\n")
    show_table(["", "", *(outcome.strategy.upper() for outcome in outcomes)], rows)
    notes = [
        f"{outcome.strategy}: {plural(queue.tasks, 'task')} of {queue.service} left waiting: {queue.reason}"
        for outcome in outcomes
        for queue in outcome.unplaced[:1]
    ]
    notes += dict.fromkeys(f"{f.fault}: {f.note}" for outcome in outcomes for f in outcome.faults if f.note)
    if notes:
        show("\n".join(["", *notes]))
