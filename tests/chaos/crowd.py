"""Stand-in nodes. They speak the agents' protocol and run nothing, so that one machine can hold 10,000 tasks.

They refuse no order, unlike an agent, and print the epoch and sequence number of each that they are sent.
"""

import asyncio
import random
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec

from orlop.agent.uplink import Uplink
from orlop.model import wire
from orlop.model.errors import OrlopError
from orlop.model.node import NodeFacts
from orlop.model.status import Desired, TaskState, TaskStatus
from orlop.model.views import JoinRequest
from orlop.pki.tokens import hash_secret, new_secret, parse_token

FACTS = NodeFacts("127.0.0.1", resources={"seats": 10**6}, labels={"crowd": "yes"}, drivers=("process",))
RUNNING = TaskStatus(TaskState.RUNNING)
_DECODER = msgspec.msgpack.Decoder(wire.ToAgent)


async def node(name, join):
    uplink = Uplink(join._replace(secret=new_secret()))
    await uplink.join(join, JoinRequest(name, hash_secret(uplink.ticket.secret), FACTS))
    retry_s = 0.1
    while True:
        with suppress(OrlopError, OSError, aiohttp.ClientError):
            async with uplink.stream() as socket:
                await socket.send_bytes(msgspec.msgpack.encode(wire.Hello(wire.PROTOCOL, FACTS)))
                retry_s, beating = 0.1, asyncio.create_task(beat(socket))
                try:
                    while (message := await socket.receive(6)).type is aiohttp.WSMsgType.BINARY:
                        await answer(name, uplink, socket, _DECODER.decode(message.data))
                finally:
                    beating.cancel()
        await asyncio.sleep(retry_s * random.uniform(0.5, 1))  # As an agent backs off.
        retry_s = min(2 * retry_s, 2)


async def beat(socket):
    with suppress(OSError, aiohttp.ClientError):
        while True:
            await asyncio.sleep(2)
            await socket.send_bytes(msgspec.msgpack.encode(wire.Heartbeat()))


async def answer(name, uplink, socket, message):
    match message:
        case wire.Servers(addresses):
            uplink.ticket = uplink.ticket._replace(address=",".join(addresses))
        case wire.Orders(fence=fence, tasks=tasks):
            print(name, fence.epoch, fence.sequence, flush=True)
            wanted = [task for task in tasks if task.desired is Desired.RUN]
            started = {task.id: RUNNING for task in wanted if RUNNING.follows(task.status or TaskStatus())}
            removed = tuple(task.id for task in tasks if task.desired is Desired.REMOVE)
            if started or removed:
                await socket.send_bytes(msgspec.msgpack.encode(wire.Report(started, removed)))


async def main(token_file, count):
    join = parse_token(Path(token_file).read_text())
    await asyncio.gather(*(node(f"crowd{number}", join) for number in range(int(count))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
