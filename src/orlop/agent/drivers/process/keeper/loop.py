"""Waiting on descriptors, and connections that never block. asyncio would double the keeper's size."""

import json
import os
import select
import socket
from collections.abc import Callable
from typing import Any

_MOST_UNSENT_BYTES = 64 * 2**20

Message = dict[str, Any]


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._handlers[descriptor] = handler

    def want_room(self, descriptor: int, wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._handlers[descriptor]

    def run_once(self, timeout_s: float | None) -> None:
        # One handler may close another's descriptor, and a third may then open one with the same number.
        ready = [(descriptor, self._handlers[descriptor]) for descriptor, _ in self._epoll.poll(timeout_s)]
        for descriptor, handler in ready:
            if self._handlers.get(descriptor) is handler:
                handler()


class Connection:
    def __init__(
        self,
        loop: Loop,
        peer: socket.socket,
        on_message: Callable[["Connection", Message], None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.descriptors: list[int] = []  # Received, and not yet used.
        self._loop = loop
        self._peer = peer
        self._on_message = on_message
        self._on_close = on_close
        self._received = b""
        self._unsent = bytearray()
        peer.setblocking(False)
        loop.watch(peer.fileno(), self._on_ready)

    def send(self, message: Message) -> None:
        if self._peer.fileno() >= 0:
            self._unsent += json.dumps(message).encode() + b"\n"
            self._flush()

    def close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _flush(self) -> None:
        try:
            del self._unsent[: self._peer.send(self._unsent)]
        except BlockingIOError:
            if len(self._unsent) > _MOST_UNSENT_BYTES:  # A frozen agent. It will say hello again.
                self._peer.shutdown(socket.SHUT_RDWR)
        except OSError:
            self._unsent.clear()  # The peer has gone, as the next read will find.
        self._loop.want_room(self._peer.fileno(), bool(self._unsent))

    def _on_ready(self) -> None:
        if self._unsent:
            self._flush()
        try:
            data, descriptors, _, _ = socket.recv_fds(self._peer, 2**16, 3)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        self.descriptors += descriptors
        if not data:
            self._close()
            return
        *lines, self._received = (self._received + data).split(b"\n")
        for line in filter(None, lines):
            self._on_message(self, json.loads(line))

    def _close(self) -> None:
        self._loop.forget(self._peer.fileno())
        self._peer.close()
        self.close_descriptors()
        self._on_close(self)
