"""What needs looking at. None of it is stored: loading the state puts every service on it."""

import heapq
from collections.abc import Mapping

from orlop.model.records import Task


class Agenda:
    def __init__(self) -> None:
        # Dicts stand in for sets wherever the order of work must be the same on every run.
        self.dirty: dict[str, None] = {}
        self.queue: dict[str, list[Task]] = {}  # By service, the tasks that lack only a node.
        self.untried: dict[str, None] = {}  # Queued services that have changed since they were last tried.
        self.room_changed = False
        self.newcomers: list[str] = []  # Bought nodes that have yet to get the work they were bought for.
        # A search of the whole cluster is too dear to repeat at each change, so these wait for a review.
        self.no_victims: dict[str, str] = {}  # By service, the task for which preemption found nothing.
        self.passed_over: set[str] = set()  # Starving services for which no room could be held.
        self.joined: dict[str, None] = {}  # Nodes that liveness has yet to take note of.
        self.rewinds = 0  # How often the clock has gone back, for those who keep times of their own.
        self.faults: list[tuple[str, Exception]] = []  # Bugs that were met, and the service being handled.
        self._alarms: list[tuple[float, str]] = []
        self._earliest: dict[str, float] = {}

    def enqueue(self, service: str, tasks: list[Task]) -> None:
        if not tasks:
            self.queue.pop(service, None)
        elif tasks != self.queue.get(service):
            self.queue[service] = tasks
            self.untried[service] = None

    def forget_undone(self, tasks: Mapping[str, Task]) -> None:
        """After an undo. The next reconcile would mend the queue, but readers come before that."""
        for service in [service for service in self.dirty if service in self.queue]:
            self.enqueue(service, [task for task in self.queue[service] if tasks.get(task.id) == task])

    def take_untried(self) -> list[str]:
        services = [key for key in (self.queue if self.room_changed else self.untried) if key in self.queue]
        self.untried = {}
        self.room_changed = False
        return services

    def wake_at(self, time: float, service: str) -> None:
        """Only the earliest alarm is kept, since each reconcile sets again those that it still needs."""
        if time < self._earliest.get(service, float("inf")):
            self._earliest[service] = time
            heapq.heappush(self._alarms, (time, service))

    def ring(self, now: float) -> None:
        while self._alarms and self._alarms[0][0] <= now:
            time, service = heapq.heappop(self._alarms)
            if self._earliest.get(service) == time:
                del self._earliest[service]
                self.dirty[service] = None

    @property
    def next_alarm(self) -> float:
        return self._alarms[0][0] if self._alarms else float("inf")
