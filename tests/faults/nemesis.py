"""The faults. A seed picks which kinds it has and how often, so runs differ in more than detail."""

# The greatest chance of each, at every point where it can strike.
CHANCES = {
    "slow commit": 0.03,
    "refused commit": 0.15,
    "unknown outcome, stored": 0.02,
    "unknown outcome, not stored": 0.02,
    "crash after commit": 0.02,
    "late message": 0.1,
    "repeated report": 0.3,
    "repeated order": 0.2,
    "broken stream": 0.08,
    "failed start": 0.2,
    "failed freeze": 0.2,
    "provider: error": 0.3,
    "provider: lost-answer": 0.4,
    "provider: sold-out": 0.2,
    "provider: never-joins": 0.2,
    "hook fails": 0.3,
    "hook times out": 0.15,
}
# Those that are done at one moment, in between the operator's commands.
ACTS = (
    "partition",
    "partition_one_way",
    "partition_all",
    "crash_agent",
    "lose_agent_disk",
    "lose_engine",
    "reboot",
    "destroy_machine",
    "kill_task",
    "fill_node_disk",
    "crash_leader",
    "pause_leader",
    "depose_leader",
    "jump_clock",
    "fill_store",
    "take_hooks_down",
)


class Nemesis:
    def __init__(self, run):
        self._run, self._random, self._clock = run, run.random, run.clock
        random = run.random
        self.chances = {
            name: random.uniform(0, most) for name, most in CHANCES.items() if random.random() < 0.5
        }
        self.acts = [getattr(self, name) for name in random.sample(ACTS, random.randint(3, len(ACTS)))]

    def _machine(self):
        machines = list(self._run.machines.values())
        machine = self._random.choice([each for each in machines if not each.is_destroyed] or machines)
        self._run.log(f"  it is {machine.name}")
        return machine

    def _span(self):
        """Below and above each of the time-outs that liveness has."""
        return self._random.choice([1, 4, 8, 20, 20, 40, 80]) * self._random.uniform(0.8, 1.2)

    def partition(self):
        machine = self._machine()
        machine.mute_until = machine.deaf_until = self._clock.now + self._span()

    def partition_one_way(self):
        setattr(
            self._machine(), self._random.choice(["mute_until", "deaf_until"]), self._clock.now + self._span()
        )

    def partition_all(self):
        end = self._clock.now + self._span()
        for machine in self._run.machines.values():
            machine.mute_until = machine.deaf_until = end

    def crash_agent(self):
        machine = self._machine()
        machine.crash()
        self._clock.after(self._span() / 2, machine.start)

    def reboot(self):
        machine = self._machine()
        machine.power_off()
        self._clock.after(self._span(), machine.start)

    def destroy_machine(self):
        if sum(not machine.is_destroyed for machine in self._run.machines.values()) > 2:
            self._machine().destroy()

    def kill_task(self):
        machine = self._machine()
        if running := machine.running():
            machine.agent.kill(self._random.choice(running), self._clock.now)
            machine.step()

    def fill_node_disk(self):
        machine = self._machine()
        machine.fill_disk()
        self._clock.after(self._span(), machine.free_disk)

    def lose_agent_disk(self):
        """Its identity survives, as when only its record of tasks is damaged."""
        machine = self._machine()
        machine.lose_disk()
        self._clock.after(self._span() / 4, machine.start)

    def lose_engine(self):
        machine = self._machine()
        machine.set_engine(False)
        self._clock.after(self._span(), machine.set_engine, True)

    def crash_leader(self):
        if leader := self._run.some_leader():
            leader.end()

    def pause_leader(self):
        """If it is for long, another takes over, and this one wakes up knowing nothing of that."""
        if leader := self._run.some_leader():
            pause_s = self._span() / 2
            leader.paused_until = self._clock.now + pause_s
            if pause_s > 5:
                self._clock.after(5, self._run.elect, leader)
                self._clock.after(pause_s + self._random.uniform(0, 3), leader.end)

    def depose_leader(self):
        """It keeps its agents' streams, until it tries to commit or notices that its session has ended."""
        if leader := self._run.some_leader():
            self._run.elect(leader)
            self._clock.after(self._random.uniform(0, 10), leader.end)

    def jump_clock(self):
        jump_s = self._random.choice([-86_400, -3_600, -30, -2, 2, 30, 3_600, 200_000])
        self._run.log(f"  by {jump_s} s")
        self._run.skew_s += jump_s

    def fill_store(self):
        self._run.store.full_until = self._clock.now + self._span() / 2

    def take_hooks_down(self):
        self._run.outside.down_until = self._clock.now + self._span()

    def heal(self):
        """The clock stays where it has jumped to, and what was destroyed stays so."""
        run = self._run
        self.chances = {}
        run.store.full_until = run.outside.down_until = 0
        for machine in run.machines.values():
            machine.mute_until = machine.deaf_until = 0
            machine.agent.mend()
            machine.free_disk()
            machine.set_engine(True)
            machine.start()
