"""When the server's clock has been set back, or a new leader's is behind the last one's.

Stored times then lie in the future. Left there, no task would count as ready, and no update would go on,
until the clock had caught up with them.
"""

from msgspec.structs import replace

from orlop.control.jobs import next_time
from orlop.control.state import State

# As in cron: after a smaller step back, a run that has been made is not made again.
_CORRECTION_S = 3 * 3600


def rewind(state: State, latest: float) -> None:
    """`latest` is the time that it was last known to be. What is moved keeps the age that it had then."""
    now = state.now
    ahead = [task for task in state.tasks.values() if max(task.since, task.created_at, task.placed_at) > now]
    step_s = max([latest, *(max(task.since, task.created_at, task.placed_at) for task in ahead)]) - now

    def moved(time: float) -> float:
        return min(now, time - step_s) if time > now else time

    for task in ahead:
        times = {name: moved(getattr(task, name)) for name in ("since", "created_at", "placed_at")}
        state.put(replace(task, **times))
    for service in [service for service in state.services.values() if service.next_run_at]:
        schedule = state.spec(service).schedule
        if schedule and service.next_run_at > next_time(schedule, now + _CORRECTION_S):
            state.put(replace(service, next_run_at=0))
    state.agenda.dirty.update(dict.fromkeys(state.services))  # Their alarms were set by the old clock.
