"""When to probe a task, and what its probes add up to. Pure: the probing itself is in `probes`."""

from msgspec.structs import asdict, replace

from orlop.model.spec import HealthCheck
from orlop.model.status import Health

_TIMINGS = ("interval_s", "timeout_s", "retries", "start_period_s", "start_interval_s")
_FIRST_EAGER_S = 0.05
_SLOWEST_EAGER_S = 2.0


def effective_check(own: HealthCheck, image: HealthCheck | None) -> HealthCheck | None:
    """The service's check, with its gaps filled from the image's, as an engine would."""
    base = image if own.kind == "image" else own
    if base is None or base.kind in ("image", "none"):
        return None
    inherited = asdict(image) if image and base.kind == "command" else {}
    return replace(base, **{name: getattr(own, name) or inherited.get(name) for name in _TIMINGS})


class Tracker:
    """Judges as Docker does, but finds out sooner that a task is up where that cannot mislead.

    A command with an interval keeps to it. People lean on that wait without knowing: PostgreSQL passes
    `pg_isready` for a moment while it is still being set up.
    """

    def __init__(self, check: HealthCheck, health: Health, started_at: float) -> None:
        is_command = check.kind == "command"
        self.health: Health = health or "starting"
        self.timeout_s = check.timeout_s or (30 if is_command else 5)
        self._interval_s = check.interval_s or (30 if is_command else 10)
        self._retries = check.retries or 3
        self._grace_until = started_at + (check.start_period_s or 0)
        self._start_interval_s = check.start_interval_s or min(5, self._interval_s)
        self._is_eager = not (is_command and check.interval_s) and not check.start_interval_s
        self._probes = 0
        self._failures = 0

    def delay_s(self, now: float) -> float:
        """Until the next probe."""
        if self.health != "starting":
            return self._interval_s
        if self._is_eager:
            return min(_FIRST_EAGER_S * 1.5 ** min(self._probes, 20), _SLOWEST_EAGER_S, self._interval_s)
        return self._start_interval_s if now < self._grace_until else self._interval_s

    def observe(self, passed: bool, now: float) -> bool:
        """Takes a probe's outcome, and says whether `health` has changed."""
        before = self.health
        self._probes += 1
        if passed:
            self.health, self._failures = "healthy", 0
        elif self.health == "starting" and self._is_eager:
            # Asking more often must not condemn it any sooner.
            if now >= self._grace_until + self._retries * self._interval_s:
                self.health = "unhealthy"
        elif self.health != "starting" or now >= self._grace_until:
            self._failures += 1
            if self._failures >= self._retries:
                self.health = "unhealthy"
        return self.health != before
