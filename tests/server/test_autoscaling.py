"""The planner and the providers, as the server runs them."""

import asyncio
import threading

import msgspec

from orlop.client import MachineSpec, Scaling
from orlop.model import wire
from orlop.model.machines import Machine
from orlop.server import autoscaling
from orlop.store.base import OutcomeUnknown
from tests.server.conftest import receive, stream

SCALING = Scaling("local", types=(MachineSpec("m", {"cpu": 1}),), min_nodes=1)


async def test_a_long_decision_holds_up_neither_heartbeats_nor_writes(server, monkeypatch):
    thinking, may_end, think = threading.Event(), threading.Event(), autoscaling.think

    def think_slowly(question):
        thinking.set()
        may_end.wait(60)
        return think(question)

    monkeypatch.setattr(autoscaling, "think", think_slowly)
    await server.call("create_pool", "auto", rebalance=True)
    assert await asyncio.to_thread(thinking.wait, 30)
    try:
        async with server.node("a") as uplink, stream(uplink) as socket:
            await receive(socket)
            await socket.send_bytes(msgspec.msgpack.encode(wire.Heartbeat()))
            while not isinstance(await receive(socket), wire.Heartbeat):
                pass
        await server.call("create_pool", "other")
    finally:
        may_end.set()


async def test_an_answer_whose_commit_is_in_doubt_buys_nothing_more(server, monkeypatch):
    keys = []

    class Provider:
        async def buy(self, order):
            keys.append(order.key)
            server.store.fail_after = OutcomeUnknown("the disk did not answer")
            return [Machine(order.name, order.key)]

        async def machines(self):
            return []

    monkeypatch.setattr(autoscaling, "open_provider", lambda scaling, account: Provider())
    await server.call("create_pool", "auto", scaling=SCALING)
    async with asyncio.timeout(60):
        while "the pool has 0 slots, 1 on the way" not in (await server.call("why_pool", "auto")).details:
            await asyncio.sleep(0.05)
    assert len(set(keys)) == len(server.context.writer.control.state.purchases) == 1
