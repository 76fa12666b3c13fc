"""Replicas that follow what real containers use."""

import pytest

from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


def test_containers_autoscale_on_what_their_engine_reports(app, web):
    def busy(target):
        return {
            "image": web,
            "command": ["sh", "-c", "while :; do usleep 20000; done"],
            "deploy": {"resources": {"reservations": {"cpus": "0.001", "memory": "1G"}}},
            "x-orlop": {"autoscale": {"max": 2, "window": "1s", target: "50%"}},
        }

    app.up({"cpu": busy("cpu"), "memory": busy("memory")})

    until(lambda: len(app.tasks("cpu")) == 2, "a second replica")
    until(lambda: "0% of their memory" in app.orlop("why", "memory").stdout, "a reading of memory")
    assert len(app.tasks("memory")) == 1
