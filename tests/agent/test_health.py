import pytest

from orlop.agent.health import Tracker, effective_check
from orlop.model.spec import HealthCheck

IMAGE = HealthCheck("command", ("theirs",), interval_s=7, retries=9)


@pytest.mark.parametrize(
    ("own", "image", "expected"),
    [
        (HealthCheck(), None, None),
        (HealthCheck("none"), IMAGE, None),
        (HealthCheck(), IMAGE, IMAGE),
        (HealthCheck(retries=2), IMAGE, HealthCheck("command", ("theirs",), interval_s=7, retries=2)),
        (
            HealthCheck("command", ("ours",)),
            IMAGE,
            HealthCheck("command", ("ours",), interval_s=7, retries=9),
        ),
        (HealthCheck("http"), IMAGE, HealthCheck("http")),
    ],
)
def test_the_image_fills_the_gaps(own, image, expected):
    assert effective_check(own, image) == expected


def verdicts(check, passes, until_s=200):
    """When the verdict changes, and to what, for a task that passes its probes whenever `passes(time)`."""
    tracker, now, changes = Tracker(check, "starting", 0), 0, []
    while tracker.health != "unhealthy" and (now := now + tracker.delay_s(now)) < until_s:
        if tracker.observe(passes(now), now):
            changes.append((round(now), tracker.health))
    return changes


@pytest.mark.parametrize(
    ("timings", "passes", "expected"),
    [
        ({"interval_s": 10}, lambda time: True, [(10, "healthy")]),
        ({"interval_s": 10}, lambda time: False, [(30, "unhealthy")]),
        ({"interval_s": 10}, lambda time: time < 15, [(10, "healthy"), (40, "unhealthy")]),
        ({"interval_s": 10}, lambda time: time % 30 == 0, [(30, "healthy")]),
        ({"interval_s": 10, "start_period_s": 60}, lambda time: time > 52, [(55, "healthy")]),
        ({"interval_s": 10, "start_period_s": 60}, lambda time: False, [(80, "unhealthy")]),
        (
            {"interval_s": 10, "start_period_s": 60},
            lambda time: time < 6,
            [(5, "healthy"), (35, "unhealthy")],
        ),
        ({}, lambda time: True, [(0, "healthy")]),
        ({}, lambda time: False, [(92, "unhealthy")]),
    ],
)
def test_verdicts(timings, passes, expected):
    assert verdicts(HealthCheck("command", ("check",), **timings), passes) == expected
