"""The simulator's agent, with the mishaps that only this simulation needs, and with addresses."""

from contextlib import suppress
from dataclasses import replace

from orlop.agent.drivers.base import Found
from orlop.agent.memory import Memory
from orlop.agent.network.picture import Picture, free_address
from orlop.agent.supervisor import Supervisor
from orlop.model.errors import CouldNotStart
from orlop.model.status import TaskState
from orlop.simulation.agents import FakeAgent
from orlop.simulation.driver import FakeDriver


class _Driver(FakeDriver):
    def __init__(self, agent, store):
        super().__init__(store)
        self._agent = agent

    def start(self, task, spec, *arguments):
        started, picture = super().start(task, spec, *arguments), self._agent.picture
        if (
            spec.networks
            and spec.driver == "docker"
            and picture.site
            and picture.site.subnet
            and not started.ip
        ):
            tasks = self._agent.supervisor.tasks.values()
            picture.last_address = free_address(picture.site.subnet, tasks, picture.last_address)
            run, started = self.runs[task.task_id], replace(started, ip=picture.last_address)
            run.found = replace(run.found, started=started)
        return started


class Agent(FakeAgent):
    def __init__(self, name, facts, script, guest_store):
        super().__init__(name, facts, script)
        self.driver = _Driver(self, guest_store)
        self.runs = self.driver.runs
        self.picture = Picture()

    def mend(self):
        """Once faults stop, what runs no longer refuses to be frozen."""
        for run in (*self.runs.values(), *self.driver.store.memories.values()):
            run.behaviour = replace(run.behaviour, freeze_error="", healthy=True)

    def saved(self):
        """What would be on its disk now."""
        memory = self.supervisor.memory
        return Memory(memory.fence, dict(memory.tasks)), dict(self.supervisor.bundles)

    def go_back_to(self, memory, bundles):
        """For an agent that is down, and will start from these."""
        self.supervisor = Supervisor(memory, bundles, (), "")

    def finish_starts(self, now):
        """The engine carries out what it was asked, though the agent that asked has died."""
        for task in self.supervisor.tasks.values():
            spec = self.supervisor.spec(task)
            if spec and task.status.state is TaskState.PREPARING:
                marks = Found(task.id, task.cluster, task.incarnation, task.app, task.service, None, None)
                with suppress(CouldNotStart):
                    self.driver.start(marks, spec.task, self._script(task, spec), now, task.resumes)
