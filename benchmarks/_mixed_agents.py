"""Stand-ins for agents that differ in pool, zone and size, and report what their tasks use.

`python -m benchmarks._mixed_agents ADMIN_TOKEN_FILE COUNT`
"""

import asyncio
import random
from contextlib import AsyncExitStack, suppress

import msgspec

from benchmarks._agents import Crowd, main
from orlop.agent.uplink import Socket
from orlop.agent.usage import MEASURE_S
from orlop.client import Client
from orlop.model import wire
from orlop.model.node import NodeFacts, Usage
from orlop.model.status import Desired
from orlop.pki.tokens import Ticket, parse_token

GIB = 2**30


class MixedCrowd(Crowd):
    def __init__(self, admin: Ticket, count: int) -> None:
        super().__init__(admin, count)
        client = Client(token=str(admin))
        client.create_pool("batch", exclusive=True)
        client.create_pool("gpu", exclusive=True, strategy="pack")
        self._joins = {pool: parse_token(client.join_token(pool)) for pool in ("default", "batch", "gpu")}
        self._reserved: dict[str, dict[str, float]] = {}  # By revision.
        self._tasks: dict[str, dict[str, str]] = {}  # By node, each task's revision.

    def origin(self, name: str) -> tuple[Ticket, NodeFacts]:
        chance = random.Random(name)
        (pool,) = chance.choices(list(self._joins), (70, 24, 6))
        cpu = 96 if pool == "gpu" else chance.choice((32, 48, 64))
        resources = {"cpu": cpu, "memory": 4 * cpu * GIB} | ({"gpu": 8} if pool == "gpu" else {})
        labels = {"zone": chance.choice("abc")}
        return self._joins[pool], NodeFacts(
            "127.0.0.1", resources=resources, labels=labels, drivers=("docker",)
        )

    def notice(self, name: str, socket: Socket, orders: wire.Orders, stream: AsyncExitStack) -> None:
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
                await socket.send_bytes(msgspec.msgpack.encode(wire.Report(measured=measured)))
                await asyncio.sleep(MEASURE_S)


if __name__ == "__main__":
    main(MixedCrowd)
