"""Requests, over the standard library's HTTP client, which is far quicker to import than any other."""

import http.client
import os
import random
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from orlop.client.dialling import Dialler, Unreachable, Watched
from orlop.model.errors import (
    NoLeader,
    NoQuorum,
    OrlopError,
    Overloaded,
    TimedOut,
    Unavailable,
    error_from_code,
)
from orlop.model.views import Problem
from orlop.pki.tokens import Ticket, parse_token
from orlop.pki.trust import Target, find_targets

T = TypeVar("T")

_REPEAT_FOR_S = 10.0
_FAILOVER_S = 25.0

Query = Mapping[str, object]
Body = bytes | IO[bytes] | Iterable[bytes] | None
Refusing = set[Target]  # Servers that have no quorum.


def path_of(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)


class Transport:
    def __init__(self, server: str, token: str, timeout_s: float, hint: str = "") -> None:
        ticket = parse_token(token)
        self.timeout_s = timeout_s
        self._dialler = Dialler(find_targets(ticket, server), hint)
        self._has_several = len(self._dialler.targets) > 1
        self._hint = hint
        self._authorization = f"Bearer {Ticket(ticket.secret)}"

    @property
    def target(self) -> Target:
        return self._dialler.targets[0]

    def get(self, path: str, kind: type[T], query: Query | None = None, wait_s: float = 0) -> T:
        def attempt(refusing: Refusing) -> T:
            with self._exchange("GET", path, query, None, {}, self.timeout_s + wait_s, refusing) as response:
                return self.decode(response.read(), kind)

        return self._repeat(attempt, is_write=False)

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
        data, limit_s = msgspec.json.encode({} if body is None else body), timeout_s or self.timeout_s

        def attempt(refusing: Refusing) -> T:
            with self._exchange(method, path, query, data, headers, limit_s, refusing) as response:
                return self.decode(response.read(), kind)

        return self._repeat(attempt, is_write=True)

    def upload(self, path: str, file: IO[bytes]) -> None:
        """For what can be sent twice without harm."""
        headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}

        def attempt(refusing: Refusing) -> None:
            file.seek(0)
            with self._exchange("PUT", path, None, file, headers, None, refusing):
                pass

        self._repeat(attempt, is_write=False)

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Body = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        """A successful response. With no time-out it may stay quiet for as long as the server has a pulse."""
        with ExitStack() as stack:

            def attempt(refusing: Refusing) -> http.client.HTTPResponse:
                exchange = self._exchange(method, path, query, body, headers or {}, timeout_s, refusing)
                return stack.enter_context(exchange)

            yield self._repeat(attempt, is_write=False) if method == "GET" else attempt(set())

    def decode(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"what answers at {self.target.url} is not an Orlop server of this version"
            ) from error

    def _repeat(self, attempt: Callable[[Refusing], T], *, is_write: bool) -> T:
        """Rides out a restart, a failover or a busy moment. With no quorum anywhere, it fails at once."""
        refusing, no_quorum = Refusing(), None
        give_up_at, is_in_doubt, pause_s = None, False, 0.01
        while True:
            try:
                return attempt(refusing)
            except NoQuorum as error:
                failure: OrlopError = error
                no_quorum = error
                if len(refusing) < len(self._dialler.targets):
                    continue
                break
            except Unreachable as error:
                failure = no_quorum or error
                if no_quorum or give_up_at is None:
                    break
            except _Broken as error:
                failure, is_in_doubt = error, True
                if not (is_write or self._has_several):
                    break
            except (NoLeader, Overloaded) as error:
                failure, is_in_doubt = error, is_in_doubt or isinstance(error, NoLeader)
            give_up_at = give_up_at or time.monotonic() + (
                _FAILOVER_S if self._has_several else _REPEAT_FOR_S
            )
            if time.monotonic() > give_up_at:
                break
            time.sleep(random.uniform(1, 1.5) if isinstance(failure, Overloaded) else pause_s)
            pause_s = min(2 * pause_s, 0.1)
        if is_write and is_in_doubt:
            raise Unavailable(f"{failure.message}; the change may or may not have been made", failure.hint)
        raise failure

    @contextmanager
    def _exchange(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: Body,
        headers: Mapping[str, str],
        timeout_s: float | None,
        refusing: Refusing,
    ) -> Iterator[http.client.HTTPResponse]:
        target, stream = self._dialler.connect(refusing)
        stream.settimeout(timeout_s)
        with closing(http.client.HTTPConnection(target.host, target.port, blocksize=2**18)) as connection:
            connection.sock = stream
            try:
                url = path + _query_string(query or {})
                with suppress(ConnectionError):  # The server may have refused early, and said why.
                    connection.request(method, url, body, {"Authorization": self._authorization, **headers})
                if self._has_several:
                    self._dialler.await_answer(target, stream, timeout_s)
                if timeout_s is None:
                    watched: Any = Watched(self._dialler, target, stream)
                    connection.response_class = lambda _, method: http.client.HTTPResponse(  # type: ignore[assignment]
                        watched, method=method
                    )
                response = connection.getresponse()
                if response.status != 200:
                    problem = self.decode(response.read(), Problem)
                    raise error_from_code(problem.code, problem.message, problem.hint)
                yield response
            except (NoLeader, NoQuorum) as error:
                self._dialler.demote(target)
                if isinstance(error, NoQuorum):
                    refusing.add(target)
                raise
            except TimeoutError as error:
                raise TimedOut(
                    f"the server at {target.url} did not answer in {timeout_s or 0:g} s"
                ) from error
            except (ConnectionError, ssl.SSLError, http.client.HTTPException) as error:
                self._dialler.demote(target)
                raise _Broken(
                    f"the connection to {target.url} was broken",
                    self._hint or "Check that the server is running.",
                ) from error


class _Broken(Unavailable):
    """The request may have arrived."""


def _query_string(query: Query) -> str:
    given = {key: "true" if value is True else value for key, value in query.items() if value is not False}
    text = urlencode({key: value for key, value in given.items() if value not in (None, "")}, doseq=True)
    return f"?{text}" if text else ""
