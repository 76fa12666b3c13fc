"""Finding the engine, agreeing on its API, and riding out its faults."""

import asyncio
import hashlib
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest

from orlop.agent.drivers.base import Exit
from orlop.agent.drivers.docker import DockerDriver, discovery, watcher
from orlop.model.container import BlockIo, ContainerOptions, Device, DeviceRequest
from orlop.model.errors import CouldNotStart, Unavailable
from orlop.model.spec import Mount, Network, Port
from tests.drivers.contract import POLITE, DriverFixtures, exit_of, finish, printed, run, surveyed, unique
from tests.drivers.docker_fixtures import SERVE, OnBothEngines, ThroughProxy, container_of, eventually

CREATE = "POST /containers/create"


class TestFinding(DriverFixtures):
    @pytest.fixture
    def home(self, tmp_path, monkeypatch):
        """A user with no settings, on a machine with no engine of its own."""
        for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
        ours = [path for path in discovery.usual_sockets() if path.is_relative_to(tmp_path)]
        monkeypatch.setattr(discovery, "usual_sockets", lambda: ours)
        return tmp_path

    def test_each_source_gives_way_to_the_next(self, home, monkeypatch):
        def write(path, content):
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(json.dumps(content))

        with pytest.raises(Unavailable, match=r"no container engine at .*podman.sock.*DOCKER_HOST"):
            discovery.find_engine()
        for path in ("podman/podman.sock", "docker.sock"):
            write(path, "")
            assert discovery.find_engine().url == f"unix://{home / path}"

        write(".docker/config.json", {"currentContext": "desk"})
        with pytest.raises(Unavailable, match="context 'desk' cannot be read"):
            discovery.find_engine()
        for name in ("desk", "other"):
            folder = f".docker/contexts/meta/{hashlib.sha256(name.encode()).hexdigest()}"
            write(f"{folder}/meta.json", {"Endpoints": {"docker": {"Host": f"unix://{home}/{name}"}}})
        assert discovery.find_engine().url == f"unix://{home}/desk"
        monkeypatch.setenv("DOCKER_CONTEXT", "other")
        assert discovery.find_engine().url == f"unix://{home}/other"
        monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/named")
        assert discovery.find_engine().url == f"unix://{home}/named"

    async def test_an_absent_engine_is_unavailable(self, site, home, monkeypatch):
        monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/absent")
        driver = DockerDriver(site)
        with pytest.raises(Unavailable, match=r"cannot reach .*absent: No such file.*Start it"):
            await driver.open()
        with pytest.raises(Unavailable):
            await driver.survey()
        await driver.close()

    def test_a_socket_that_we_may_not_use_says_how_to_get_permission(self, tmp_path, monkeypatch):
        script = """if True:
            import asyncio, os
            from orlop.agent.drivers.docker import DockerDriver
            loop = asyncio.new_event_loop()
            if os.geteuid() == 0:
                os.setuid(65534)
            loop.run_until_complete(DockerDriver(None, "unix://engine").open())
        """
        monkeypatch.chdir(tmp_path)
        with socket.socket(socket.AF_UNIX) as engine:
            engine.bind("engine")
            engine.listen()
            os.chmod("engine", 0)
            result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert "may not use the container engine" in result.stderr and "`docker` group" in result.stderr


