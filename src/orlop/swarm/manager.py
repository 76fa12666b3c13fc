"""A Swarm's manager, through the Docker Engine API."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiodocker
import aiohttp

from orlop.model.errors import Conflict, NotFound, Unavailable
from orlop.swarm.snapshot import Service, Snapshot, SwarmNode, dig

_CALL_S = 60
_NOT_A_MANAGER, _NO_CONNECTION = 503, 900


class Invitation(NamedTuple):
    token: str
    address: str


class Manager:
    def __init__(self, engines: Sequence[str]) -> None:
        self._engines: list[str | None] = [*engines] or [None]
        self._client: aiodocker.Docker | None = None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def invitation(self) -> Invitation:
        """Asked for anew each time, since the token can be rotated."""
        async with self._asking() as docker:
            swarm, info = await docker.swarm.inspect(), await docker.system.info()
            own = await docker.nodes.inspect(node_id=dig(info, "Swarm.NodeID"))
        return Invitation(dig(swarm, "JoinTokens.Worker"), dig(own, "ManagerStatus.Addr", ""))

    async def swarm_id(self) -> str:
        async with self._asking() as docker:
            return str((await docker.swarm.inspect())["ID"])

    async def snapshot(self) -> Snapshot:
        """Tasks come last, so that a node which is seen to be paused has all of its tasks among them."""
        async with self._asking() as docker:
            lists = [await docker.nodes.list(), await docker.services.list(), await docker.tasks.list()]
        return Snapshot.of(*(map(dict, each) for each in lists))

    async def update(self, node: SwarmNode, availability: str = "", labels: Mapping[str, str] = {}) -> None:
        """Raises `Conflict` if the node has changed since it was read."""
        spec = node.spec | {
            "Availability": availability or node.availability,
            "Labels": {**node.labels, **labels},
        }
        async with self._asking() as docker:
            await docker.nodes.update(node_id=node.id, version=node.version, spec=spec)

    async def remove_node(self, node: SwarmNode) -> None:
        async with self._asking() as docker:
            # Swarm takes a while to notice that the machine is gone, and would refuse until then.
            await docker.nodes.remove(node_id=node.id, force=True)

    async def remove_service(self, service: Service) -> None:
        async with self._asking() as docker:
            await docker.services.delete(service.id)

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[aiodocker.Docker]:
        where = f"the engine at {self._engines[0]}" if self._engines[0] else "the Docker engine"
        try:
            self._client = self._client or aiodocker.Docker(self._engines[0])
            async with asyncio.timeout(_CALL_S):
                yield self._client
            return
        except aiodocker.DockerError as error:
            message = str(error.message).strip().rstrip(".")
            if error.status == 404:
                raise NotFound(f"{where} answered: {message}") from error
            if error.status not in (_NOT_A_MANAGER, _NO_CONNECTION):
                raise Conflict(f"{where} answered: {message}") from error
            cause = message
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = str(error) or "it did not answer in time"
        await self.close()
        self._engines.append(self._engines.pop(0))
        raise Unavailable(f"cannot use {where}: {cause}", "Name a manager's with --engine or DOCKER_HOST.")
