"""Keeps this server's certificate fresh. Standbys need one as much as the leader does."""

import asyncio
import socket
import time

import structlog

from orlop.model.errors import Unavailable
from orlop.pki.authority import Authority
from orlop.server.door import Door

_CHECK_INTERVAL_S = 600.0
_RENEW_AFTER_S = 30 * 86400  # A third of its life, which leaves two months to mend a full disk.
_CA_WARNING_S = 365 * 86400

log = structlog.get_logger()


def secure(door: Door, authority: Authority) -> None:
    door.secure(authority.server_context(_hosts(door)))


async def keep_renewing(door: Door, authority: Authority) -> None:
    assert door.tls
    renewed_at = time.time()
    _warn_of_age(authority)
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        # A clock that was set back leaves a certificate that is not valid yet.
        if not 0 <= time.time() - renewed_at <= _RENEW_AFTER_S:
            try:
                authority.renew(door.tls, _hosts(door))
            except (OSError, Unavailable) as error:
                log.warning("the certificate was not renewed, which will be tried again", cause=str(error))
            else:
                renewed_at = time.time()
                _warn_of_age(authority)


def _warn_of_age(authority: Authority) -> None:
    if authority.expires_at.timestamp() - time.time() < _CA_WARNING_S:
        log.warning(
            "the cluster's CA is near its end, after which no agent or client will trust this server",
            expires=authority.expires_at.date().isoformat(),
        )


def _hosts(door: Door) -> list[str]:
    return [door.host, socket.gethostname(), "localhost", "127.0.0.1"]
