"""What tests of every kind share."""

import os
import time

import pytest


def missing(component):
    """Skips for want of a real component. Under `scripts/test --all`, which installs them, it fails."""
    if os.environ.get("ORLOP_TEST_ALL"):
        pytest.fail(f"missing: {component}", pytrace=False)
    pytest.skip(f"needs {component}; `scripts/test --all` installs it")


def until(condition, what="the condition", timeout_s=60):
    """Waits for `condition` to return something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        if began > deadline:
            raise AssertionError(f"gave up after {timeout_s} s of waiting for {what}")
        # A condition that runs a command would otherwise take a core from whatever it waits for.
        time.sleep(min(0.05 + 2 * (time.monotonic() - began), 0.5))
