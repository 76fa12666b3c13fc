"""A server among several: it stands by, leads when it wins, and steps down at the first doubt."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import structlog

from orlop.model.errors import Invalid, NoLeader, NoQuorum
from orlop.model.servers import Member
from orlop.server.relay import Relay
from orlop.server.site import Site
from orlop.server.standby import build_standby
from orlop.server.term import leading
from orlop.store.base import Deposed
from orlop.store.zookeeper import ZooKeeperStore

T = TypeVar("T")

# ZooKeeper drops every client while it elects a leader of its own. Requests wait that out before they fail.
_ELECTION_S = 2.0
_FOLLOW_S = 0.02  # A standby reads a busy leader's commits in batches.
_LOOK_S = 1.0
_LEASE_LOOK_S = 0.25

log = structlog.get_logger()


class Succession:
    def __init__(self, site: Site, store: ZooKeeperStore, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called once, when the server first leads or stands by."""
        self._ready = cache(on_ready)
        self._site = site
        self._store = store
        self._session = store.session
        self._stirred = asyncio.Event()
        self._relay = Relay(site.peers, site.door.inner_address, self._session.timeout_s + 3, self._trouble)
        self._is_leaving = False
        self._last_said: tuple[object, ...] = ()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()

        def stir() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._stirred.set)

        self._session.on_change = stir
        door = self._site.door
        async with door.serving(build_standby(self._site, self._relay)), asyncio.TaskGroup() as group:
            group.create_task(self._take_turns())
            try:
                await asyncio.Future()
            finally:
                # Before anything is wound up, so that another server takes over meanwhile.
                self._is_leaving = True
                door.close()
                self._store.close()

    async def _take_turns(self) -> None:
        # Cancelling is not enough: a task group that fails at that moment raises its failure instead.
        while not self._is_leaving:
            await self._take_turn()

    async def _take_turn(self) -> None:
        self._stirred.clear()
        try:
            if await self._look():
                await self._lead()
            await self._call(self._store.follow)
            self._say(log.info, "standing by", leader=self._site.peers.leader)
            self._ready()
        except NoQuorum as error:
            self._say(log.warning, "waiting for ZooKeeper", cause=error.message)
        except NoLeader as error:
            self._say(log.warning, "stepped down", cause=error.message)
            self._stirred.set()
        await self._pause()
        await asyncio.sleep(_FOLLOW_S)

    async def _look(self) -> bool:
        peers = self._site.peers
        if not peers.running:
            self._check_company(await self._call(self._store.running))
        running, is_first = await self._call(self._store.look, peers.own)
        peers.note(running)
        return is_first

    def _check_company(self, running: list[Member]) -> None:
        """Before standing, which would make this server one of the cluster's."""
        for member in running:
            if member.address and member.tls != self._site.peers.own.tls:
                raise Invalid(
                    f"of this server and that at {member.address}, only one uses TLS",
                    "Give --tls to each server that listens on loopback.",
                )

    async def _lead(self) -> None:
        """It ends only by raising."""
        won_at = time.monotonic()
        try:
            async with leading(self._site, self._store) as server, asyncio.TaskGroup() as group:
                self._relay.is_leading = True
                self._site.peers.announce()
                self._say(
                    log.info,
                    "leading",
                    epoch=server.writer.control.epoch,
                    took_s=round(time.monotonic() - won_at, 2),
                )
                self._ready()
                group.create_task(self._keep_looking())
                try:
                    await self._watch_the_lease()
                finally:
                    self._relay.is_leading = False
        except ExceptionGroup as errors:
            expected, others = errors.split((NoLeader, NoQuorum))
            if others or not expected:
                raise
            raise _first(expected) from None

    async def _keep_looking(self) -> None:
        while self._store.is_leading:
            self._stirred.clear()
            await self._look()
            await self._pause()
        raise Deposed("the connection to ZooKeeper was lost, or another server has taken over")

    async def _watch_the_lease(self) -> None:
        """Apart from the above, whose calls hang when ZooKeeper does."""
        while self._store.is_leading:
            await asyncio.sleep(_LEASE_LOOK_S)
        raise Deposed("ZooKeeper has not confirmed in time that this server leads")

    def _trouble(self) -> NoQuorum | None:
        session = self._session
        is_lasting = not session.is_connected and time.monotonic() - session.broken_at > _ELECTION_S
        return session.no_quorum() if is_lasting else None

    async def _pause(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_S):
                await self._stirred.wait()

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._site.store_thread, function, *arguments)

    def _say(self, write: Callable[..., None], news: str, **details: object) -> None:
        # The cause of a wait names whichever member was tried last, so only its start is news.
        said = (news, details.get("leader"), details.get("epoch"))
        if said != self._last_said:
            self._last_said = said
            write(news, **details)


def _first(errors: ExceptionGroup[Any]) -> Exception:
    first: Exception = errors.exceptions[0]
    return _first(first) if isinstance(first, ExceptionGroup) else first
