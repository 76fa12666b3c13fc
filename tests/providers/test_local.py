import asyncio
import socket

import psutil
import pytest

from orlop.model.errors import Invalid
from orlop.model.scaling import Scaling
from orlop.providers import Account, SoldOut
from orlop.providers.local import local_machines
from orlop.providers.registry import open_provider
from orlop.server.main import Config, running
from tests.local.harness import Local, is_alive, sleeper
from tests.providers.contract import TYPE, ProviderContract, new_order
from tests.support import until

pytestmark = pytest.mark.slow


def agents_in(folder):
    lines = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [line for line in lines if f"--dir={folder}" in line]


@pytest.fixture
def connect(tmp_path):
    def connect(pool, **settings):
        return open_provider(Scaling("local", settings, (TYPE,)), Account("c1", pool, tmp_path / "providers"))

    yield connect
    machines = local_machines(tmp_path / "providers")
    running = agents_in(tmp_path)
    for machine in machines:
        machine.destroy()
    assert len(running) == len(machines), "each machine is one agent"
    assert not agents_in(tmp_path)


class TestContract(ProviderContract):
    @pytest.fixture
    def join_token(self):
        """For a server that is not listening yet."""
        with socket.socket() as reserved:
            reserved.bind(("127.0.0.1", 0))
            yield f"orlop-{'0' * 40}@127.0.0.1:{reserved.getsockname()[1]}"


async def test_a_machine_bought_as_the_server_died_joins_as_ordered_once_it_is_back(connect, tmp_path):
    async with running(Config(tmp_path / "server", "127.0.0.1:0")) as server:
        address, token = server.address, (tmp_path / "server" / "join.token").read_text()
    provider, order = (
        connect("a", max_machines="1"),
        new_order(token, labels={"zone": "b", "odd": "$(x) 'y'"}),
    )
    await provider.buy(order)
    with pytest.raises(SoldOut, match="max_machines"):
        await provider.buy(new_order(token))
    [machine] = local_machines(tmp_path / "providers")
    await asyncio.to_thread(until, lambda: "cannot join yet" in machine.log.read_text())
    async with running(Config(tmp_path / "server", address)) as server:
        nodes = server.writer.control.state.nodes
        facts = (await asyncio.to_thread(until, lambda: nodes.get(order.name))).facts
        assert facts.resources.items() >= TYPE.resources.items()
        assert facts.labels.items() >= order.labels.items()
        assert facts.drivers == ("process",)
        assert await provider.release([order.name]) == [order.name]
    assert not machine.folder.exists()


async def test_a_name_cannot_lead_out_of_the_folder(connect):
    with pytest.raises(Invalid, match="cannot be the name"):
        await connect("a").release([".."])


def test_the_local_cluster_stops_and_starts_the_agents_that_it_has_bought():
    with Local() as local:
        local.orlop("local", "start", "--cpus", "1")
        pool = local.write(
            "pool.yaml", "{provider: local, wait_time: 0, types: [{name: m, resources: {cpu: 4}}]}"
        )
        local.orlop("pool", "create", "burst", "--scaling", pool)
        local.up("app", big=sleeper(cpus=3))
        [task] = local.ps("app", "running")
        agent = local.status()["agent_pids"][task["node"]]
        local.orlop("local", "stop")
        assert not is_alive(agent) and not is_alive(task["pid"])
        local.orlop("local", "start")
        until(lambda: set(local.pids("app").values()) - {task["pid"], None}, "the task to run again")
        assert set(local.status()["agent_pids"]) == {"node1", task["node"]}
