"""`orlop rebalance`, as it is asked and answered."""

from collections.abc import Sequence

from orlop.control import steering
from orlop.control.apps import find_services
from orlop.control.nodes import find_pool
from orlop.control.planner import Picture
from orlop.control.rebalancing import Proposal, Scope, begin
from orlop.control.scaling.survey import Survey
from orlop.control.state import State
from orlop.model.errors import Conflict, NotFound
from orlop.model.units import plural
from orlop.model.views import MoveView, RebalanceRequest


def question(state: State, request: RebalanceRequest, survey: Survey | None = None) -> tuple[Picture, Scope]:
    pools = frozenset([find_pool(state, request.pool).id] if request.pool else state.pools)
    if request.app:
        find_services(state, request.app, [])
    labels = request.labels.items()
    if labels and not any(labels <= node.all_labels.items() for node in state.nodes.values()):
        raise NotFound("no node has those labels", "See `orlop node ls`.")
    return (survey or Survey(state)).picture(), Scope(pools, pools, pools, request.app, request.labels)


def answer(state: State, proposals: Sequence[Proposal], dry_run: bool) -> list[MoveView]:
    if count := steering.moves_under_way(state):
        raise Conflict(f"{plural(count, 'earlier move')} must end first", "See `orlop events`.")
    found = []
    for move, cause, _ in proposals if dry_run else begin(state, proposals):
        if task := state.tasks.get(move.work):
            app, _, name = task.service.partition("/")
            found.append(MoveView(task.id, app, name, task.slot, move.source, move.target, cause))
    return sorted(found, key=lambda view: (view.app, view.service, view.slot))
