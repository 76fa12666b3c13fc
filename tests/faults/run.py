"""One seed: commands and faults among which the cluster must stay safe, then calm in which it must mend."""

from collections import Counter
from functools import partial
from hashlib import sha256
from itertools import chain
from random import Random

import msgspec

from orlop.control import freezing, hooks
from orlop.control.settings import Settings
from orlop.model.records import Event, Intent, Node, Service, Task
from orlop.model.status import Desired
from orlop.simulation.driver import Store as GuestStore
from tests.faults import checkers, convergence
from tests.faults.clock import Clock, Violation
from tests.faults.cloud import Cloud
from tests.faults.leader import Leader
from tests.faults.nemesis import Nemesis
from tests.faults.outside import Outside, hook
from tests.faults.store import Store
from tests.faults.users import Operator
from tests.faults.workload import Workload

_ACTS = 30
_LOOK_S = 4.0
_PATIENCE_S = 400


class Run:
    def __init__(self, seed, show=None):
        """`show` is given each line of the run's story."""
        self.random, self.clock, self._show = Random(seed), Clock(), show
        self.settings = Settings(kept_events=50, kept_revisions=self.random.choice([3, 10]))
        self.skew_s = 0.0  # Of the servers' wall clocks.
        self.is_stormy = False
        self.seen = Counter()  # Faults that struck, and rare paths that were taken.
        self._digest = sha256()
        self.machines, self.leaders, self._running = {}, [], {}
        self.guest_store = GuestStore("shared")
        self.standing_hooks = self.random.choice([(), (), ("first",), ("first", "second")])
        self.has_provider, self.cloud = self.random.random() < 0.3, Cloud(self)
        self.store, self.outside, self.workload = Store(self), Outside(self), Workload(self)
        self.nemesis, self.operator = Nemesis(self), Operator(self)
        self.writes, self.orders, self.hooks = (
            checkers.Writes(self),
            checkers.Orders(self),
            checkers.Hooks(self),
        )
        self.fleet = checkers.Machines(self)
        others = (checkers.Capacity, checkers.Budget, checkers.NeverTwice)
        self._checkers = [self.writes, self.hooks, *(checker(self) for checker in others)]

    def play(self):
        """Returns a digest of all that happened."""
        self._set_up()
        self._storm()
        self._calm()
        return self._digest.hexdigest()

    def _set_up(self):
        self.elect()
        self.clock.advance(1)
        for index, name in enumerate(self.standing_hooks):
            self.operator.write("set a hook", partial(hooks.set_hook, hook=hook(name, after_start=not index)))
        self.operator.set_up_pool()
        for _ in range(self.random.randint(1, 2) if self.has_provider else self.random.randint(3, 5)):
            self.operator.add_node()
        self.operator.deploy(list(self.workload.specs), "v1")
        self.clock.advance(self.random.choice([1, 12]))

    def _storm(self):
        self.is_stormy, random = True, self.random
        share_of_faults = random.uniform(0.2, 0.6)
        for _ in range(_ACTS):
            act = random.choice((self.nemesis if random.random() < share_of_faults else self.operator).acts)
            self.note(act.__name__)
            act()
            self.clock.advance(random.choice([0, 0.02, 0.5, 2, 5, 15]) * random.uniform(0.5, 1.5))

    def _calm(self):
        self.log("the faults stop")
        self.is_stormy = False
        self.nemesis.heal()
        self._await(self._dead_nodes, convergence.disagreements, convergence.oversights)
        self.log("the operator opens all nodes, and deploys again what has failed")
        tables = self.store.tables
        for name in [node.id for node in tables[Node].values() if node.availability != "active"]:
            self.operator.uncordon(name)
        if failed := [
            s.name for s in tables[Service].values() if s.rollout.state == "failed" or s.rollout.failed_tasks
        ]:
            self.operator.deploy(failed, "mended")
        self._await(self._frozen, convergence.disagreements, convergence.shortfalls, convergence.oversights)
        if self.random.random() < 0.3:
            self.log("the operator removes everything")
            for service in list(tables[Service].values()):
                self.operator.remove(service.name)
            self._await(convergence.leftovers, convergence.disagreements)

    def _dead_nodes(self, run):
        self.operator.give_up_nodes()
        gone = [name for name, machine in self.machines.items() if machine.is_destroyed]
        return (f"the destroyed {name} cannot be removed" for name in gone if name in self.store.tables[Node])

    def _frozen(self, run):
        for task in list(self.store.tables[Task].values()):
            name = task.service.partition("/")[2]
            if (
                task.desired is Desired.RUN
                and self.store.tables[Service][task.service].intent is Intent.RUNNING
            ):
                if task.is_saved:
                    self.operator.thaw_or_freeze(freezing.resume, name)
                    yield f"{task.id} cannot be resumed"
                elif task.status.paused:
                    self.operator.thaw_or_freeze(freezing.unpause, name)
                    yield f"{task.id} cannot be unpaused"

    def _await(self, *checks):
        end, problems = self.clock.now + _PATIENCE_S, Counter(["there is no leader at rest"])
        while self.clock.now < end:
            self.clock.advance(_LOOK_S)
            if self.leader and self.leader.is_at_rest:
                problem = next(chain.from_iterable(check(self) for check in checks), None)
                if problem is None:
                    return
                problems[problem] += 1
        for record in (*self.store.tables[Node].values(), *self.store.tables[Task].values()):
            self.log(f"in the end: {_describe(type(record), record.id, None, record) or record}")
        raise Violation("convergence", problems.most_common(1)[0][0])

    @property
    def leader(self):
        return next((leader for leader in self.leaders if leader.epoch == self.store.epoch), None)

    def some_leader(self):
        """Agents and clients may find one that has been deposed."""
        leaders = self.leaders if self.is_stormy else filter(None, [self.leader])
        serving = [leader for leader in leaders if leader.is_open]
        return self.random.choice(serving) if serving else None

    def elect(self, instead_of=None):
        if self.leader is instead_of:
            self.leaders.append(Leader(self))
            self.log(f"epoch {self.store.epoch} begins")

    def leader_ended(self, leader):
        self.log(f"epoch {leader.epoch} ends")
        self.leaders.remove(leader)
        self.clock.after(self.random.choice([0.1, 0.1, 3, 12]), self.elect)

    def strikes(self, fault):
        chance = self.is_stormy and self.nemesis.chances.get(fault)
        if chance and self.random.random() < chance:
            self.note(fault)
            return True
        return False

    def note(self, what):
        self.seen[what] += 1
        self.log(what)

    def log(self, line):
        self._digest.update(f"{self.clock.now!r} {line}".encode())
        if self._show:
            self._show(f"{self.clock.now:8.3f}  {line}")

    def submitted(self, what, effects):
        self.log(what)
        answered = self.writes.submitted(effects)

        def answer(outcome):
            self.log(f"{what}: {outcome}")
            answered(outcome)

        return answer

    def stored(self, state, plan):
        self._digest.update(msgspec.msgpack.encode([change[1:] for change in plan.changes]))
        self.seen["commit"] += 1
        self.seen.update(
            f"event: {after.kind}" for kind, _, _, after in plan.changes if kind is Event and after
        )
        for change in plan.changes if self._show else ():
            if line := _describe(*change):
                self._show(f"{self.clock.now:8.3f}    #{plan.sequence} {line}")
        for checker in self._checkers:
            checker.stored(state, plan.changes)

    def settled(self, leader):
        if leader.epoch == self.store.epoch:
            self.writes.settled(leader.state)

    def bought(self, made):
        self.fleet.bought(made)

    def released(self, name):
        self.note("machine released")
        if name in self.machines:
            self.fleet.released(self.machines[name])
            self.machines[name].destroy()

    def stepped(self, machine):
        before, self._running[machine.name] = self._running.get(machine.name, ()), machine.running()
        for key in self._running[machine.name]:
            if key not in before:
                self.log(f"{key} starts on {machine.name}")
                for checker in self._checkers:
                    checker.started(machine, machine.tasks[key])

    def hook_acted(self, call):
        self.log(f"hook call {call.step.key}")
        self.hooks.acted(call)


def _describe(kind, key, before, after):
    if kind is Event:
        return after and f"{after.kind}: {after.service or after.node}: {after.message}"
    if kind is not Task:
        return f"{key} is deleted" if after is None and kind in (Service, Node) else ""
    if after is None:
        return f"{key} is deleted"
    status, where = after.status, after.node or (after.held_on and f"held on {after.held_on}")
    words = (
        after.desired,
        status.state,
        status.health,
        where,
        after.cause,
        after.replaces and f"for {after.replaces}",
    )
    return f"{key} {after.service}.{after.bound_to or after.slot}: {', '.join(filter(None, words))}"
