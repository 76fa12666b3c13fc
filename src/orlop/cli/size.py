"""`orlop size`."""

import sys
from collections import Counter
from pathlib import Path

import click

from orlop.cli.options import SECONDS
from orlop.cli.output import amounts, json_option, say, show, show_json, show_table
from orlop.cli.project import ProjectOptions, load, print_warnings, project_options
from orlop.compose import translate
from orlop.control.sizing import Sizing, size_app
from orlop.model.errors import Invalid
from orlop.model.scaling import MachineSpec
from orlop.model.settings_file import read_types
from orlop.model.units import format_number, plural

# With nothing else to go by: the usual ladder of a cloud, with a core and its share of memory as the price.
_GENERIC = tuple(
    MachineSpec(f"{cores}c-{cores * gib}g", {"cpu": cores, "memory": cores * gib * 2**30}, price=cores * rate)
    for cores in (2, 4, 8, 16, 32, 64, 96)
    for gib, rate in ((2, 0.875), (4, 1.0), (8, 1.25))
)


@click.command()
@project_options
@click.option(
    "--types",
    type=click.Path(path_type=Path, readable=False),
    help="A YAML file of machine types, or a pool's scaling settings. By default, generic ones.",
)
@click.option("--time-limit", type=SECONDS, help="Search for this long. By default, a fixed amount of work.")
@json_option
def size(project: ProjectOptions, types: Path | None, time_limit: float | None, as_json: bool) -> None:
    """Print the cheapest set of machines that holds an app. It needs no cluster.

    Exits 1 if some replica fits no machine.
    """
    if time_limit is not None and not time_limit > 0:
        raise Invalid("--time-limit must be above 0")
    translation = translate(load(project), local=False)
    print_warnings(translation.warnings)
    kinds = read_types(types) if types else _GENERIC
    sizing = size_app(translation.deployment.app, kinds, time_limit)
    if not types:
        say("note: these types are generic, and a price of 1 is a core with 4 GiB; give yours with --types")
    if sizing.unreserved:
        say(f"warning: these reserve nothing, and so take no room: {', '.join(sizing.unreserved)}")
    show_json(sizing) if as_json else _show(sizing, {kind.name: kind for kind in kinds})
    for each in sizing.unfit:
        say(f"error: {plural(each.count, 'replica')} of {each.service} left out: {each.reason}")
    sys.exit(1 if sizing.unfit else 0)


def _show(sizing: Sizing, kinds: dict[str, MachineSpec]) -> None:
    alike = Counter((node.type, tuple(node.services.items())) for node in sizing.nodes)
    rows = [
        (
            count,
            name,
            amounts(kinds[name].resources),
            f"{count * kinds[name].price:.6g}",
            ", ".join(f"{replicas} {service}" for service, replicas in services),
        )
        for (name, services), count in alike.items()
    ]
    if rows:
        show_table(("NODES", "TYPE", "EACH HAS", "PRICE", "EACH RUNS"), rows)
        show("")
    use = ", ".join(
        f"{format_number(round(100 * part))}% of {name}" for name, part in sizing.reserved.items()
    )
    show(
        f"{plural(len(sizing.nodes), 'node')} for {sizing.price:.6g}"
        + (f", with {use} reserved" if use else "")
    )
