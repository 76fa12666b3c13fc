"""Requests, over the standard library's HTTP client, which is far quicker to import than any other."""

import http.client
import os
import socket
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from orlop.model.errors import OrlopError, TimedOut, Unavailable, error_from_code
from orlop.model.views import Problem
from orlop.pki.tokens import Ticket, parse_token
from orlop.pki.trust import SERVER_NAME, find_target, trusting_context, unreachable

T = TypeVar("T")

_CONNECT_S = 5.0
_REPEAT_FOR_S = 10.0

Query = Mapping[str, object]


def path_of(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)


class Transport:
    def __init__(self, server: str, token: str, timeout_s: float, hint: str = "") -> None:
        ticket = parse_token(token)
        self.target = find_target(ticket, server)
        self.timeout_s = timeout_s
        self._hint = hint  # In place of the usual one, when the server cannot be reached.
        self._authorization = f"Bearer {Ticket(ticket.secret)}"
        self._tls: ssl.SSLContext | None = None

    def get(self, path: str, kind: type[T], query: Query | None = None, wait_s: float = 0) -> T:
        with self.open("GET", path, query, timeout_s=self.timeout_s + wait_s) as response:
            return self.decode(response.read(), kind)

    def write(
        self,
        method: str,
        path: str,
        kind: type[T],
        body: object = None,
        query: Query | None = None,
        timeout_s: float | None = None,
    ) -> T:
        """If the answer is lost it asks again under the same key, so the write is applied once."""
        headers = {
            "Idempotency-Key": f"{time.time_ns():016x}{os.urandom(8).hex()}",
            "Content-Type": "application/json",
        }
        data = msgspec.json.encode({} if body is None else body)
        give_up_at = None
        while True:
            try:
                with self.open(method, path, query, data, headers, timeout_s or self.timeout_s) as response:
                    return self.decode(response.read(), kind)
            except _Broken as error:
                give_up_at = give_up_at or time.monotonic() + _REPEAT_FOR_S
                failure: OrlopError = error
            except _Unreachable as error:
                if give_up_at is None:
                    raise
                failure = error
            if time.monotonic() > give_up_at:
                raise Unavailable(
                    f"{failure.message}; the change may or may not have been made", failure.hint
                )
            time.sleep(0.2)

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: bytes | IO[bytes] | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        """A successful response. With no time-out it may stay quiet for ever, as a stream does."""
        with closing(self._connect(timeout_s)) as connection:
            try:
                url = path + _query_string(query or {})
                with suppress(ConnectionError):  # The server may have refused early, and said why.
                    connection.request(
                        method, url, body, {"Authorization": self._authorization, **(headers or {})}
                    )
                response = connection.getresponse()
                if response.status != 200:
                    problem = self.decode(response.read(), Problem)
                    raise error_from_code(problem.code, problem.message, problem.hint)
                yield response
            except TimeoutError as error:
                raise TimedOut(
                    f"the server at {self.target.url} did not answer in {timeout_s:g} s"
                ) from error
            except (ConnectionError, ssl.SSLError, http.client.HTTPException) as error:
                raise _Broken(
                    f"the connection to {self.target.url} was broken",
                    self._hint or "Check that the server is running.",
                ) from error

    def decode(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"what answers at {self.target.url} is not an Orlop server of this version"
            ) from error

    def _connect(self, timeout_s: float | None) -> http.client.HTTPConnection:
        target = self.target
        connection = http.client.HTTPConnection(target.host, target.port, blocksize=2**18)
        if target.fingerprint and self._tls is None:
            self._tls = trusting_context(target, _CONNECT_S)
        try:
            stream: Any = socket.create_connection((target.host, target.port), _CONNECT_S)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._tls:
                stream = self._tls.wrap_socket(stream, server_hostname=SERVER_NAME)
        except OSError as error:
            failure = unreachable(target, error)
            raise _Unreachable(failure.message, self._hint or failure.hint) from error
        stream.settimeout(timeout_s)
        connection.sock = stream
        return connection


class _Unreachable(Unavailable):
    """Nothing was sent."""


class _Broken(Unavailable):
    """The request may have arrived."""


def _query_string(query: Query) -> str:
    given = {key: "true" if value is True else value for key, value in query.items() if value is not False}
    text = urlencode({key: value for key, value in given.items() if value not in (None, "")}, doseq=True)
    return f"?{text}" if text else ""
