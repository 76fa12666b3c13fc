import time

import pytest

from tests.drivers.contract import (
    IDLE,
    PATIENCE_S,
    Commands,
    Folders,
    Lifecycle,
    Output,
    log_of,
    printed,
    run,
    text_of,
)
from tests.drivers.docker_fixtures import OnBothEngines

pytestmark = pytest.mark.slow


class TestContract(OnBothEngines, Lifecycle, Output, Commands, Folders):
    async def test_after_ns_resumes_behind_a_line(self, driver, task, program, host):
        if host.engine == "docker":
            return await super().test_after_ns_resumes_behind_a_line(driver, program)
        # Podman stamps whole seconds, so its times cannot be held against the clock. Resuming must work.
        launch = task(f"trap 'echo a; echo b; echo c; exit' TERM; {IDLE}")
        await run(driver, launch)
        await printed(driver, launch)
        assert await text_of(driver, launch, after_ns=time.time_ns() + 10**9) == ""
        await driver.stop(launch.task_id, "", PATIENCE_S)
        rests = [
            await text_of(driver, launch, after_ns=line.time_ns) for line in await log_of(driver, launch)
        ]
        assert rests == ["a\nb\nc\n", "b\nc\n", "c\n", ""]
        return None
