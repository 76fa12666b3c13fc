import os
import signal

import pytest

from orlop.client import Client, Unavailable, dialling
from tests.local.harness import shell

pytestmark = pytest.mark.slow


def test_a_stream_outlasts_quiet_but_not_a_frozen_server(cluster, monkeypatch):
    monkeypatch.setattr(dialling, "_STREAM_QUIET_S", 0.1)
    monkeypatch.setattr(dialling, "_STREAM_PULSE_S", 2)
    cluster.up("shop", worker=shell("echo hello; exec sleep 600"))
    client = Client(token=(cluster.home / "local/server/admin.token").read_text())
    (task,), server = client.tasks("shop"), cluster.status()["server_pid"]
    lines = client.logs("shop", follow=True)
    assert next(lines).text == "hello\n"
    try:
        with (
            pytest.raises(Unavailable),
            client.execute(task.id, ["sh", "-c", "sleep 1; echo a; sleep 60"]) as run,
        ):
            output = iter(run)
            assert next(output) == (1, b"a\n")
            os.kill(server, signal.SIGSTOP)
            next(output)
        for stream in (lines, client.logs("shop")):
            with pytest.raises(Unavailable, match="was broken"):
                next(stream)
    finally:
        os.kill(server, signal.SIGCONT)
