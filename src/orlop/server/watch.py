"""Lets a request wait until an app changes, so that no client has to poll."""

import asyncio
from contextlib import suppress

from orlop.control.core import Plan
from orlop.model.records import App, Event, Service, Task
from orlop.server.writer import Writer

EVENTS = "/events"  # No app can have this name.


class Watch:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._started_at = writer.control.sequence
        self._changed_at: dict[str, int] = {}
        self._waiting: dict[str, set[asyncio.Event]] = {}
        writer.on_commit.append(self._note)

    async def changed(self, subject: str, after: int, timeout_s: float) -> None:
        """Returns once a commit later than `after` has touched the subject, or at the time-out."""
        is_gone = subject != EVENTS and subject not in self._writer.control.state.apps
        if is_gone or self._changed_at.get(subject, self._started_at) > after:
            return
        event = asyncio.Event()
        waiting = self._waiting.setdefault(subject, set())
        waiting.add(event)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await event.wait()
        finally:
            waiting.discard(event)
            if not waiting:
                self._waiting.pop(subject, None)

    def _note(self, plan: Plan) -> None:
        subjects, services = set(), set()
        for kind, key, before, after in plan.changes:
            if kind is Task:
                services.add((after or before).service)
            elif kind is Service:
                services.add(key)
            elif kind is App:
                subjects.add(key)
            elif kind is Event and after:
                subjects.add(EVENTS)
        for subject in subjects | {service.partition("/")[0] for service in services}:
            if subject == EVENTS or subject in self._writer.control.state.apps:
                self._changed_at[subject] = plan.sequence
            else:
                self._changed_at.pop(subject, None)
            for event in self._waiting.get(subject, ()):
                event.set()
