"""A command that runs inside a task."""

import http.client
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from orlop.client.transport import Transport, path_of
from orlop.model.errors import OrlopError, error_from_code
from orlop.model.views import Problem
from orlop.model.wire import FRAME_HEAD, MAX_FRAME_BYTES, Frame, pack_frame


class Session:
    """Iterate it for (stream, bytes), where stream is 1 or 2. `exit_code` is set once that ends."""

    def __init__(self, transport: Transport, response: http.client.HTTPResponse) -> None:
        self.exit_code: int | None = None
        self._transport = transport
        self._response = response
        self._input = queue.Queue[bytes](16)
        self._sender = threading.Thread(target=self._send_input, daemon=True)
        self._starting = threading.Lock()

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        while self.exit_code is None:
            kind, length = FRAME_HEAD.unpack(self._read(FRAME_HEAD.size))
            data = self._read(length)
            if kind == Frame.ERROR:
                problem = self._transport.decode(data, Problem)
                raise error_from_code(problem.code, problem.message, problem.hint)
            if kind == Frame.DONE:
                self.exit_code = self._transport.decode(data, int)
            else:
                yield kind, data

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_FRAME_BYTES):
            self._send(Frame.INPUT, data[start : start + MAX_FRAME_BYTES])

    def close_input(self) -> None:
        self._send(Frame.INPUT, b"")

    def resize(self, rows: int, columns: int) -> None:
        self._send(Frame.RESIZE, msgspec.json.encode((rows, columns)))

    def end(self) -> None:
        with suppress(queue.Full):
            self._input.put_nowait(b"")

    def _read(self, size: int) -> bytes:
        data = self._response.read(size)
        if len(data) < size:
            raise http.client.IncompleteRead(data)
        return data

    def _send(self, kind: int, data: bytes) -> None:
        if self._starting.acquire(blocking=False):
            self._sender.start()
        self._input.put(pack_frame(kind, data))

    def _send_input(self) -> None:
        path = path_of("sessions", self._response.headers["Orlop-Session"], "input")
        frames = iter(self._input.get, b"")
        # The command may end without reading it all. Any real failure shows in the output as well.
        with suppress(OrlopError), self._transport.open("POST", path, body=frames):
            pass
        for _ in frames:
            pass
