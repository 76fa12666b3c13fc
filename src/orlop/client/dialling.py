"""Reaching one of a cluster's servers. Any will do, since a standby passes requests on."""

import io
import queue
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

from orlop.model.errors import OrlopError, Unavailable
from orlop.model.servers import PEER_PATH
from orlop.pki.trust import SERVER_NAME, Target, trusting_context, unreachable

_CONNECT_S = 5.0
_HEAD_START_S = 0.25
_QUIET_S = 1.5
_PULSE_S = 3.0
_STREAM_QUIET_S = 10.0
_STREAM_PULSE_S = 20.0  # Longer, since a stream that is given up cannot move to another server.


class Unreachable(Unavailable):
    """Nothing was sent."""


class Dialler:
    def __init__(self, targets: list[Target], hint: str) -> None:
        self.targets = targets  # The one that answered last is first.
        self._hint = hint  # In place of the usual one, when no server can be reached.
        self._tls: ssl.SSLContext | None = None

    def connect(self, avoid: Collection[Target] = ()) -> tuple[Target, socket.socket]:
        targets = [target for target in self.targets if target not in avoid]
        if len(targets) == 1:
            chosen, stream = targets[0], self._dial(targets[0], _CONNECT_S)
        else:
            chosen, stream = self._race(targets)
        self.targets = sorted(self.targets, key=lambda target: target != chosen)
        return chosen, stream

    def demote(self, failed: Target) -> None:
        self.targets = sorted(self.targets, key=lambda target: target == failed)

    def await_answer(self, target: Target, stream: socket.socket, timeout_s: float | None) -> None:
        """A server that is frozen or cut off looks like a slow one, so a quiet one is asked for a pulse."""
        began_at = time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(stream, selectors.EVENT_READ)
            while not selector.select(min(_QUIET_S, timeout_s or _QUIET_S)):
                if timeout_s is not None and time.monotonic() - began_at >= timeout_s:
                    raise TimeoutError
                if not (self.has_pulse(target, _PULSE_S) or selector.select(0)):
                    raise ConnectionAbortedError

    def has_pulse(self, target: Target, timeout_s: float) -> bool:
        with suppress(OSError, OrlopError), closing(self._dial(target, timeout_s)) as stream:
            stream.sendall(f"HEAD {PEER_PATH}/ HTTP/1.0\r\n\r\n".encode())
            return bool(stream.recv(1))
        return False

    def _race(self, targets: list[Target]) -> tuple[Target, socket.socket]:
        """Each gets a short head start on the next, so that a dead server costs little."""
        outcomes = queue.SimpleQueue[tuple[Target, socket.socket] | OrlopError]()
        won = threading.Lock()

        def attempt(target: Target) -> None:
            try:
                stream = self._dial(target, _CONNECT_S)
            except OrlopError as error:
                return outcomes.put(error)
            return outcomes.put((target, stream)) if won.acquire(blocking=False) else stream.close()

        waiting, failures = list(targets), list[OrlopError]()
        while len(failures) < len(targets):
            if waiting:
                threading.Thread(target=attempt, args=(waiting.pop(0),), daemon=True).start()
            with suppress(queue.Empty):
                outcome = outcomes.get(timeout=_HEAD_START_S if waiting else None)
                if isinstance(outcome, tuple):
                    return outcome
                failures.append(outcome)
        if distrusted := [failure for failure in failures if not isinstance(failure, Unreachable)]:
            raise distrusted[0]
        raise Unreachable("; ".join(failure.message for failure in failures), failures[0].hint)

    def _dial(self, target: Target, timeout_s: float) -> socket.socket:
        try:
            if target.fingerprint and self._tls is None:
                self._tls = trusting_context(target, timeout_s)
            stream = socket.create_connection((target.host, target.port), timeout_s)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return self._tls.wrap_socket(stream, server_hostname=SERVER_NAME) if self._tls else stream
        except (OSError, Unavailable) as error:
            failure = error if isinstance(error, Unavailable) else unreachable(target, error)
            raise Unreachable(failure.message, self._hint or failure.hint) from error


class Watched(io.RawIOBase):
    """Stands in for a stream's socket. It may stay quiet for ever, but only while its server has a pulse."""

    def __init__(self, dialler: Dialler, target: Target, stream: socket.socket) -> None:
        self._dialler, self._target, self._stream = dialler, target, stream
        self._hold = stream.makefile("rb", 0)  # Keeps the socket open. It cannot be read after a time-out.
        stream.settimeout(_STREAM_QUIET_S)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with suppress(TimeoutError):
                return self._stream.recv_into(buffer)
            if not self._dialler.has_pulse(self._target, _STREAM_PULSE_S):
                raise ConnectionAbortedError

    def close(self) -> None:
        self._hold.close()
        super().close()
