"""Drives the real autoscaler in a world, as the server does, and boots the fake provider's machines."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orlop.control import nodes
from orlop.control.core import Plan
from orlop.control.scaling import purchases
from orlop.control.scaling.autoscaler import Answer, Autoscaler, Question, think
from orlop.control.scaling.errands import Errand, Errands, Outcome, note_outcome
from orlop.model.errors import OrlopError, Unavailable
from orlop.model.node import NodeFacts
from orlop.model.records import Machine, Pool, Purchase
from orlop.model.validation import DRIVERS
from orlop.model.views import JoinRequest
from orlop.simulation.provider import FakeMachine, FakeProvider

if TYPE_CHECKING:
    from orlop.simulation.world import World

_NEVER = float("inf")
_RETRY_S = 1.0
_ANSWER_S = 0.5  # From when a provider acts until its answer is stored. A crash in between loses the answer.


class Scaler:
    def __init__(self, world: "World") -> None:
        self._world = world
        self.provider = FakeProvider()
        self.think: Callable[[Question], Answer] = think  # Another policy may be put in its place.
        self._tokens = 0
        self._boots_at = _NEVER

    def restart(self) -> None:
        """All that a server would lose."""
        self._scaler, self._errands = Autoscaler(self._world.state), Errands()
        self._errands.next_at = 0
        self._answers: list[tuple[float, Errand, Outcome]] = []
        self._resume_at = 0.0

    def committed(self, plan: Plan) -> None:
        self._scaler.follow(plan.changes)
        if any(change.kind in (Purchase, Machine, Pool) for change in plan.changes):
            self._errands.next_at = 0

    @property
    def next_due(self) -> float:
        answer_at = self._answers[0][0] if self._answers else _NEVER
        return max(
            self._resume_at, min(self._scaler.due_at, self._errands.next_at, answer_at, self._boots_at)
        )

    def step(self) -> None:
        world = self._world
        if self.next_due > world.now:
            return
        try:
            self._store_answers()
            self._boot()
            if self._scaler.due_at <= world.now:
                self._decide()
            if self._errands.next_at <= world.now:
                for errand in self._errands.take(world.state):
                    self._run(errand)
        except Unavailable:
            self._resume_at = world.now + _RETRY_S

    def _decide(self) -> None:
        world, scaler = self._world, self._scaler
        try:
            world.write(scaler.tend, "")
            if question := scaler.survey(world.state):
                world.write(partial(scaler.act, answer=self.think(question)), "")
        except Unavailable:
            scaler.try_again(_RETRY_S)
            raise

    def _store_answers(self) -> None:
        while self._answers and self._answers[0][0] <= self._world.now:
            _, errand, outcome = self._answers[0]
            self._world.write(partial(note_outcome, errand=errand, outcome=outcome), "")
            self._answers.pop(0)
            self._errands.finished(errand)

    def _run(self, errand: Errand) -> None:
        world, provider, order = self._world, self.provider, None
        if errand.kind == "buy":
            self._tokens += 1
            token = sha256(f"join {self._tokens}".encode()).hexdigest()
            with suppress(Unavailable):
                order = world.write(partial(purchases.prepare, key=errand.key, token_id=token), "")
            if order is None:
                self._errands.finished(errand)
                self._resume_at = world.now + _RETRY_S
                return
            order = replace(order, join_token=token)
        outcome: Outcome
        try:
            if order:
                outcome = provider.buy(errand.pool, order, world.now)
            elif errand.kind == "release":
                outcome = provider.release(errand.pool, errand.handles, world.now)
            else:
                outcome = provider.listing(errand.pool)
        except OrlopError as error:
            outcome = error
        for name in errand.handles:
            if name in world.agents and name not in provider.machines:
                world.power_off(name)
                world.destroy(name)
        self._answers.append((world.now + _ANSWER_S, errand, outcome))
        self._note_next_boot()

    def _boot(self) -> None:
        if self._boots_at <= self._world.now:
            for machine in [m for m in self.provider.machines.values() if m.joins_at <= self._world.now]:
                self._join(machine)
                machine.joins_at = _NEVER
            self._note_next_boot()

    def _note_next_boot(self) -> None:
        self._boots_at = min(
            (machine.joins_at for machine in self.provider.machines.values()), default=_NEVER
        )

    def _join(self, machine: FakeMachine) -> None:
        world, name = self._world, machine.name
        facts = NodeFacts(name, name, "linux/amd64", dict(machine.resources), {}, DRIVERS)
        request = JoinRequest(name, sha256(name.encode()).hexdigest(), facts)
        if token := world.state.tokens.get(machine.order.join_token):
            try:
                world.write(partial(nodes.join, request=request, token=token, beside_server=False), "")
            except Unavailable:
                raise
            except OrlopError:
                return  # Its agent is refused, and gives up.
            world.start_agent(name, facts)
