"""What every provider must do, the simulator's too.

A subclass supplies the fixture `connect`: a function from a pool's name to a new provider for it, which
shares nothing with earlier ones but what would survive a crash. It may also supply `join_token`.
"""

import asyncio
import uuid

import pytest

from orlop.model.machines import Order
from orlop.model.scaling import MachineSpec

TYPE = MachineSpec("t3.small", {"cpu": 2, "memory": 2**31}, drivers=("process",))


def new_order(join_token="secret", **fields):
    key = uuid.uuid4().hex[:12]
    return Order(key, f"n-{key}", join_token, **{"type": TYPE, "slots": 2} | fields)


async def listed(provider):
    return sorted((machine.name, machine.key) for machine in await provider.machines())


class ProviderContract:
    @pytest.fixture
    def join_token(self):
        return "secret"

    async def test_a_machine_is_listed_with_its_key_from_purchase_to_release(self, connect, join_token):
        provider, orders = connect("a"), [new_order(join_token), new_order(join_token)]
        assert await listed(provider) == []
        [first], [second] = await asyncio.gather(*map(provider.buy, orders))
        assert [first.key, second.key] == [order.key for order in orders]
        assert await listed(provider) == sorted([(first.name, first.key), (second.name, second.key)])
        assert await provider.release([first.name]) == [first.name]
        assert await listed(provider) == [(second.name, second.key)]
        # The answer may have been lost, and with it the process that asked.
        assert await connect("a").release([first.name, second.name]) == [first.name, second.name]
        assert await listed(provider) == []

    async def test_a_repeated_order_buys_nothing_more(self, connect, join_token):
        provider, order = connect("a"), new_order(join_token)
        first, overlapping = await asyncio.gather(provider.buy(order), provider.buy(order))
        after_a_crash = await connect("a").buy(order)
        assert first == overlapping == after_a_crash
        assert await listed(connect("a")) == [(first[0].name, order.key)]

    async def test_a_purchase_that_is_cut_short_is_neither_lost_nor_doubled(self, connect, join_token):
        order = new_order(join_token)
        buying = asyncio.create_task(connect("a").buy(order))
        await asyncio.sleep(0)
        buying.cancel()
        await asyncio.wait([buying])
        [machine] = await connect("a").buy(order)
        assert await listed(connect("a")) == [(machine.name, order.key)]

    async def test_another_pool_neither_sees_nor_releases_a_machine(self, connect, join_token):
        [machine] = await connect("a").buy(new_order(join_token))
        assert await listed(connect("b")) == []
        await connect("b").release([machine.name])
        assert await listed(connect("a")) == [(machine.name, machine.key)]
