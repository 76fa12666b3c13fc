"""Ports, and the networks on which services find each other."""

import asyncio
from dataclasses import replace

import pytest

from orlop.agent.drivers.docker import DockerDriver
from orlop.model.container import ContainerOptions
from orlop.model.errors import CouldNotStart
from orlop.model.node import Endpoint
from orlop.model.spec import Network, Port, TaskSpec
from tests.drivers.contract import execute, exit_of, finish, run, surveyed, unique
from tests.drivers.docker_fixtures import (
    SERVE,
    OnBothEngines,
    ThroughProxy,
    container_of,
    eventually,
    leftovers,
)
from tests.lab import Lab


@pytest.fixture
def networked_spec(lab):
    return TaskSpec(image=lab.image, networks=(Network(unique("shop")),))


def networks_called(host, network):
    return [
        name for name in host.docker("network", "ls", "--format={{.Name}}").split() if network.name in name
    ]


async def answers(machine, address, endpoint):
    url = f"http://{address}:{endpoint.port}/"
    return await eventually(lambda: machine.get(url), url) == "hello\n"


async def reaches(driver, launch, name):
    return (await execute(driver, launch, f"timeout 3 wget -qO- http://{name}/"))[1] == "hello\n"


class TestPorts(OnBothEngines):
    @pytest.fixture
    def base_spec(self, networked_spec):
        return networked_spec

    async def test_each_kind_of_port_answers_at_its_endpoint(self, open_driver, site, task, lab, host):
        driver = await open_driver(replace(site, bind_address=host.address))
        ports = (
            Port(80),
            Port(80, 8080),
            Port(80, 8081, host_ip="127.0.0.1"),
            Port(80, 8082, mode="host"),
            Port(80, 8100, 8109),
            Port(53, protocol="udp", host_ip="127.0.0.2"),
        )
        launch = task(SERVE, ports=ports)
        started = await run(driver, launch)
        chosen, balanced, loopback, fixed, ranged, udp = started.endpoints
        assert (chosen.host_ip, balanced.host_ip) == (host.address, host.address)
        assert balanced.port != 8080
        assert fixed == Endpoint(80, "tcp", 8082)
        assert 8100 <= ranged.port <= 8109
        assert (udp.target, udp.protocol, udp.host_ip) == (53, "udp", "127.0.0.2")
        for endpoint in (chosen, balanced, fixed, ranged):
            assert await answers(lab.hub, host.address, endpoint)
        assert loopback.host_ip == "127.0.0.1" and await answers(host, "127.0.0.1", loopback)
        assert host.get(f"http://127.0.0.3:{loopback.port}/") is None
        assert host.get(f"http://{started.ip}/") == "hello\n"

        container = container_of(host, launch)
        host.docker("kill", container)
        await exit_of(driver, launch)
        again = await driver.start(launch)
        assert container_of(host, launch) == container
        assert (await surveyed(driver))[launch.task_id].started.endpoints == again.endpoints
        assert await answers(lab.hub, host.address, again.endpoints[0])

    async def test_a_taken_port_is_named(self, driver, task):
        ports = (Port(80, 8090, mode="host"),)
        await run(driver, first := task(SERVE, ports=ports))
        with pytest.raises(CouldNotStart, match=r"8090/tcp: a port is taken"):
            await run(driver, task(SERVE, ports=ports))
        assert list(await surveyed(driver)) == [first.task_id]

    async def test_a_bad_address_never_means_every_address(self, driver, task):
        with pytest.raises(CouldNotStart, match="'localhost' is not an IP address"):
            await run(driver, task(SERVE, ports=(Port(80, 8091, mode="host", host_ip="localhost"),)))

    async def test_on_the_nodes_own_network_the_endpoints_are_the_targets(self, driver, task, lab, host):
        networks = (Network("host", external=True),)
        started = await run(
            driver, task("exec httpd -f -p 8070 -h /www", networks=networks, ports=(Port(8070),))
        )
        assert (started.endpoints, started.ip) == ((Endpoint(8070, "tcp", 8070),), "")
        assert await answers(lab.hub, host.address, started.endpoints[0])


