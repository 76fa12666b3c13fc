import msgspec
import pytest

from orlop.model import wire
from orlop.server import agents
from tests.server.conftest import receive, stream


@pytest.mark.parametrize(
    ("protocol", "advice"),
    [(wire.PROTOCOL + 1, "the servers first"), (wire.OLDEST_PROTOCOL - 1, "the agent.")],
)
async def test_an_agent_is_told_what_to_upgrade_even_if_the_rest_of_its_greeting_is_strange(
    server, protocol, advice
):
    async with server.node("a") as uplink, uplink.socket("stream") as socket:
        await socket.send_bytes(
            msgspec.msgpack.encode({"type": "Greeting", "protocol": protocol, "facts": []})
        )
        assert advice in (await receive(socket)).hint


async def test_an_upgraded_server_still_serves_an_agent_that_is_not(server, monkeypatch):
    monkeypatch.setattr(agents, "PROTOCOL", wire.PROTOCOL + 1)
    async with server.node("a") as uplink, stream(uplink) as socket:
        assert (await receive(socket)).whole