class TestVersions(ThroughProxy):
    @pytest.fixture
    def speak(self, proxy):
        def speak(newest, oldest="1.24"):
            proxy.edits["GET /version"] = lambda about: (
                about | {"ApiVersion": newest, "MinAPIVersion": oldest}
            )

        return speak

    @pytest.fixture
    def asked(self, proxy, open_driver, site):
        """What the driver asks for, where the engine at hand could not give it."""

        async def asked(launch):
            proxy.answer(CREATE, {"message": "noted"}, status=400)
            with pytest.raises(CouldNotStart, match="noted"):
                await run(await open_driver(site), launch)
            return proxy.seen(CREATE)[-1].body

        return asked

    @pytest.mark.parametrize(
        ("newest", "oldest", "agreed"),
        [("1.41", "1.12", "1.41"), ("1.52", "1.44", "1.51"), ("1.100", "1.60", "1.60")],
    )
    async def test_the_version_suits_both_sides(
        self, open_driver, site, proxy, speak, newest, oldest, agreed
    ):
        speak(newest, oldest)
        await open_driver(site)
        assert {request.version for request in proxy.requests[1:]} == {agreed}

    async def test_an_upgrade_under_a_running_agent_is_followed(self, open_driver, site, proxy, speak):
        speak("1.41")
        proxy.answer("GET /events")  # The stream ends, as it does when the engine stops.
        driver = await open_driver(site)
        speak("1.52", "1.44")
        await eventually(lambda: proxy.requests[-1].version == "1.51", "a new agreement")
        proxy.hooks.clear()
        await driver.survey()
        assert proxy.seen("GET /containers/json")[-1].version == "1.51"

    async def test_an_engine_that_is_too_old_is_told_so(self, make_driver, site, speak):
        speak("1.40")
        driver = make_driver(site)
        with pytest.raises(Unavailable, match=r"too old.*Docker 20\.10"):
            await driver.open()
        speak("1.41")
        assert (await driver.open()).id
        await driver.close()

    async def test_an_old_engine_says_what_it_cannot_do(self, open_driver, site, task, speak):
        speak("1.41")
        driver = await open_driver(site)
        started = await run(driver, task("true", container=ContainerOptions(annotations={"a": "b"})))
        assert "`annotations`" in started.warning
        with pytest.raises(CouldNotStart, match=r"subpath.*Docker 26"):
            await driver.prepare(task("true", mounts=(Mount("volume", "/data", "data", subpath="a"),)))

    async def test_a_new_engine_gets_all_at_creation(self, task, speak, asked, new_volume):
        speak("1.52", "1.44")
        networks = (Network(unique("a")), Network(unique("b"), mac_address="02:00:00:00:00:02"))
        options = ContainerOptions(mac_address="02:00:00:00:00:01")
        mounts = (Mount("volume", "/data", new_volume(), subpath="a"),)
        body = await asked(task("", network_mode="", networks=networks, container=options, mounts=mounts))
        endpoints = body["NetworkingConfig"]["EndpointsConfig"].values()
        assert [endpoint["MacAddress"][-2:] for endpoint in endpoints] == ["01", "02"]
        assert "MacAddress" not in body
        assert body["HostConfig"]["Mounts"][0]["VolumeOptions"]["Subpath"] == "a"

    async def test_gpus_and_named_devices_are_device_requests(self, task, asked):
        options = ContainerOptions(gpu_capabilities=("compute",), devices=(Device("vendor.com/tpu=all"),))
        body = await asked(replace(task("", container=options), gpus=("0", "GPU-abc")))
        assert body["HostConfig"]["DeviceRequests"] == [
            {"Driver": "cdi", "DeviceIDs": ["vendor.com/tpu=all"]},
            {"DeviceIDs": ["0", "GPU-abc"], "Capabilities": [["compute", "gpu"]]},
        ]

    async def test_no_container_option_is_dropped(self, open_driver, site, task, proxy, host, lab):
        """A new field of ContainerOptions fails here until the driver passes it on."""
        other = host.docker("create", lab.image)
        special = {
            "blkio_config": BlockIo(weight=100),
            "device_requests": (DeviceRequest(count=1),),
            "devices": (Device("/dev/null"),),
            "ulimits": {"nofile": (1, 2)},
            "volumes_from": (f"container:{other}",),
        }
        by_default = {str: "x", int: 7, bool: True, tuple: ("x",), dict: {"x": "y"}, type(None): 1}
        proxy.answer(CREATE, {"message": "noted"}, status=400)
        driver = await open_driver(site)
        launch = replace(task("", network_mode="", networks=(Network(unique("net")),)), gpus=("0",))

        async def body_with(options):
            with pytest.raises(CouldNotStart, match="noted"):
                await driver.start(
                    replace(launch, spec=msgspec.structs.replace(launch.spec, container=options))
                )
            return proxy.seen(CREATE)[-1].body

        # It keeps the network, whose id is in each request, from being made anew each time.
        proxy.answer("DELETE /networks/.*", {"message": "kept"}, status=403)
        plain = await body_with(ContainerOptions())
        assert await body_with(ContainerOptions()) == plain
        for name in ContainerOptions.__struct_fields__:
            value = special.get(name) or by_default[type(getattr(ContainerOptions(), name))]
            assert await body_with(ContainerOptions(**{name: value})) != plain, name
        proxy.hooks.clear()
        await driver.prune(())
        host.docker("rm", other)

    async def test_answers_without_the_fields_that_docker_29_dropped_suffice(self, driver, task, proxy):
        def trim(details):
            settings = details["NetworkSettings"]
            return details | {"NetworkSettings": {key: settings[key] for key in ("Ports", "Networks")}}

        proxy.edits["GET /containers/.+/json"] = trim
        started = await run(driver, task(SERVE, network_mode="bridge", ports=(Port(80),)))
        assert started.ip and started.endpoints[0].port
        proxy.edits.clear()


