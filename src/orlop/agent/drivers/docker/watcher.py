"""Tells those who wait on a container when to look at it again, over one connection for all.

Events are only hints: an engine skips a slow reader, and forgets them when it restarts. So running
containers are also listed after each connection, and on a timer.
"""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orlop.agent.drivers.docker import marks
from orlop.agent.drivers.docker.api import Api
from orlop.agent.faults import surviving
from orlop.model.errors import Unavailable

LIST_EVERY_S = 15
RECONNECT_S = 0.25

_ENDINGS = ("die", "died", "destroy", "remove")


class Watcher:
    def __init__(self, api: Api, owner: str) -> None:
        self._api = api
        self._label = f"{marks.OWNER}={owner}"
        self._hints: dict[str, set[asyncio.Event]] = {}
        self._loops = [asyncio.create_task(self._follow()), asyncio.create_task(self._list_on_a_timer())]
        for loop in self._loops:
            loop.add_done_callback(lambda _: self._wake(*self._hints))

    async def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        await asyncio.wait(self._loops)

    @contextmanager
    def watching(self, container_id: str) -> Iterator[asyncio.Event]:
        """Gives an event that is set if the container may have stopped. Look only after entering."""
        if any(loop.done() for loop in self._loops):
            raise Unavailable("the container engine is no longer being watched")
        hint = asyncio.Event()
        hints = self._hints.setdefault(container_id, set())
        hints.add(hint)
        try:
            yield hint
        finally:
            hints.discard(hint)
            if not hints:
                del self._hints[container_id]

    async def _follow(self) -> None:
        with _riding_out():
            await self._read_events()
        while True:
            await asyncio.sleep(RECONNECT_S)
            with _riding_out():
                await self._api.greet()  # It may have been upgraded, and refuse the version that we used.
                await self._read_events()

    async def _read_events(self) -> None:
        filters = {"type": ["container"]}
        if not self._api.podman:  # Its versions differ on the names of events, and on which have labels.
            filters |= {"label": [self._label], "event": ["die", "destroy"]}
        async with self._api.open("GET", "events", {"filters": filters}) as response:
            await self._list()
            unfinished = b""
            # Not readline, which has a limit that a container's labels can exceed.
            async for chunk in response.content.iter_any():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if event.get("Action") in _ENDINGS:
                        self._wake(event["Actor"]["ID"])

    async def _list_on_a_timer(self) -> None:
        while True:
            await asyncio.sleep(LIST_EVERY_S)
            with _riding_out():
                await self._list()

    async def _list(self) -> None:
        if self._hints:
            running = await self._api.containers(stopped_too=False, label=[self._label])
            self._wake(*self._hints.keys() - {container["Id"] for container in running})

    def _wake(self, *container_ids: str) -> None:
        for container_id in container_ids:
            for hint in self._hints.get(container_id, ()):
                hint.set()


@contextmanager
def _riding_out() -> Iterator[None]:
    """If watching ended, no container's exit would be noticed again."""
    with surviving("the container engine's answer was not understood"), suppress(Unavailable):
        yield
