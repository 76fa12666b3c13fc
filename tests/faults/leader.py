"""One term of one server: the real control core, and a stand-in for the I/O around it.

It keeps to the cycle of `orlop.server.writer`, and to the conversation of `orlop.server.agents`.
"""

from functools import partial

from orlop.control import orders
from orlop.control.core import Control
from orlop.control.directory import Directory
from orlop.control.reports import apply_report
from orlop.model.errors import OrlopError
from orlop.model.records import Node
from orlop.model.wire import Bundle, Hello, Orders, Report
from orlop.simulation.hooks import FakeHooks
from orlop.simulation.world import AUTHOR, EPOCH
from tests.faults.clock import Alarm, Violation
from tests.faults.cloud import Scaler
from tests.faults.streams import CLOSED

_RETRY_S = 1.0
_TICK_S = 1.9  # Longer than the writer's, since idle cycles would be most of a run's cost.


class Leader:
    def __init__(self, run):
        self._run, self._clock = run, run.clock
        self.epoch = run.store.lead()
        self.paused_until = 0.0
        self.is_open = self.is_over = self._is_ahead = False
        self.control = Control(
            run.store.records(), self.epoch, run.store.sequence, run.settings, run.random, self.wall_time
        )
        self.state = self.control.state
        self.links = {}
        self._commands, self._reports, self._greetings, self._batch = [], [], [], []
        self._hooks = FakeHooks(self.state, self._clock.now, partial(run.outside.call_hook, self))
        self._alarm = Alarm(self._clock, self._cycle)
        self._wake()

    @property
    def wall_time(self):
        return EPOCH + self._clock.now + self._run.skew_s

    @property
    def is_current(self):
        """A server knows that it may have been deposed before another takes over, and then starts nothing."""
        return self.epoch == self._run.store.epoch

    def write(self, command, answer=lambda outcome: None, author=""):
        """`answer` gets `acknowledged`, `refused` or `unknown`."""
        if self.is_over:
            answer("unknown")
            return
        self._commands.append((partial(self._outcome, command, author), answer))
        self._wake()

    @property
    def is_at_rest(self):
        is_busy = self._is_ahead or self._commands or self._reports
        return self.is_open and not is_busy and self.paused_until <= self._clock.now

    def read(self, query):
        if not self._is_ahead:
            self.state.now = self.wall_time
            self._outcome(query, AUTHOR)
            self._run.settled(self)

    def end(self):
        if self.is_over:
            return
        self.is_over = True
        for _, answer in self._batch + self._commands:
            answer("unknown")
        for stream in self.links.values():
            stream.reset()
        self._run.leader_ended(self)

    def heard(self, name):
        if self.control.liveness.heard(name, self.wall_time):
            self._wake()

    def receive(self, stream, message):
        name = stream.machine.name
        if self.is_over:
            stream.down.send(CLOSED)
        elif isinstance(message, Hello):
            self._greetings.append((stream, message, []))
            self._greet_all()
        elif self.links.get(name) is not stream:
            for waiting, _, early in self._greetings:
                if waiting is stream:
                    early.append(message)  # It waits in the socket, in its order.
        elif message is CLOSED:
            del self.links[name]
        else:
            self.heard(name)
            self._reports.append((name, message))
            self._wake()

    def _wake(self):
        self._alarm.set(self._clock.now)

    def _cycle(self):
        if self.is_over or self._is_ahead:
            return
        if self.paused_until > self._clock.now:
            self._alarm.set(self.paused_until)
            return
        control = self.control
        self._batch, self._commands = self._commands, []
        reports, self._reports = self._reports, []
        control.begin(self.wall_time)
        for name, report in reports:
            control.run(partial(apply_report, node_name=name, report=report))
        for outcome in self._hooks.outcomes(self._clock.now):
            control.run(outcome)
        outcomes = [command() for command, _ in self._batch]
        plan = control.plan()
        for service, fault in self.state.agenda.faults:
            raise Violation("bugs", f"control met {fault!r} in {service}") from fault
        if plan.changes:
            self._is_ahead = True
            self._run.store.commit(self, plan, partial(self._answered, plan, outcomes, reports))
        else:
            self._committed(plan, outcomes)

    def _outcome(self, command, author):
        try:
            self.control.run(command, author)
        except OrlopError as error:
            self._run.log(f"  {error.message}")
            return "refused"
        return "acknowledged"

    def _answered(self, plan, outcomes, reports, outcome):
        if self.is_over:
            return
        if self.paused_until > self._clock.now:
            self._clock.at(self.paused_until, self._answered, plan, outcomes, reports, outcome)
            return
        self._is_ahead = False
        if outcome == "stored":
            self._committed(plan, outcomes)
        elif outcome == "refused" and self.is_open:
            self.control.undo()
            self._reports[:0] = [(name, report) for name, report in reports if name in self.links]
            self._answer(["refused"] * len(outcomes))
            self._run.settled(self)
            self._greet_all()
            self._clock.after(0 if self._commands else _RETRY_S, self._wake)
        else:
            self.end()

    def _committed(self, plan, outcomes):
        self.control.committed(plan)
        now = self._clock.now
        if not self.is_open:
            self.is_open, self._directory = True, Directory(self.state)
            self._scaler = Scaler(self._run, self)
        if plan.changes:
            self._run.settled(self)
            self._publish(plan)
            self._scaler.follow(plan.changes)
        self._answer(outcomes)
        if self.is_current:
            self._scaler.act()
            self._hooks.committed(self.state, plan, now)
            self._alarm.set(self._hooks.next_due)
        if self._greetings:
            self._greet_all()
        agenda = self.state.agenda
        is_busy = agenda.dirty or self._commands or self._reports
        self._alarm.set(
            now + (0.001 if is_busy else min(max(agenda.next_alarm - self.wall_time, 0.001), _TICK_S))
        )

    def _answer(self, outcomes):
        batch, self._batch = self._batch, []
        for (_, answer), outcome in zip(batch, outcomes, strict=True):
            answer(outcome)

    def _greet_all(self):
        if self._is_ahead or not self.is_open:
            return
        greetings, self._greetings = self._greetings, []
        for stream, hello, early in greetings:
            name = stream.machine.name
            if self.control.lacks_history(hello.fence):
                if self.is_current:
                    raise Violation("orders", f"the leader takes its store for an old copy, on {hello.fence}")
                self.write(lambda state, seen=hello.fence: self.control.doubt_history(seen))
                stream.down.send(CLOSED)
            elif name not in self.state.nodes:
                stream.down.send(CLOSED)
            elif any(name == reporter for reporter, _ in self._reports):
                self._close(name)
                self._greetings.append(
                    (stream, hello, early)
                )  # Until its last reports are stored, or given up.
            else:
                self._close(name)
                self.links[name] = stream
                tasks = orders.whole_assignment(self.state, name)
                self._order(name, tasks, self._directory.whole(name), whole=True)
                for message in (Report(facts=hello.facts), *early):
                    self.receive(stream, message)

    def _close(self, name):
        if stream := self.links.pop(name, None):
            stream.down.cut()
            stream.down.send(CLOSED)

    def _publish(self, plan):
        news, by_node = self._directory.follow(plan.changes), orders.task_orders(self.state, plan.changes)
        for name in self.links:
            if news.common or name in by_node or name in news.by_node:
                self._order(name, by_node.get(name, {}), news.common | news.by_node.get(name, {}))
        for kind, name, _, after in plan.changes:
            if kind is Node and (after is None or after.state == "lost"):
                self._close(name)

    def _order(self, name, tasks, news, whole=False):
        assigned = tuple(filter(None, tasks.values()))
        revisions = (self.state.revisions[task.revision] for task in assigned if task.desired == "run")
        bundles = {found.id: Bundle(found.service.partition("/")[0], found.spec) for found in revisions}
        dropped = tuple(key for key, task in tasks.items() if task is None)
        self.links[name].down.send(Orders(self.control.fence, whole, assigned, dropped, bundles, news))
