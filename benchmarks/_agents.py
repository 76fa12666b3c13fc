"""Thousands of stand-ins for agents, in one process: `python -m benchmarks._agents TOKEN_FILE COUNT`.

Each joins, holds a TLS stream of its own, sends heartbeats, reports its tasks as running and connects again
when its stream breaks, as an agent does. None runs anything. A line is printed whenever all have their
assignments.
"""

import asyncio
import asyncio.sslproto
import copy
import gc
import os
import random
import resource
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec

from orlop.agent.uplink import Socket, Uplink
from orlop.agent.usage import MEASURE_S
from orlop.model import wire
from orlop.model.errors import Unavailable
from orlop.model.node import NodeFacts, Usage
from orlop.model.status import Desired, TaskState, TaskStatus
from orlop.model.views import JoinRequest
from orlop.pki.tokens import Ticket, hash_secret, new_secret, parse_token

FACTS = NodeFacts("127.0.0.1", resources={"cpu": 64, "memory": 256 * 2**30}, drivers=("docker",))

_DECODER = msgspec.msgpack.Decoder(wire.ToAgent)
_HEARTBEAT = msgspec.msgpack.encode(wire.Heartbeat())
_RUNNING = TaskStatus(TaskState.RUNNING)
_STOPPED = TaskStatus(TaskState.STOPPED)


class Crowd:
    def __init__(self, join: Ticket, count: int) -> None:
        self._join = join
        self._count = count
        # Thousands of sessions and TLS contexts would make this process, and not the server, the limit.
        self._shared = Uplink(join)
        self._connecting = asyncio.Semaphore(100)
        self._connected: set[str] = set()
        self._reserved: dict[str, dict[str, float]] = {}  # By revision.
        self._tasks: dict[str, dict[str, str]] = {}  # By node, each task's revision.

    async def run(self) -> None:
        await asyncio.gather(*(self._live(f"n{number}") for number in range(self._count)))

    def origin(self, name: str) -> tuple[Ticket, NodeFacts]:
        """The token that a node joins with, and what it says of itself."""
        return self._join, FACTS

    def _notice(self, name: str, socket: Socket, orders: wire.Orders, stream: AsyncExitStack) -> None:
        if orders.whole:
            self._tasks[name] = {}
            stream.callback(asyncio.create_task(self._measure(name, socket)).cancel)
        self._reserved.update((key, bundle.spec.task.reservations) for key, bundle in orders.bundles.items())
        for task in orders.tasks:
            if task.desired is Desired.RUN:
                self._tasks[name][task.id] = task.revision
            else:
                self._tasks[name].pop(task.id, None)

    async def _measure(self, name: str, socket: Socket) -> None:
        busy = random.uniform(0.2, 0.9)
        await asyncio.sleep(random.uniform(0, MEASURE_S))
        with suppress(OSError):
            while True:
                asked = {key: self._reserved[revision] for key, revision in self._tasks[name].items()}
                measured = {
                    key: Usage(each["cpu"] * busy * random.uniform(0.8, 1.2), int(each["memory"] * busy))
                    for key, each in asked.items()
                }
                if measured:
                    await socket.send_bytes(msgspec.msgpack.encode(wire.Report(measured=measured)))
                await asyncio.sleep(MEASURE_S)

    async def _live(self, name: str) -> None:
        uplink, ticket = copy.copy(self._shared), self._join._replace(secret=new_secret())
        async with self._connecting:
            join, facts = self.origin(name)
            while uplink.ticket is not ticket:
                with suppress(Unavailable):  # On a busy machine, a handshake may time out.
                    await uplink.join(join, JoinRequest(name, hash_secret(ticket.secret), facts))
                    uplink.ticket = ticket
        while True:
            with suppress(Unavailable, OSError):
                await self._follow(name, uplink)
            self._connected.discard(name)
            await asyncio.sleep(random.uniform(0.5, 2))

    async def _follow(self, name: str, uplink: Uplink) -> None:
        async with AsyncExitStack() as stack:
            async with self._connecting:
                socket = await stack.enter_async_context(uplink.socket("stream"))
            await socket.send_bytes(msgspec.msgpack.encode(wire.Hello(wire.PROTOCOL, self.origin(name)[1])))
            async for message in socket:
                if not isinstance(message.data, bytes):
                    return
                if isinstance(orders := _DECODER.decode(message.data), wire.Orders):
                    if orders.whole:
                        stack.callback(asyncio.create_task(_beat(socket, orders.heartbeat_s)).cancel)
                        self._arrive(name)
                    self._notice(name, socket, orders, stack)
                    await _obey(socket, orders)

    def _arrive(self, name: str) -> None:
        self._connected.add(name)
        if len(self._connected) == self._count:
            print("connected", flush=True)


async def _obey(socket: Socket, orders: wire.Orders) -> None:
    gone = tuple(task.id for task in orders.tasks if task.desired is Desired.REMOVE)
    statuses = {task.id: _STOPPED if task.desired is Desired.STOP else _RUNNING for task in orders.tasks}
    if statuses:
        report = wire.Report({key: status for key, status in statuses.items() if key not in gone}, gone)
        await socket.send_bytes(msgspec.msgpack.encode(report))


async def _beat(socket: Socket, interval_s: float) -> None:
    await asyncio.sleep(random.uniform(0, interval_s))
    with suppress(OSError):
        while True:
            await socket.send_bytes(_HEARTBEAT)
            await asyncio.sleep(interval_s)


def main(kind: type[Crowd]) -> None:
    async def run(token_file: str, count: str) -> None:
        await kind(parse_token(Path(token_file).read_text()), int(count)).run()

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**20), most_files))
    asyncio.sslproto.SSLProtocol.max_size = 17 * 1024
    os.nice(10)  # Real agents have machines of their own.
    gc.set_threshold(200_000, 50, 100)
    asyncio.run(run(*sys.argv[1:]))


if __name__ == "__main__":
    main(Crowd)