class TestWatching(ThroughProxy):
    async def test_an_event_is_enough_and_all_waits_share_one_stream(
        self, open_driver, site, task, proxy, host, monkeypatch
    ):
        monkeypatch.setattr(watcher, "LIST_EVERY_S", 3600)
        driver = await open_driver(site)
        launches = [task(POLITE) for _ in range(3)]
        await asyncio.gather(*(run(driver, launch) for launch in launches))
        before = len(proxy.requests)
        waits = [asyncio.create_task(exit_of(driver, launch)) for launch in launches]
        await eventually(lambda: len(proxy.requests) == before + 3, "each wait to have looked")
        for launch in launches:
            host.docker("kill", container_of(host, launch))
        assert await asyncio.gather(*waits) == [Exit(137)] * 3
        assert (len(proxy.seen("GET /events")), proxy.seen(".*/wait")) == (1, [])

    @pytest.mark.parametrize("rescue", ["timer", "reconnection"])
    async def test_a_missed_event_is_made_up_for(
        self, open_driver, site, task, proxy, host, monkeypatch, rescue
    ):
        monkeypatch.setattr(watcher, "LIST_EVERY_S", 0.2 if rescue == "timer" else 3600)
        gate = proxy.hold("GET /events")
        driver = await open_driver(site)
        await run(driver, launch := task(POLITE))
        container = container_of(host, launch)
        waiting = asyncio.create_task(exit_of(driver, launch))
        await eventually(lambda: len(proxy.seen("GET /containers/.+/json")) == 2, "the wait to have looked")
        await driver.survey()  # By its answer the wait has had its own.
        host.docker("kill", container)
        host.docker("wait", container)
        if rescue == "reconnection":
            gate.set()
        assert await waiting == Exit(137)

    async def test_a_start_and_a_restart_take_few_calls(self, driver, task, proxy):
        await finish(driver, task("true", network_mode="", networks=(network := Network(unique("net")),)))
        launch = task("true", network_mode="", networks=(network,), ports=(Port(80),))
        for most in (6, 5):
            proxy.requests.clear()
            await run(driver, launch)
            assert len(proxy.requests) <= most, [request.line for request in proxy.requests]
            await exit_of(driver, launch)


@pytest.mark.slow
class TestEngineFaults(OnBothEngines):
    async def test_a_wait_rides_out_a_restart_of_the_engine(self, driver, task, host):
        await run(driver, launch := task(POLITE))
        await printed(driver, launch)
        waiting = asyncio.create_task(exit_of(driver, launch))
        await asyncio.to_thread(host.stop_engine)
        try:
            with pytest.raises(Unavailable, match="cannot reach"):
                await driver.start(task(POLITE))
        finally:
            await asyncio.to_thread(host.start_engine)
        await driver.stop(launch.task_id, "", 60)  # Podman has left it running.
        assert await waiting == Exit(0)

    async def test_a_power_cut_is_no_success_and_the_task_starts_again(self, open_driver, site, task, host):
        first = await open_driver(site)
        engine = await first.open()
        launch = task(SERVE, network_mode="", networks=(Network(unique("net")),), ports=(Port(80),))
        await run(first, launch)
        await first.close()
        host.power_cycle()

        second = await open_driver(site)
        assert (await second.open()).id == engine.id
        assert (await surveyed(second))[launch.task_id].exit.code in (None, 255)
        [endpoint] = (await run(second, launch)).endpoints
        await eventually(lambda: host.get(f"http://127.0.0.1:{endpoint.port}/"), "the task to answer")
