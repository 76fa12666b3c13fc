"""True time, which only the simulation knows, and the one queue of all that is to happen."""

import heapq
from itertools import count


class Violation(Exception):
    def __init__(self, checker, message):
        super().__init__(f"{checker}: {message}")
        self.checker = checker


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._numbers = count()

    def after(self, delay_s, action, *arguments):
        self.at(self.now + delay_s, action, *arguments)

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (max(time, self.now), next(self._numbers), action, arguments))

    def advance(self, seconds):
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end


class Alarm:
    """Rings once, at the earliest time that it has been set for."""

    def __init__(self, clock, action):
        self._clock, self._action = clock, action
        self._time = float("inf")

    def set(self, time):
        if time < self._time:
            self._time = time
            self._clock.at(time, self._ring, time)

    def _ring(self, time):
        if time == self._time:
            self._time = float("inf")
            self._action()
