"""A machine, and its agent's side of the stream as `orlop.agent.main` has it. The decisions are real."""

from msgspec.structs import replace

from orlop.model.errors import Conflict
from orlop.model.wire import PROTOCOL, Hello, Report
from orlop.simulation.agents import FakeAgent
from tests.faults.clock import Alarm
from tests.faults.streams import CLOSED, Stream

_ECHO_TIMEOUT_S = 10


class Machine:
    def __init__(self, run, name, facts):
        self._run, self._clock = run, run.clock
        self.name = name
        self.agent = FakeAgent(name, facts, run.workload.behaviour)
        self.stream = None
        self.is_up = True  # The agent.
        self.is_destroyed = False
        self.mute_until = self.deaf_until = self._echoed_at = 0.0
        self.directory = {}
        self._orders, self._reports = [], []  # To be repeated.
        self._alarm = Alarm(self._clock, self.step)
        self._clock.after(run.random.uniform(0, 0.5), self._beat)

    @property
    def tasks(self):
        return self.agent.supervisor.tasks

    def running(self):
        return self.agent.running(self._clock.now)

    def crash(self):
        """Only the agent: its tasks run on."""
        self.is_up = False
        self._hang_up()

    def power_off(self):
        self.is_up, self.stream = False, None
        self.agent.power_off(self._clock.now)

    def destroy(self):
        self.power_off()
        self.is_destroyed = True

    def start(self):
        if not (self.is_up or self.is_destroyed):
            self.is_up = True
            self.agent.restart(self._clock.now)
            self.step()
            self._connect()

    def step(self):
        if not self.is_up:
            return
        report = self.agent.step(self._clock.now)
        self._alarm.set(self.agent.next_due)
        self._run.stepped(self)
        if report:
            self._reports.append(Report(report.statuses, report.removed))
            self._send(report)
            if self._run.strikes("repeated report"):
                self._send(self._run.random.choice(self._reports[-10:]))

    def receive(self, stream, message):
        if stream is not self.stream:
            return
        if message is CLOSED:
            self.stream = None
            self._clock.after(self._run.random.uniform(0.05, 1), self._connect)
            return
        self._echoed_at = self._clock.now
        self._orders.append(message)
        if self._obey(message):
            news = message.directory if message.whole else self.directory | message.directory
            self.directory = {key: entry for key, entry in news.items() if entry}
            if self._run.strikes("repeated order"):
                self._obey(self._run.random.choice(self._orders[-10:]))

    def _obey(self, orders):
        try:
            self.agent.supervisor.obey(orders, self._clock.now)
        except Conflict:
            self._run.note("stale order refused")
            self._hang_up()
            return False
        self._run.obeyed(self, orders)
        self.step()
        return True

    def _send(self, message):
        if self.stream:
            self.stream.up.send(message)
            if self._run.strikes("broken stream"):
                self.stream.reset()

    def _hang_up(self):
        stream, self.stream = self.stream, None
        if stream:
            stream.up.cut()
            stream.up.send(CLOSED)

    def _connect(self):
        now = self._clock.now
        if self.stream or not self.is_up or max(self.mute_until, self.deaf_until) > now:
            return
        if leader := self._run.some_leader():
            self.stream, self._echoed_at = Stream(self._run, self, leader), now
            self._send(Hello(PROTOCOL, self.agent.facts, self.agent.supervisor.memory.fence))

    def _beat(self):
        """A heartbeat and its echo are played as one step, since they are most of what happens."""
        if self.is_destroyed:
            return
        self._clock.after(self._run.settings.heartbeat_s, self._beat)
        stream = self.stream
        if stream is None:
            self._connect()
            return
        if stream.up.is_clear and not stream.leader.is_over and stream.leader.links.get(self.name) is stream:
            stream.leader.heard(self.name)
            if stream.down.is_clear:
                self._echoed_at = self._clock.now
        if self._clock.now - self._echoed_at > _ECHO_TIMEOUT_S:
            self._hang_up()

    def change_facts(self, **changes):
        self.agent.facts = replace(self.agent.facts, **changes)
        self._send(Report(facts=self.agent.facts))
