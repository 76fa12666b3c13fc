import asyncio
import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from structlog.testing import capture_logs

from orlop.client import Client
from orlop.pki import authority
from orlop.pki.tokens import parse_token
from orlop.pki.trust import SERVER_NAME, find_target, trusting_context
from orlop.server import certificates
from orlop.server.main import Config, running
from tests.support import until

DAY_S = 86_400


@pytest.fixture
def clock(monkeypatch):
    """The one by which the server decides to renew. It counts how often it has been read."""
    clock = SimpleNamespace(ahead_s=0, looks=0)

    def now():
        clock.looks += 1
        return time.time() + clock.ahead_s

    monkeypatch.setattr(certificates, "time", SimpleNamespace(time=now))
    monkeypatch.setattr(certificates, "_CHECK_INTERVAL_S", 0.01)
    return clock


async def test_a_certificate_is_renewed_in_time_and_unnoticed_even_after_a_failure(tmp_path, clock):
    def presented():
        with (
            socket.create_connection((target.host, target.port), 30) as plain,
            trust.wrap_socket(plain, server_hostname=SERVER_NAME) as connection,
        ):
            return x509.load_der_x509_certificate(connection.getpeercert(True))

    def at(days):
        clock.ahead_s, looks = days * DAY_S, clock.looks
        until(lambda: clock.looks > looks + 5)
        return presented()

    def live_through():
        first = at(0)
        assert first.not_valid_after_utc.timestamp() > time.time() + 89 * DAY_S
        assert at(29) == first
        (tmp_path / "server.pem").unlink()
        (tmp_path / "server.pem").mkdir()  # So that it cannot be written.
        assert at(31) == first
        (tmp_path / "server.pem").rmdir()
        second = at(31)
        assert second.public_key() != first.public_key() and at(60) == second
        assert at(5) != second  # The clock was set back.
        assert Client(token=token).me().name == "admin"

    async with running(Config(tmp_path, "127.0.0.1:0", tls=True)):
        token = (tmp_path / "admin.token").read_text()
        target = find_target(parse_token(token))
        trust = await asyncio.to_thread(trusting_context, target, 30)
        await asyncio.to_thread(live_through)


@pytest.mark.parametrize(("days", "warnings"), [(400, 0), (300, 1)])
async def test_the_server_warns_a_year_before_the_ca_ends(tmp_path, monkeypatch, days, warnings):
    monkeypatch.setattr(authority, "_CA_LIFE", timedelta(days))
    with capture_logs() as said:
        async with running(Config(tmp_path, "127.0.0.1:0", tls=True)):
            pass
    assert sum("CA is near its end" in line["event"] for line in said) == warnings