class TestNetworks(OnBothEngines):
    @pytest.fixture
    def base_spec(self, networked_spec):
        return networked_spec

    async def test_names_resolve_on_shared_networks_only(self, driver, open_driver, new_site, task):
        front, back = Network(unique("front")), Network(unique("back"))
        named = ContainerOptions(container_name="old-db")
        db = task(SERVE, networks=(Network(back.name, aliases=("store",)),), container=named)
        api, web = task(SERVE, networks=(front, back)), task(SERVE, networks=(front,))
        stranger = replace(task(SERVE, networks=(back,)), cluster_id="cluster-b")
        await run(await open_driver(new_site()), replace(db, service="db"))
        for launch in (replace(api, service="api"), web, stranger):
            await run(driver, launch)

        for name in ("db", "store", "old-db", "web"):
            assert await reaches(driver, api, name), name
        assert await reaches(driver, web, "api")
        assert (
            await asyncio.gather(reaches(driver, web, "db"), reaches(driver, stranger, "db")) == [False] * 2
        )

    async def test_agents_that_race_share_one_network_until_the_last_container_goes(
        self, open_driver, new_site, task, host, base_spec
    ):
        pairs = [(await open_driver(new_site()), task("true")) for _ in range(4)]
        await asyncio.gather(*(finish(driver, launch) for driver, launch in pairs))
        for driver, launch in pairs:
            await driver.prune(())
            assert len(networks_called(host, base_spec.networks[0])) == 1
            await driver.remove(launch.task_id)
        assert networks_called(host, base_spec.networks[0]) == []

    async def test_an_external_network_must_exist_and_is_left_there(self, driver, task, host):
        network = Network(unique("outside"), external=True)
        launch = task("true", networks=(network,))
        with pytest.raises(CouldNotStart, match=f"external network {network.name} is not on the node"):
            await driver.prepare(launch)
        host.docker("network", "create", network.name)
        await finish(driver, launch)
        await driver.remove(launch.task_id)
        assert networks_called(host, network) == [network.name]
        host.docker("network", "rm", network.name)

    async def test_another_app_joins_as_external_at_a_fixed_address(self, driver, task):
        network = Network(unique("shop"), subnets=({"subnet": "10.201.0.0/24", "gateway": "10.201.0.254"},))
        await run(driver, task(SERVE, networks=(network,)))
        joined = Network(
            network.name, external=True, ipv4_address="10.201.0.77", mac_address="02:42:aa:bb:cc:dd"
        )
        guest = replace(task(SERVE, networks=(joined,)), app="other", service="guest")
        assert (await run(driver, guest)).ip == "10.201.0.77"
        assert await reaches(driver, guest, "web")
        assert (await execute(driver, guest, "cat /sys/class/net/eth0/address"))[1] == "02:42:aa:bb:cc:dd\n"


class TestRaces(ThroughProxy):
    @pytest.fixture
    def base_spec(self, networked_spec):
        return networked_spec

    async def test_a_network_removed_under_a_start_is_made_again(self, driver, task, proxy, host, base_spec):
        async def remove_it_once(request):
            proxy.hooks.clear()
            host.docker("network", "rm", *networks_called(host, base_spec.networks[0]))

        proxy.hooks["POST /containers/.*/start"] = remove_it_once
        assert (await run(driver, task(SERVE))).ip
        assert len(proxy.seen("POST /networks/create")) == 2

    async def test_a_restart_survives_docker_network_prune(self, driver, task, host, base_spec):
        launch = task("exit 3")
        await finish(driver, launch)
        host.docker("network", "rm", *networks_called(host, base_spec.networks[0]))
        assert (await finish(driver, launch)).code == 3

    async def test_prune_removes_a_network_whose_containers_others_removed(self, driver, task, host, site):
        launch = task("true")
        await finish(driver, launch)
        host.docker("rm", container_of(host, launch))
        assert leftovers(host, site) != []
        await driver.prune(())
        assert leftovers(host, site) == []

    async def test_ports_on_an_internal_network_draw_a_warning(self, driver, task):
        networks = (Network(unique("closed"), internal=True),)
        started = await run(driver, task(SERVE, networks=networks, ports=(Port(80),)))
        assert started.endpoints == () and "internal" in started.warning

    async def test_spent_address_pools_are_explained(self, task, site):
        settings = {"default-address-pools": [{"base": "10.202.0.0/24", "size": 24}], "bip": "10.203.0.1/24"}
        with Lab(1, settings=settings) as lab:
            driver = DockerDriver(site, lab.hosts[0].docker_host)
            await driver.open()
            try:
                with pytest.raises(
                    CouldNotStart, match=r"network two.*no addresses left.*default-address-pools"
                ):
                    await run(driver, task("true", networks=(Network("one"), Network("two"))))
            finally:
                await driver.close()
            assert leftovers(lab.hosts[0], site) == []
