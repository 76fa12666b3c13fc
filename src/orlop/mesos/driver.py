"""What both drivers do: stay subscribed, run callbacks in order, and keep calls across a gap.

The driver's thread takes everything from one inbox: a stream's events, and the nudges that tell it to look at
its flags. So it can wait for all of them at once and with a deadline, and `stop` is safe in a signal handler.
"""

import json
import math
import random
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import Any

from addict import Dict

from orlop.mesos.address import Address, parse_address
from orlop.mesos.errors import MesosError
from orlop.mesos.interface import log
from orlop.mesos.stream import BROKEN, Ended, Stream
from orlop.mesos.utils import Message

_FIRST_PAUSE_S = 2.0
_LONGEST_PAUSE_S = 15.0
_MOST_REDIRECTS = 5
_MOST_KEPT_CALLS = 100_000
_NOT_SUBSCRIBED = (307, 403, 503)
_PASSING = (307, 408, 429)  # With every 5xx, the refusals of a subscription that are worth another try.


class Driver(ABC):
    _path: str
    _asks_version = False

    def __init__(
        self, headers: dict[str, str], use_addict: bool, timeout_s: float, call_timeout_s: float
    ) -> None:
        self._headers = headers
        self._use_addict = use_addict
        self._timeout_s = timeout_s
        self._call_timeout_s = call_timeout_s
        self._silence_s = math.inf  # How long a subscription may bring no event.
        self._inbox = SimpleQueue[tuple[Stream, Message | Ended] | None]()
        self._thread: threading.Thread | None = None
        self._is_running = False
        self._failure: BaseException | None = None
        self._addresses: list[Address] = []
        self._has_moved = False
        self._stream: Stream | None = None  # The latest that was opened.
        self._doubted: Stream | None = None  # One whose calls fail. It stays open until another takes over.
        self._lock = threading.RLock()  # For the next two. It is never held over I/O or a callback.
        self._subscribed: Stream | None = None
        self._kept = deque[Message]()

    @property
    def aborted(self) -> bool:
        """True before `start`, and once the driver has been stopped or has given up."""
        return not self._is_running

    @property
    def connected(self) -> bool:
        return self._subscribed is not None

    @property
    def master(self) -> str | None:
        return str(self._stream.address) if self._stream else None

    @property
    def stream_id(self) -> str | None:
        stream = self._subscribed
        return stream.id if stream else None

    def start(self) -> None:
        if self._is_running:
            log.warning("the driver has already been started")
            return
        if self._thread:
            self._thread.join()
        self._prepare()
        self._is_running, self._failure = True, None
        self._thread = threading.Thread(target=self._work, name="mesos-driver", daemon=True)
        self._thread.start()

    def abort(self) -> None:
        """Ends the driver, and leaves the tasks running."""
        self._is_running = False
        self._inbox.put(None)

    def join(self) -> None:
        """Waits for the driver to end. If it gave up, this raises the cause."""
        if self._thread:
            self._thread.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def run(self) -> None:
        self.start()
        self.join()

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _subscription(self) -> Message: ...

    @abstractmethod
    def _handlers(self) -> Mapping[str, Callable[[Any], object]]:
        """By an event's type, what takes its payload."""

    @abstractmethod
    def _listener(self) -> object:
        """What has the callbacks."""

    @abstractmethod
    def _addressed(self, call: Message) -> Message:
        """The call with the ids that say whose it is, which may not have been known when it was made."""

    @abstractmethod
    def _for_later(self, call: Message, may_have_arrived: bool) -> list[Message]:
        """What to send on the next subscription, in place of a call that did not get through."""

    @abstractmethod
    def _lost(self) -> None:
        """A subscription has ended, or none could be made."""

    @abstractmethod
    def _finish(self) -> None:
        """The last thing on the driver's thread before its stream is closed."""

    def _follow(self, addresses: list[Address]) -> None:
        if addresses != self._addresses:
            self._addresses, self._has_moved = addresses, True
            self._inbox.put(None)

    def _work(self) -> None:
        try:
            self._stay_subscribed()
        except BaseException as error:  # A callback's sys.exit() too, which `join` passes on.
            self._failure = error
            if isinstance(error, Exception):
                log.error("the driver gave up: %s", error)
        self._is_running, was_subscribed = False, self.connected
        try:
            self._finish()
        finally:
            for stream in filter(None, (self._stream, self._doubted)):
                stream.close()
            if self._kept:
                log.warning("the driver ended with %d calls unsent", len(self._kept))
            self._subscribed = self._doubted = None
            if was_subscribed:
                self._call_back("disconnected")

    def _stay_subscribed(self) -> None:
        pause_s, since, last = _FIRST_PAUSE_S, time.monotonic(), None
        while self._is_running:
            if self._has_moved:
                self._has_moved, pause_s, last = False, _FIRST_PAUSE_S, None
            # A redirect may have led to a master that is the only one left, or to one that is now dead.
            for address in dict.fromkeys(filter(None, [last, *self._addresses])):
                if served := self._try(address):
                    pause_s, since, last = _FIRST_PAUSE_S, time.monotonic(), served
                if served or self._is_interrupted:
                    break
            is_still_there = self._doubted and not self._doubted.has_ended
            if not (self._is_interrupted or is_still_there):
                self._lost()
            left_s = since + self._timeout_s - time.monotonic()
            if self._is_running and left_s <= 0:
                raise MesosError(f"no subscription could be made in {self._timeout_s:g} s")
            self._next(None, min(pause_s * random.uniform(0.75, 1.25), _LONGEST_PAUSE_S, left_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    @property
    def _is_interrupted(self) -> bool:
        return self._has_moved or not self._is_running

    def _try(self, address: Address) -> Address | None:
        """Holds a subscription for as long as it lasts. Returns where, if one was made."""
        for _ in range(1 + _MOST_REDIRECTS):
            stream = self._open(address)
            was_subscribed, ended = self._listen(stream)
            if not self._is_running:
                break  # The stream stays open, since a master takes no TEARDOWN without it.
            self._subscribed = None
            if stream is not self._doubted:
                stream.close()
            if was_subscribed:
                log.warning("the subscription at %s is over: %s", address, ended.cause)
                self._call_back("disconnected")
                return address
            if ended.status and ended.status < 500 and ended.status not in _PASSING:
                self._call_back("error", ended.cause)
                raise MesosError(f"{address} refused the subscription: {ended.cause}", ended.status)
            if not (ended.status == 307 and (leader := _redirected(address, ended.location))):
                log.warning("could not subscribe at %s: %s", address, ended.cause)
                break
            address = leader
        return None

    def _open(self, address: Address) -> Stream:
        before, stream = self._stream, Stream(address, self._path, self._headers, self._call_timeout_s)
        stream.version = before.version if before and before.address == address else None
        self._stream = stream
        stream.open(
            _encode(self._subscription()),
            lambda item: self._inbox.put((stream, item)),
            ask_version=self._asks_version and not stream.version,
        )
        return stream

    def _listen(self, stream: Stream) -> tuple[bool, Ended]:
        is_subscribed, deadline = False, time.monotonic() + 3 * self._call_timeout_s
        while (item := self._next(stream, deadline - time.monotonic())) is not None:
            if isinstance(item, Ended):
                return is_subscribed, item
            stream.event_taken()
            if is_subscribed or item["type"] == "ERROR":
                self._dispatch(item)
            elif item["type"] == "SUBSCRIBED":
                is_subscribed = self._dispatch(item)
            if is_subscribed:
                deadline = time.monotonic() + self._silence_s
        if self._has_moved:
            return is_subscribed, Ended("another master leads, or none")
        return is_subscribed, Ended("its calls fail" if stream is self._doubted else "it has fallen silent")

    def _next(self, stream: Stream | None, timeout_s: float) -> Message | Ended | None:
        """The stream's next item, or None if the wait ran out or there is a reason to leave the stream."""
        deadline = time.monotonic() + timeout_s
        while not self._is_interrupted and not (stream and stream is self._doubted):
            if (left_s := deadline - time.monotonic()) <= 0:
                break
            try:
                entry = self._inbox.get(timeout=min(left_s, 3600))
            except Empty:
                continue
            if entry and entry[0] is stream:
                return entry[1]
        return None

    def _dispatch(self, event: Message) -> bool:
        """Whether the event was understood."""
        handler = self._handlers().get(event["type"])
        if handler is None:
            log.warning("an event of the unknown type %r was skipped", event["type"][:100])
            return False
        try:
            handler(event.get(event["type"].lower(), {}))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            log.warning("a malformed %s event was skipped: %r", event["type"], error)
            return False
        return True

    def _call_back(self, name: str, *arguments: Any) -> bool:
        """Whether the callback returned."""
        try:
            if callback := getattr(self._listener(), name, None):
                callback(self, *arguments)
        except Exception:
            log.exception("the callback %s raised, and the driver carries on", name)
            return False
        return True

    def _shown(self, message: Any) -> Any:
        """A copy for a callback."""
        if not isinstance(message, dict):
            raise TypeError(f"an object was expected, not {message!r:.100}")
        return Dict(message) if self._use_addict else dict(message)

    def _begin_calls(self) -> None:
        """Sends what was kept, ahead of any new call."""
        stream = self._stream
        assert stream
        if self._subscribed is stream:
            return
        if self._doubted:
            self._doubted.close()
            self._doubted = None
        while stream is not self._doubted:
            with self._lock:
                if not self._kept:
                    self._subscribed = stream
                    return
                call = self._kept.popleft()
            try:
                # A 403 so soon is about the call itself, which would otherwise be tried for ever.
                self._kept.extendleft(reversed(self._post(stream, call, retried_on=(307, 503))))
            except MesosError as error:
                log.error("%s", error)

    def _send(self, call: Message) -> None:
        call = json.loads(_encode(call))  # It may be kept, and its caller may change the parts meanwhile.
        with self._lock:
            stream = self._subscribed
            if stream is None:
                self._keep(self._for_later(call, False))
                return
        for later in self._post(stream, call, retried_on=_NOT_SUBSCRIBED):
            with self._lock:
                if self._subscribed is None:
                    self._keep([later])
                    continue
            self._send(later)  # The next subscription is already there.

    def _keep(self, calls: list[Message]) -> None:
        if len(self._kept) + len(calls) > _MOST_KEPT_CALLS:
            raise MesosError(f"the driver is not subscribed, and already keeps {_MOST_KEPT_CALLS:,} calls")
        self._kept.extend(calls)

    def _post(self, stream: Stream, call: Message, retried_on: tuple[int, ...]) -> list[Message]:
        """Returns what is left for the next subscription."""
        try:
            status, cause = stream.post(_encode(self._addressed(call)))
        except BROKEN as error:
            cause, may_have_arrived = repr(error), not isinstance(error, ConnectionRefusedError)
        else:
            if 200 <= status < 300:
                return []
            may_have_arrived = status in (502, 503, 504)  # A proxy's word, or a commit that is in doubt.
            is_stale = stream.has_ended or stream is not self._stream
            if not (status in retried_on or may_have_arrived or is_stale):
                raise MesosError(f"{stream.address} refused {call['type']}: {status} {cause}", status)
        log.warning("%s did not get through to %s: %s", call["type"], stream.address, cause)
        self._doubt(stream)
        return self._for_later(call, may_have_arrived)

    def _doubt(self, stream: Stream) -> None:
        """Only a new subscription makes sure that a call which is still on its way can no longer count."""
        with self._lock:
            if stream is self._stream and (
                self._subscribed is stream or self._thread is threading.current_thread()
            ):
                self._subscribed, self._doubted = None, stream
        self._inbox.put(None)


def _encode(message: Message) -> bytes:
    return json.dumps(message, allow_nan=False).encode()


def _redirected(origin: Address, location: str) -> Address | None:
    try:
        return parse_address(location, tls=origin.tls)
    except ValueError as error:
        log.warning("%s sent a bad redirect: %s", origin, error)
        return None
