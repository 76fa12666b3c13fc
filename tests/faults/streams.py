"""An agent's stream. As over TCP, messages keep their order and are lost only by its breaking."""

from collections import deque


class Pipe:
    """One direction."""

    def __init__(self, run, deliver, stalled_until):
        self._run, self._deliver, self._stalled_until = run, deliver, stalled_until
        self._messages = deque()

    @property
    def is_clear(self):
        return not self._messages and self._stalled_until() <= self._run.clock.now

    def send(self, message):
        self._messages.append(message)
        if len(self._messages) == 1:
            self._wait()

    def cut(self):
        """Some of what is on its way still arrives."""
        for index in range(self._run.random.randint(0, len(self._messages))):
            self._messages[-1 - index] = None
            self._run.note("lost message")

    def _wait(self):
        run = self._run
        delay_s = run.random.uniform(1, 8) if run.strikes("late message") else run.random.uniform(0.001, 0.02)
        run.clock.after(delay_s, self._arrive)

    def _arrive(self):
        clock = self._run.clock
        if self._stalled_until() > clock.now:
            clock.after(min(5, self._stalled_until() - clock.now), self._arrive)
            return
        message = self._messages.popleft()
        if self._messages:
            self._wait()
        if message is not None:
            self._deliver(message)


CLOSED = "closed"


class Stream:
    """Each end finds out that the other has closed it only when that news gets through, if it does."""

    def __init__(self, run, machine, leader):
        self.machine, self.leader = machine, leader
        self.up = Pipe(run, lambda message: leader.receive(self, message), self._up_stalled_until)
        self.down = Pipe(run, lambda message: machine.receive(self, message), lambda: machine.deaf_until)

    def _up_stalled_until(self):
        return max(self.machine.mute_until, self.leader.paused_until)

    def reset(self):
        for pipe in (self.up, self.down):
            pipe.cut()
            pipe.send(CLOSED)
