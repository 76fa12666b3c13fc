"""A job's runs: starting them on schedule, and clearing away the earlier ones."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec.structs import replace

from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import dismiss
from orlop.model.errors import Invalid
from orlop.model.spec import Schedule


def next_time(schedule: Schedule, after: float) -> float:
    try:
        zone = ZoneInfo(schedule.time_zone)
    except (KeyError, ValueError, OSError):
        raise Invalid(f"{schedule.time_zone!r} is not a time zone", "Write it like Europe/Oslo.") from None
    try:
        times = CronSim(schedule.cron, datetime.fromtimestamp(after, zone))
        # In the hour that the end of daylight saving repeats, the next wall-clock time can lie in the past.
        return next(time.timestamp() for time in times if time.timestamp() > after)
    except (CronSimError, ValueError) as error:  # The second is for a number of thousands of digits.
        raise Invalid(f"{schedule.cron[:200]!r} is not a schedule: {error}") from None
    except StopIteration:
        raise Invalid(f"the schedule {schedule.cron!r} never comes round") from None


def follow_schedule(state: State, roster: Roster) -> None:
    """However many times were missed while the server was away, they make one run."""
    service, schedule = roster.service, roster.spec.schedule
    if schedule is None:
        return
    is_busy = bool(service.run) and (
        any(not task.finished for task in roster.slots.values())
        or (not roster.spec.mode.is_global and len(roster.slots) < service.replicas)
    )
    if not service.next_run_at:
        service = replace(service, next_run_at=next_time(schedule, state.now))
    elif service.next_run_at <= state.now:
        service = replace(service, next_run_at=next_time(schedule, state.now), run_queued=True)
        if is_busy and schedule.overlap == "skip":
            service = replace(service, run_queued=False)
            state.record(
                "skipped", f"a run was skipped, since run {service.run} has not finished", service.id
            )
    if service.run_queued and not (is_busy and schedule.overlap == "queue"):
        service = replace(service, run=service.run + 1, run_queued=False)
        state.record("scheduled", f"run {service.run} begins", service.id)
    if service != roster.service:
        state.put(service)
    state.agenda.wake_at(service.next_run_at, service.id)


def clear_earlier_runs(state: State, roster: Roster) -> None:
    schedule = roster.spec.schedule
    oldest_kept = roster.service.run - state.settings.kept_runs + 1
    for task in roster.earlier:
        if task.finished:
            if not roster.spec.mode.is_job or task.run < oldest_kept:
                dismiss(state, task, "its run is long past")
        elif not (schedule and schedule.overlap == "allow" and task.node and task.run):
            dismiss(state, task, "a new run began")
