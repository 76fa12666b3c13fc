"""A session with ZooKeeper, in which every call has a deadline and every failure a cause."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from kazoo import exceptions
from kazoo.client import KazooClient, KazooState, TransactionRequest
from kazoo.handlers.threading import KazooTimeoutError, SequentialThreadingHandler
from kazoo.retry import KazooRetry
from kazoo.security import make_digest_acl

from orlop.model.errors import Invalid, NoQuorum
from orlop.store.zookeeper.location import Location

_CLOSE_S = 1.0
_SESSIONS_BEFORE_RENEWAL = 3
_BROKEN = (exceptions.ConnectionLoss, exceptions.SessionExpiredError, exceptions.SessionMovedError)

# kazoo warns of each attempt to connect. The server says once what that means.
_QUIET = logging.Logger("kazoo", logging.ERROR)


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Left alone, kazoo spends a whole session's time on one silent member, and keeps quiet about why."""

    def __init__(self, connect_s: float) -> None:
        super().__init__()
        self._connect_s = connect_s
        self.failure = ""

    def create_connection(self, *arguments: Any, **options: Any) -> Any:
        try:
            connection = super().create_connection(*arguments, **options | {"timeout": self._connect_s})
        except OSError as error:
            cause = getattr(error, "verify_message", None) or error.strerror or "no answer"
            self.failure = f"{options['hostname']}:{options['address'][1]}: {cause}"
            raise
        self.failure = ""
        return connection


class Session:
    def __init__(self, location: Location, timeout_s: float) -> None:
        self.location = location
        self.timeout_s = timeout_s
        self.on_change: Callable[[], None] = lambda: None  # Called on kazoo's threads.
        self.breaks = 0  # How often the connection has been lost.
        self.broken_at = time.monotonic()
        self._start()

    @property
    def id(self) -> int:
        if not (known := self._client.client_id):
            raise self.no_quorum()
        return int(known[0])

    @property
    def is_connected(self) -> bool:
        return bool(self._client.connected)

    @property
    def client(self) -> Any:
        """What is asked of kazoo while it has no connection would wait for one, however long that took."""
        if not self.is_connected:
            raise self.no_quorum()
        return self._client

    def wait_to_connect(self, timeout_s: float) -> None:
        if not self._connected.wait(timeout_s):
            raise self.no_quorum()

    def path(self, *names: str) -> str:
        return "/".join((self.location.path, *names))

    def watch(self, _: object) -> None:
        self.on_change()

    def wait(self, result: Any) -> Any:
        try:
            return result.get(timeout=self.timeout_s)
        except (*_BROKEN, KazooTimeoutError) as error:
            raise self.no_quorum() from error
        except (exceptions.NoAuthError, exceptions.AuthFailedError) as error:
            raise self._forbidden() from error

    def transact(self, transaction: TransactionRequest) -> list[Any]:
        """kazoo returns a transaction's failures among its results. This raises the one that caused them."""
        results: list[Any] = self.wait(transaction.commit_async())
        for result in results:
            if isinstance(result, exceptions.NoAuthError):
                raise self._forbidden()
            if isinstance(result, _BROKEN):
                raise self.no_quorum()
            if isinstance(result, Exception) and not isinstance(result, exceptions.RolledBackError):
                raise result
        return results

    def no_quorum(self) -> NoQuorum:
        detail = f" ({self._handler.failure})" if self._handler.failure else ""
        return NoQuorum(
            f"ZooKeeper at {self.location} has no quorum, or is out of this server's reach{detail}",
            "Tasks keep running. Check that a majority of its members are up.",
        )

    def revive(self) -> None:
        """An ensemble that was rebuilt refuses for ever a client that has seen more than it has."""
        waited_s = time.monotonic() - max(self.broken_at, self._started_at)
        if not self.is_connected and waited_s > _SESSIONS_BEFORE_RENEWAL * self.timeout_s:
            self.close()
            self._start()

    def close(self) -> None:
        """Ends the session, so that the next server need not wait for it to time out."""
        client = self._client
        if self._note not in client.state_listeners:
            return
        client.remove_listener(self._note)

        def end() -> None:
            client.stop()
            client.close()

        closer = threading.Thread(target=end, daemon=True)
        closer.start()
        closer.join(_CLOSE_S)

    def _start(self) -> None:
        location = self.location
        user, _, password = location.login.partition(":")
        self._started_at = time.monotonic()
        self._handler = _Handler(self.timeout_s / (len(location.hosts) + 1))
        self._client = KazooClient(
            ",".join(location.hosts),
            self.timeout_s,
            handler=self._handler,
            auth_data=[("digest", location.login)] if user else None,
            default_acl=[make_digest_acl(user, password, all=True)] if user else None,
            connection_retry=KazooRetry(max_tries=-1, delay=0.05, max_delay=0.3),
            logger=_QUIET,
            use_ssl=location.tls,
            check_hostname=location.tls,
            ca=location.ca,
            certfile=location.cert,
            keyfile=location.key,
        )
        self._client.add_listener(self._note)
        self._connected = self._client.start_async()

    def _note(self, state: str) -> None:
        if state != KazooState.CONNECTED:
            self.breaks += 1
            self.broken_at = time.monotonic()
        self.on_change()

    def _forbidden(self) -> Invalid:
        whom = f"the user {self.location.login.partition(':')[0]}" if self.location.login else "no login"
        return Invalid(
            f"ZooKeeper does not allow {self.location} to be used with {whom}",
            "Give the login that the store was made with, by ending its address with ?auth=FILE.",
        )
