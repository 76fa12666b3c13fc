"""Which task each process belongs to, without the help of cgroups.

A process can leave its process group and its session, clear its environment and lose its parent. But a task's
command is a subreaper, so all that it starts stays among its descendants for as long as it lives. When it
ends they fall to the keeper, a subreaper too. A child of the keeper that the keeper did not start is
therefore a leftover. Its session or environment usually says whose; if not, it is of whatever has just ended.
"""

import os
from collections.abc import Collection

from . import ROOT_VARIABLE, cgroups, processes
from .processes import Table
from .run import Run


def claim_orphans(table: Table, runs: Collection[Run], heir: Run | None) -> None:
    """Adds each child of ours that no run knows to the family it came from, or else to that of `heir`."""
    children = table.children.get(os.getpid(), ())
    if not children:
        return
    known = {member for run in runs for member in run.family.items()}
    by_session = {run.session: run for run in runs}
    by_root = {run.root: run for run in runs}
    for child in children:
        if (child.pid, child.start) not in known:
            owner = by_session.get(child.session) or by_root.get(processes.variable(child.pid, ROOT_VARIABLE))
            if owner := owner or heir:
                owner.family[child.pid] = child.start


def claim_strays(table: Table, runs: Collection[Run]) -> None:
    """Does the like for adopted runs, whose orphans fall to init and must be sought among all processes."""
    by_session = {run.session: run for run in runs}
    by_root = {run.root: run for run in runs}
    for process in table.processes.values() if runs else ():
        owner = by_session.get(process.session) or by_root.get(processes.variable(process.pid, ROOT_VARIABLE))
        if owner:
            owner.family[process.pid] = process.start
    for run in runs:
        if run.command_over:
            run.session = None


def refresh(table: Table, run: Run) -> None:
    """Brings a run's family up to date."""
    for path in run.facts["cgroups"]:
        for pid in cgroups.members(path):
            if member := table.processes.get(pid):
                run.family[pid] = member.start
    run.family = table.family(run.family)
