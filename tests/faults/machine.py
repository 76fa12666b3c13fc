"""A machine, and its agent's side of the stream as `orlop.agent.main` has it. The decisions are real."""

from msgspec.structs import replace

from orlop.agent.memory import Memory
from orlop.model.errors import Conflict
from orlop.model.validation import DRIVERS
from orlop.model.wire import PROTOCOL, Hello, Report
from tests.faults.agent import Agent
from tests.faults.clock import Alarm
from tests.faults.streams import CLOSED, Stream

_ECHO_TIMEOUT_S = 10


class Machine:
    def __init__(self, run, name, facts):
        self._run, self._clock = run, run.clock
        self.name = name
        self.agent = Agent(
            name, facts, run.workload.behaviour, run.guest_store if facts.guest_store else None
        )
        self.stream = None
        self.is_up = True  # The agent.
        self.is_destroyed = False
        self.mute_until = self.deaf_until = self._echoed_at = 0.0
        self._stale_disk = None  # What it last managed to save, while it cannot.
        self._beats = 0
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
        if self.is_up and self._run.random.random() < 0.5:
            self.agent.finish_starts(self._clock.now)
            self._run.stepped(self)
        self.is_up = False
        self._hang_up()

    def lose_disk(self):
        self.crash()
        self._go_back_to(Memory(), {})

    def fill_disk(self):
        self._stale_disk = self._stale_disk or self.agent.saved()
        self.change_facts(problem="short of disk")

    def free_disk(self):
        if self.is_up:
            self._stale_disk = None
        self.change_facts(problem="")

    def _go_back_to(self, memory, bundles):
        self.agent.go_back_to(memory, bundles)
        self._stale_disk, self._orders, self._reports = None, [], []
        self._run.orders.latest.pop(self.name, None)

    def set_engine(self, is_there):
        """Its tasks run on meanwhile, and the agent can do nothing to them."""
        self.change_facts(drivers=DRIVERS if is_there else ())
        self.step()

    def power_off(self):
        self.is_up, self.stream = False, None
        self.agent.power_off(self._clock.now)

    def destroy(self):
        self.power_off()
        self.is_destroyed = True

    def start(self):
        if not (self.is_up or self.is_destroyed):
            if self._stale_disk:
                # A save that failed has removed the record.
                is_current = self.agent.saved() == self._stale_disk
                self._go_back_to(*(self._stale_disk if is_current else (Memory(), {})))
            self.is_up = True
            self.change_facts(drivers=DRIVERS)
            self.agent.restart(self._clock.now)
            self.step()
            self._connect()

    def step(self):
        if not self.is_up:
            return
        if self.agent.facts.drivers:
            report = self.agent.step(self._clock.now)
            self._alarm.set(self.agent.next_due)
            self._run.stepped(self)
        else:
            report = self.agent.supervisor.take_report()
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
        if self._obey(message) and self._run.strikes("repeated order"):
            self._obey(self._run.random.choice(self._orders[-10:]))

    def _obey(self, orders):
        try:
            self.agent.supervisor.obey(orders, self._clock.now)
        except Conflict:
            self._run.note("stale order refused")
            self._hang_up()
            return False
        self._run.orders.obeyed(self, orders)
        self.agent.picture.absorb(orders)
        network, site = self.agent.facts.network, self.agent.picture.site
        if network and site and site.subnet != network.subnet:
            self.change_facts(network=replace(network, subnet=site.subnet, settings=site.settings))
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
            self._beats += 1
            if self._beats % 3 == 0 and (usage := self._run.workload.usage(self.tasks.values())):
                self._send(Report(usage=usage))
            if stream.down.is_clear:
                self._echoed_at = self._clock.now
        if self._clock.now - self._echoed_at > _ECHO_TIMEOUT_S:
            self._hang_up()

    def change_facts(self, **changes):
        self.agent.facts = replace(self.agent.facts, **changes)
        self._send(Report(facts=self.agent.facts))
