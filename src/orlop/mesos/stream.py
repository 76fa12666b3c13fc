"""One subscription: a thread that reads its events, and the connections that its calls go on."""

import http.client
import json
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from orlop.mesos.address import Address
from orlop.mesos.interface import log
from orlop.mesos.recordio import Decoder, FramingError
from orlop.mesos.utils import Message

STREAM_ID = "Mesos-Stream-Id"
BROKEN = (OSError, http.client.HTTPException)

_JSON = {"Content-Type": "application/json", "Accept": "application/json"}
_MOST_UNREAD_EVENTS = 100
_MOST_ANSWER_BYTES = 64 * 1024


class Ended(NamedTuple):
    cause: str
    status: int | None = None  # If the subscription was refused.
    location: str = ""


class Stream:
    def __init__(self, address: Address, path: str, headers: dict[str, str], timeout_s: float) -> None:
        self.address = address
        self.id: str | None = None
        self.version: str | None = None
        self.has_ended = False
        self._path = path
        self._headers = _JSON | headers
        self._timeout_s = timeout_s
        self._socket: socket.socket | None = None
        self._idle: list[http.client.HTTPConnection] = []
        self._is_closed = False
        self._room = threading.Semaphore(_MOST_UNREAD_EVENTS)

    def open(
        self, subscribe: bytes, deliver: Callable[[Message | Ended], None], *, ask_version: bool
    ) -> None:
        """Delivers each event, and last of all how it ended, from a thread of its own."""

        def read() -> None:
            ended = Ended("its reader failed")
            try:
                if ask_version:
                    self.version = self._ask_version()
                ended = self._read(subscribe, deliver)
            except (*BROKEN, ValueError) as error:
                ended = Ended(str(error) or type(error).__name__)
            finally:
                self.has_ended = True
                deliver(ended)

        threading.Thread(target=read, name=f"mesos-stream-{self.address}", daemon=True).start()

    def event_taken(self) -> None:
        """Reading pauses while events wait, so a slow callback cannot fill the memory."""
        self._room.release()

    def close(self) -> None:
        self._is_closed = True
        self._room.release()
        if self._socket:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # Beneath TLS, which the reader is in.
        self._close_idle()

    def post(self, call: bytes) -> tuple[int, str]:
        """The answer's status and text. Each thread that is calling has a connection to itself."""
        connection = self._take_connection()
        try:
            connection.request(
                "POST", self._path, call, self._headers | ({STREAM_ID: self.id} if self.id else {})
            )
            answer = connection.getresponse()
            text = _text_of(answer)
        except BaseException:
            connection.close()
            raise
        if not answer.isclosed():
            connection.close()
        self._idle.append(connection)
        if self._is_closed:
            self._close_idle()
        return answer.status, text

    def _take_connection(self) -> http.client.HTTPConnection:
        try:
            connection = self._idle.pop()
        except IndexError:
            return self.address.connection(self._timeout_s)
        if connection.sock:
            with selectors.DefaultSelector() as selector:
                selector.register(connection.sock, selectors.EVENT_READ)
                if selector.select(0):
                    connection.close()  # The other end gave up on it while it was idle. It opens again.
        return connection

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _ask_version(self) -> str | None:
        with closing(self.address.connection(self._timeout_s)) as connection:
            connection.connect()
            with suppress(*BROKEN, ValueError, LookupError, TypeError, RecursionError):
                connection.request("GET", "/version")
                with connection.getresponse() as answer:
                    version = json.loads(_text_of(answer))["version"]
                return version if answer.status == 200 and isinstance(version, str) else None
        return None

    def _read(self, subscribe: bytes, deliver: Callable[[Message], None]) -> Ended:
        with closing(self.address.connection(self._timeout_s)) as connection:
            connection.connect()
            self._socket = connection.sock
            if self._is_closed:
                return Ended("it was closed")
            connection.sock.settimeout(None)  # The driver keeps the time, by whole events.
            connection.request("POST", self._path, subscribe, self._headers)
            with connection.getresponse() as answer:
                if answer.status != 200:
                    cause = f"{answer.status} {_text_of(answer) or answer.reason}"
                    return Ended(cause, answer.status, answer.getheader("Location", ""))
                self.id = answer.getheader(STREAM_ID, "")
                return self._read_events(answer, deliver)

    def _read_events(self, answer: http.client.HTTPResponse, deliver: Callable[[Message], None]) -> Ended:
        decoder = Decoder()
        while data := answer.read1(2**16):
            for event in filter(None, map(_parse, decoder.feed(data))):
                self._room.acquire()
                if self._is_closed:
                    return Ended("it was closed")
                deliver(event)
        if decoder.is_within_record:
            raise FramingError("the stream ended within a record")
        return Ended("the stream ended")


def _text_of(answer: http.client.HTTPResponse) -> str:
    return answer.read(_MOST_ANSWER_BYTES).decode(errors="replace").strip()


def _parse(record: bytes) -> Message | None:
    with suppress(ValueError, RecursionError):
        event = json.loads(record)
        if isinstance(event, dict) and isinstance(event.get("type"), str):
            return event
    log.warning("a record that is not an event was skipped: %r", record[:200])
    return None
