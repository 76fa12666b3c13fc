"""When to decide, and what becomes of a decision. The server and the simulator drive it alike:

- Once `due_at` has come: write `tend` and read `survey`. If that asks anything, `think` and write `act`.
- After every commit: `follow`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orlop.control import rebalancing, steering
from orlop.control.planner import Decision, Picture, plan
from orlop.control.planner.picture import Move
from orlop.control.scaling import healer, purchases, releases
from orlop.control.scaling.survey import SAMPLE_TRUSTED_S, Survey
from orlop.control.state import Change, State
from orlop.control.tasks import is_lost
from orlop.model.records import Machine, Node, NodeState, Pool, Purchase, Service, Supplier, Task, Volume

_GATHER_S = 1.0  # What changes within this is decided on together.
# A decision looks at every node, so a large cluster gathers for longer, unless work has begun to wait.
_TASKS_PER_S, _LONGEST_GATHER_S = 200, 30.0
_JUST_AFTER_S = 0.001
_STEADY_S = 10.0  # Nodes often join or return in numbers, so rebalancing waits until none has for this long.
_RELEVANT = (Task, Node, Service, Pool, Volume, Machine, Purchase, Supplier)


class Question(NamedTuple):
    picture: Picture
    scope: rebalancing.Scope | None


class Answer(NamedTuple):
    question: Question
    moves: list[rebalancing.Proposal]
    decision: Decision | None  # None if the moves come first.


def think(question: Question) -> Answer:
    """The long part. It reads no state. A move is cheaper than a machine, so moves are tried first."""
    moves = rebalancing.propose(question.picture, question.scope) if question.scope else []
    return Answer(question, moves, None if moves else plan(question.picture))


class Autoscaler:
    def __init__(self, state: State) -> None:
        self._state = state
        self._unsettled: dict[str, float] = {}  # By pool, when a node last joined or returned.
        self._start_timing()
        self._served: dict[str, list[Move]] = {}  # By service, the moves that make room for it.
        self._moves_failed = False  # Then the planner has the next turn, lest moves keep it waiting.
        self._told = [service.id for service in state.services.values() if service.supply]

    def _start_timing(self) -> None:
        state = self._state
        self.surveyor = Survey(state)
        self._tend_at = self._plan_at = state.now
        self._unsettled = dict.fromkeys(self._unsettled, state.now)
        self._rewinds = state.agenda.rewinds

    @property
    def due_at(self) -> float:
        has_work = any(pool.scaling or pool.rebalance for pool in self._state.pools.values())
        return min(self._tend_at, self._plan_at) if has_work or self._told else math.inf

    def follow(self, changes: Sequence[Change]) -> None:
        now = self._state.now
        if self._rewinds != self._state.agenda.rewinds:
            self._start_timing()
        self.surveyor.follow(changes)
        if any(change.kind in _RELEVANT for change in changes):
            self._tend_at = min(self._tend_at, now + _GATHER_S)
            self._plan_at = min(self._plan_at, now + self._gather_s(changes))
        for kind, key, before, after in changes:
            if kind is Pool and after and after.rebalance and not (before and before.rebalance):
                self._unsettled[key] = now
            elif kind is Node and after and after.condition == "ready":
                # One that was only suspect has lost no task.
                was_out = before and before.condition not in ("ready", NodeState.SUSPECT)
                is_swap = key in self._state.machines and self._state.machines[key].replaces
                if (was_out or (before is None and not is_swap)) and self._state.pools[after.pool].rebalance:
                    self._unsettled[after.pool] = now

    def _gather_s(self, changes: Sequence[Change]) -> float:
        state = self._state
        usual = min(_GATHER_S + len(state.tasks) / _TASKS_PER_S, _LONGEST_GATHER_S)
        if any(change.kind is Pool or change.kind is Supplier for change in changes):
            return _GATHER_S
        if any(kind is Service and _waits_for_more(before, after) for kind, _, before, after in changes):
            scalings = [pool.scaling for pool in state.pools.values() if pool.scaling]
            waits = [each.wait_time_s for each in scalings]
            waits += [g.wait_time_s for each in scalings for g in each.groups if g.wait_time_s is not None]
            return min(usual, max(_GATHER_S, min(waits, default=0) + _JUST_AFTER_S))
        return usual

    @property
    def is_planning(self) -> bool:
        """Whether the next survey will ask anything, and so is worth catching up for."""
        return self._plan_at <= self._state.now

    def try_again(self, in_s: float) -> None:
        self._tend_at = self._plan_at = self._state.now + in_s

    def tend(self, state: State) -> None:
        """The steps that need no planner."""
        survey = self.surveyor
        self._tend_at = min(
            purchases.expire(state, survey.up_since),
            healer.heal(state, survey.lost_at, survey.up_since),
            releases.follow(state),
        )

    def survey(self, state: State) -> Question | None:
        if self._plan_at > state.now:
            return None
        ends = [shortage.until for each in state.suppliers.values() for shortage in each.shortages.values()]
        ends += [
            time + SAMPLE_TRUSTED_S for each in state.suppliers.values() for time in each.sampled_at.values()
        ]
        steady = [since + _STEADY_S for since in self._unsettled.values()]
        self._plan_at = min((time for time in (*ends, *steady) if time > state.now), default=math.inf)
        self._served = {
            key: moves
            for key, moves in self._served.items()
            if any(_is_under_way(state, move) for move in moves)
        }
        return Question(self.surveyor.picture(self._served), self._scope(state))

    def act(self, state: State, answer: Answer) -> None:
        picture, scope = answer.question
        begun = rebalancing.begin(state, answer.moves)
        self._moves_failed = bool(answer.moves) and not begun
        for proposal in begun:
            if proposal.service:
                self._served.setdefault(proposal.service, []).append(proposal.move)
        for pool in scope.spread if scope else ():
            if self._unsettled.get(pool, math.inf) + _STEADY_S <= picture.now:
                del self._unsettled[pool]
        now_set = {pool.id: pool.scaling for pool in state.pools.values() if pool.scaling}
        if answer.decision is None or now_set != {supply.pool: supply.scaling for supply in picture.supplies}:
            self._plan_at = min(self._plan_at, state.now + _GATHER_S)
            return
        self._carry_out(state, answer.decision)

    def _carry_out(self, state: State, decision: Decision) -> None:
        for buy in decision.buy:
            # Work that has been placed or removed while the planner ran needs no machine.
            if not buy.planned or any(_may_still_wait(state, key, buy.pool) for key in buy.planned):
                purchases.begin(state, buy)
        for release in decision.release:
            releases.begin(state, release)
        for key in (*self._told, *decision.waiting):
            if key in state.services:
                state.annotate(key, supply=decision.waiting.get(key, ""))
        self._told = list(decision.waiting)
        if decision.growing != state.findings.decision.growing:
            state.agenda.room_changed = True  # The waiver holds only while a pool can grow.
        state.findings.decision = decision
        self._plan_at = min(self._plan_at, decision.next_at)

    def _scope(self, state: State) -> rebalancing.Scope | None:
        automatic = frozenset(pool.id for pool in state.pools.values() if pool.rebalance)
        waiving = frozenset(pool.id for pool in state.pools.values() if pool.scaling and pool.scaling.waive)
        for pool in self._unsettled.keys() - automatic:
            del self._unsettled[pool]
        steady = frozenset(pool for pool, since in self._unsettled.items() if since + _STEADY_S <= state.now)
        room = automatic if state.agenda.queue else frozenset()
        if state.moving_to or self._moves_failed or not (steady or room or waiving):
            return None
        return rebalancing.Scope(
            steady, room, waiving | steady, is_cautious=True, spared=steering.spared(state)
        )


def _waits_for_more(before: Service | None, after: Service | None) -> bool:
    if not (after and after.waiting):
        return False
    return not (before and before.waiting) or after.progress.pending > before.progress.pending


def _is_under_way(state: State, move: Move) -> bool:
    task = state.tasks.get(move.work)
    return task is not None and bool(task.move_to) and not is_lost(state, task)


def _may_still_wait(state: State, service_id: str, pool: str) -> bool:
    scaling = state.pools[pool].scaling
    return service_id in state.agenda.queue or bool(scaling and scaling.waive)
