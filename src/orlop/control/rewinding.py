"""When the server's clock has been set back, or a new leader's is behind the last one's.

Stored times then lie in the future. Left there, no task would count as ready, and no update or purchase would
go on, until the clock had caught up with them.
"""

from typing import Any

from msgspec.structs import replace

from orlop.control.jobs import next_time
from orlop.control.state import State
from orlop.model.records import Record
from orlop.model.units import format_duration

_LEAST_STEP_S = 1.0  # A smaller one is simply waited out.
_CORRECTION_S = 3 * 3600  # As in cron: after a smaller step back, a run that has been made is not made again.


def rewind(state: State, latest: float) -> None:
    """`latest` is the time that it was last known to be. What is moved keeps the age that it had then."""
    last_event = next(reversed(state.events.values()), None)
    times = (task.since for task in state.tasks.values())
    step_s = max(latest, last_event.time if last_event else 0, max(times, default=0)) - state.now
    if step_s < _LEAST_STEP_S:
        return
    state.record("clock", f"the server's clock has gone back by {format_duration(step_s)}")
    _move_records(state, step_s)
    for service in [service for service in state.services.values() if service.next_run_at]:
        schedule = state.spec(service).schedule
        if schedule and service.next_run_at > next_time(schedule, state.now + _CORRECTION_S):
            state.put(replace(service, next_run_at=0))
    # What is only in memory is worked out again.
    for timed in (state.findings.avoided, state.findings.unmovable, state.findings.uses):
        timed.clear()
    state.agenda.dirty.update(dict.fromkeys(state.services))
    state.agenda.rewinds += 1


def _move_records(state: State, step_s: float) -> None:
    def moved(time: float) -> float:
        return time - step_s if time > state.now else time

    tables: list[tuple[dict[str, Any], tuple[str, ...]]] = [
        (state.tasks, ("since", "created_at", "placed_at")),
        (state.purchases, ("since", "retry_at")),
        (state.machines, ("since", "joined_at", "retry_at")),
        (state.frameworks, ("away_since",)),
    ]
    for table, names in tables:
        for record in list(table.values()):
            _put_if_changed(state, record, **{name: moved(getattr(record, name)) for name in names})
    for task in list(state.tasks.values()):
        if task.setback:
            _put_if_changed(state, task, setback=replace(task.setback, time=moved(task.setback.time)))
    for supplier in list(state.suppliers.values()):
        shortages = {key: replace(each, until=moved(each.until)) for key, each in supplier.shortages.items()}
        _put_if_changed(state, supplier, shortages=shortages, healed_at=tuple(map(moved, supplier.healed_at)))


def _put_if_changed(state: State, record: Record, **fields: Any) -> None:
    if (changed := replace(record, **fields)) != record:
        state.put(changed)
