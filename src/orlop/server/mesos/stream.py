"""A subscription's events, on their way to the framework."""

import asyncio
import json
import socket
from contextlib import suppress

from aiohttp import web

from orlop.control.frameworks.events import HEARTBEAT, Event
from orlop.control.frameworks.master import HEARTBEAT_S
from orlop.mesos.recordio import frame
from orlop.mesos.stream import STREAM_ID
from orlop.server.channels import hang_up

_MOST_WAITING_BYTES = 64 * 2**20
_PATIENCE_S = 5 * HEARTBEAT_S


class EventStream:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._waiting = bytearray()
        self._is_over = False
        self._stirred = asyncio.Event()
        # avmesos reads lines, and so sees a record only once the next one's length has come.
        self._reads_lines = request.headers.get("User-Agent", "").startswith("python-requests/")

    def send(self, event: Event | None) -> None:
        """None ends the stream, after what is waiting."""
        if event is None:
            self._is_over = True
        elif len(self._waiting) > _MOST_WAITING_BYTES:
            self._is_over = True
            hang_up(self._request, abort=True)  # What it has missed is sent again on its next subscription.
        elif not self._is_over:
            self._waiting += _record(event)
        self._stirred.set()

    async def run(self, stream_id: str) -> web.StreamResponse:
        """Returns once the stream has been ended, or its reader has gone or stopped reading."""
        response = web.StreamResponse(headers={"Content-Type": "application/json", STREAM_ID: stream_id})
        response.force_close()
        self._notice_dead_peers()
        loop = asyncio.get_running_loop()
        try:
            await response.prepare(self._request)
            beat_at = loop.time() + HEARTBEAT_S
            while self._waiting or not self._is_over:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(beat_at):
                        await self._stirred.wait()
                self._stirred.clear()
                if beat_at <= loop.time() or (self._reads_lines and self._waiting):
                    self._waiting += _record(HEARTBEAT)
                    beat_at = loop.time() + HEARTBEAT_S
                records, self._waiting = self._waiting, bytearray()
                async with asyncio.timeout(_PATIENCE_S):
                    await response.write(records)
        except (ConnectionError, TimeoutError):
            hang_up(self._request, abort=True)
        return response

    def _notice_dead_peers(self) -> None:
        """Heartbeats fit the socket's buffer for hours, and the failover time-out would not begin."""
        transport = self._request.transport
        if transport and (option := getattr(socket, "TCP_USER_TIMEOUT", None)):
            with suppress(OSError, AttributeError):
                transport.get_extra_info("socket").setsockopt(
                    socket.IPPROTO_TCP, option, int(_PATIENCE_S * 1000)
                )


def _record(event: Event) -> bytes:
    """In ASCII and on one line, for clients that count characters or split at line feeds."""
    return frame(json.dumps(event, separators=(",", ":")).encode())
