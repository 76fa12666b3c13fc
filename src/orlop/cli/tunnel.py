"""Carries a browser's connections to a server, over TLS that is checked as the client's is.

It adds no token, so whoever else on this machine connects to it gains nothing.
"""

import selectors
import socket
import ssl
import threading
from contextlib import suppress

from orlop.client.dialling import Dialler
from orlop.model.errors import Conflict, OrlopError

_CHUNK_BYTES = 2**16  # More than a TLS record, so a read leaves nothing decrypted behind for select to miss.


class Tunnel:
    def __init__(self, dialler: Dialler, port: int) -> None:
        self._dialler = dialler
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise Conflict(
                f"cannot listen on port {port}: {error.strerror}", "Choose another --port."
            ) from error
        self.port: int = self._listener.getsockname()[1]

    def run(self) -> None:
        while True:
            threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _carry(self, near: socket.socket) -> None:
        """When no server answers, the connection is closed, and the page says so."""
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            near,
            suppress(OSError, OrlopError),
            self._dialler.connect()[1] as far,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(near, selectors.EVENT_READ, (near, far))
            selector.register(far, selectors.EVENT_READ, (far, near))
            while all(_pass_on(*key.data) for key, _ in selector.select()):
                pass


def _pass_on(source: socket.socket, sink: socket.socket) -> bool:
    source.setblocking(False)
    try:
        data = source.recv(_CHUNK_BYTES)
    except (ssl.SSLWantReadError, BlockingIOError):
        return True  # Part of a record, or one of the handshake's last.
    sink.setblocking(True)
    sink.sendall(data)
    return bool(data)
