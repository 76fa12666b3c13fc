"""`orlop doctor`."""

import sys
import textwrap

import click

from orlop.cli.output import json_option, say, show, show_json
from orlop.client import Client, Invalid
from orlop.model.units import plural
from orlop.model.views import Diagnosis


@click.command()
@click.argument("nodes", nargs=-1)
@click.option("--here", is_flag=True, help="Check this machine, before it joins. It needs no cluster.")
@json_option
def doctor(nodes: tuple[str, ...], here: bool, as_json: bool) -> None:
    """Check nodes' engines, kernels, clocks and firewalls, and that they reach each other.

    It says how to mend each fault, and exits 1 if there is one.
    """
    if here and nodes:
        raise Invalid("--here takes no nodes")
    found = [_examine_this_machine()] if here else Client(timeout_s=600).doctor(nodes)
    verdicts = [check.verdict for diagnosis in found for check in diagnosis.checks]
    if as_json:
        show_json(found)
    else:
        for diagnosis in found:
            _show(diagnosis)
        say(f"{plural(verdicts.count('fault'), 'fault')}, {plural(verdicts.count('warning'), 'warning')}")
    sys.exit("fault" in verdicts)


def _show(diagnosis: Diagnosis) -> None:
    show(diagnosis.node or "the cluster")
    for check in diagnosis.checks:
        show(f"  {check.verdict:9}{check.subject:10}{check.message}")
        if check.remedy:
            show(textwrap.indent(check.remedy, " " * 21))


def _examine_this_machine() -> Diagnosis:
    if sys.platform != "linux":
        raise Invalid("only Linux machines can be nodes")
    import asyncio

    from orlop.agent.network.checks import check_newcomer

    return asyncio.run(check_newcomer())
