"""A provider that fails, and one leader's autoscaler as `orlop.server.autoscaling` drives it."""

from functools import partial
from hashlib import sha256

from msgspec.structs import replace

from orlop.control import nodes
from orlop.control.scaling import purchases
from orlop.control.scaling.autoscaler import Autoscaler, think
from orlop.control.scaling.errands import Errands, note_outcome
from orlop.model.errors import OrlopError, Unauthorized
from orlop.model.records import Machine as MachineRecord
from orlop.model.records import Pool, Purchase
from orlop.model.scaling import MachineSpec, Scaling
from orlop.model.views import JoinRequest
from orlop.simulation.provider import FakeProvider
from tests.faults.machine import Machine

_FAULTS = ("error", "lost-answer", "sold-out", "never-joins")
_RETRY_S = 1.0
_REST_S = 2.0  # Between decisions, as in a large cluster. They are the dearest thing in a run.


def scaling(random):
    """Its times are short, so that machines come and go several times in a run."""
    kinds = (MachineSpec("small", {"cpu": 2}, price=1), MachineSpec("large", {"cpu": 4, "gpu": 1}, price=1.8))
    return Scaling(
        "fake",
        types=kinds[random.randint(0, 1) :],
        zones=("x",),
        min_nodes=random.randint(0, 1),
        max_nodes=random.randint(2, 4),
        wait_time_s=2,
        idle_time_s=10,
        boot_timeout_s=30,
        settle_time_s=15,
        heal_after_s=10,
    )


class Cloud:
    """It outlives every server."""

    def __init__(self, run):
        self._run = run
        self.provider = FakeProvider(0, self._fault)

    def _fault(self, call, order):
        return next((fault for fault in _FAULTS if self._run.strikes(f"provider: {fault}")), "")

    def call(self, errand, order, answer):
        run = self._run
        run.clock.after(run.random.uniform(0.05, 2), self._act, errand, order, answer)

    def _act(self, errand, order, answer):
        run, provider, before = self._run, self.provider, list(self.provider.machines)
        try:
            if order:
                outcome = provider.buy(errand.pool, order, run.clock.now)
            elif errand.kind == "release":
                outcome = provider.release(errand.pool, errand.handles, run.clock.now)
            else:
                outcome = provider.listing(errand.pool)
        except OrlopError as error:
            outcome = error
        run.log(f"provider: {errand.kind} {order.name if order else errand.handles}: {outcome}")
        for name in before:
            if name not in provider.machines:
                run.released(name)
        for name, made in provider.machines.items():
            if name not in before:
                run.bought(made)
                if made.joins_at <= run.clock.now:
                    run.clock.after(run.random.uniform(0.5, 12), self._boot, made)
        run.clock.after(run.random.uniform(0.05, 2), answer, outcome)

    def _boot(self, made):
        run = self._run
        if made.name in self.provider.machines:
            facts = run.workload.facts(made.name, made.resources, made.order.labels)
            run.machines[made.name] = Machine(run, made.name, facts)
            self._join(run.machines[made.name], made.order.join_token)

    def _join(self, machine, token):
        """Like a real agent, it tries until it has an answer."""
        request = JoinRequest(machine.name, sha256(machine.name.encode()).hexdigest(), machine.agent.facts)

        def join(state):
            if token not in state.tokens:
                raise Unauthorized("the server does not know this token")
            nodes.join(state, request, state.tokens[token], beside_server=False)

        def answered(outcome):
            if outcome != "acknowledged":
                self._run.clock.after(5, self._join, machine, token)

        if leader := self._run.some_leader():
            if not machine.is_destroyed:
                leader.write(join, answered)
        else:
            answered("unknown")


class Scaler:
    def __init__(self, run, leader):
        self._run, self._leader = run, leader
        self._scaler, self._errands = Autoscaler(leader.state), Errands()
        self._errands.next_at = 0
        self._is_deciding = False
        self._tokens = 0

    def follow(self, changes):
        self._scaler.follow(changes)
        if any(change.kind in (Purchase, MachineRecord, Pool) for change in changes):
            self._errands.next_at = 0

    def act(self):
        """Between two cycles of the leader's."""
        now = self._leader.wall_time
        if self._errands.next_at <= now:
            for errand in self._errands.take(self._leader.state):
                self._begin(errand)
        if not self._is_deciding and self._scaler.due_at <= now:
            self._is_deciding = True
            self._leader.write(self._scaler.tend, self._tended)

    def _tended(self, outcome):
        question = self._scaler.survey(self._leader.state) if outcome == "acknowledged" else None
        if question is None:
            self._decided(outcome)
            return
        # The state moves on while the planner thinks.
        act = partial(self._scaler.act, answer=think(question))
        self._run.clock.after(self._run.random.choice([0.05, 0.5, 3]), self._leader.write, act, self._decided)

    def _decided(self, outcome):
        if outcome != "acknowledged":
            self._scaler.try_again(_RETRY_S)
        self._run.clock.after(_REST_S, setattr, self, "_is_deciding", False)

    def _begin(self, errand):
        answer, orders = partial(self._store, errand), []
        if errand.kind != "buy":
            self._run.cloud.call(errand, None, answer)
            return
        self._tokens += 1
        token = sha256(f"{self._leader.epoch} {self._tokens}".encode()).hexdigest()

        def prepared(outcome):
            if outcome == "acknowledged" and orders[0] and self._leader.is_current:
                self._run.cloud.call(errand, replace(orders[0], join_token=token), answer)
            else:
                self._run.clock.after(_RETRY_S, self._errands.finished, errand)

        self._leader.write(lambda state: orders.append(purchases.prepare(state, errand.key, token)), prepared)

    def _store(self, errand, outcome):
        def answered(fate):
            if fate == "acknowledged":
                self._errands.finished(errand)
            else:
                self._run.clock.after(_RETRY_S, self._store, errand, outcome)

        if not self._leader.is_over:
            self._leader.write(partial(note_outcome, errand=errand, outcome=outcome), answered)
