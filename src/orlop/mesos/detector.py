"""Finds the leading master in ZooKeeper: the `json.info_` child with the lowest number."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError

from orlop.mesos.address import Address, parse_address
from orlop.mesos.interface import log

CHILD = "json.info_"

_URI = re.compile(r"(?:zk|zoo)://(?:([^/]+)@)?([^/@]+)(/.*)?")
_CONTENDER = re.compile(re.escape(CHILD) + r"(\d+)")
_TIMEOUT_S = 10
_RETRY_S = 1


def open_zookeeper(uri: str) -> tuple[KazooClient, str]:
    """A client that is not yet started, and the path, for zk://[USER:PASSWORD@]HOST:PORT,.../PATH."""
    match = _URI.fullmatch(uri.strip())
    if not match:
        raise ValueError("a ZooKeeper address is written zk://HOST:PORT,HOST:PORT/PATH")
    login, hosts, path = match.groups()
    client = KazooClient(
        hosts,
        timeout=_TIMEOUT_S,
        auth_data=[("digest", login)] if login else None,
        connection_retry={"max_tries": -1, "max_delay": 5},
    )
    return client, (path or "").rstrip("/") or "/"


class MasterDetector:
    """Reports the leader, or none, until stopped. While ZooKeeper is out of reach, its last word stands."""

    def __init__(self, uri: str, report: Callable[[list[Address]], None]) -> None:
        self._client, self._path = open_zookeeper(uri)
        self._report = report
        self._changed = threading.Event()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._watch, name="mesos-detector", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        self._changed.set()

    def _note_change(self, _: object) -> None:
        self._changed.set()

    def _watch(self) -> None:
        self._client.add_listener(self._note_change)
        self._client.start_async()
        try:
            while not self._is_stopped:
                self._changed.clear()
                is_known = self._client.connected and self._look()
                if not self._is_stopped:
                    self._changed.wait(None if is_known else _RETRY_S)
        finally:
            self._client.stop()
            self._client.close()

    def _look(self) -> bool:
        try:
            leaders = self._leaders()
        except NoNodeError:
            return False  # It went between two reads.
        except (KazooException, KazooTimeoutError) as error:
            log.warning("ZooKeeper did not say which master leads: %r", error)
            return False
        if not self._is_stopped:
            self._report(leaders)
        return True

    def _leaders(self) -> list[Address]:
        client, watch = self._client, self._note_change
        if not client.exists_async(self._path, watch).get(timeout=_TIMEOUT_S):
            return []
        children = client.get_children_async(self._path, watch).get(timeout=_TIMEOUT_S)
        contenders = [(int(match[1]), match[0]) for match in map(_CONTENDER.fullmatch, children) if match]
        if not contenders:
            return []
        child = f"{self._path.rstrip('/')}/{min(contenders)[1]}"
        content, _ = client.get_async(child, watch).get(timeout=_TIMEOUT_S)
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            address = json.loads(content)["address"]
            return [parse_address(str(Address(address.get("ip") or address["hostname"], address["port"])))]
        log.warning("the leader's entry %s in ZooKeeper has no address: %.200r", child, content)
        return []
