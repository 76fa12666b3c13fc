"""What a process task finds around it: variables, folders, mounts, ports and its user."""

import asyncio
import os
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from orlop.agent.drivers.base import Exit
from orlop.model.container import ContainerOptions
from orlop.model.errors import CouldNotStart
from orlop.model.spec import File, Mount, Port
from tests.drivers.contract import POLITE, execute, finish, run, text_of
from tests.drivers.test_process import ProcessFixtures, needs_root


async def environment_of(driver, launch):
    await finish(driver, launch)
    return dict(line.split("=", 1) for line in (await text_of(driver, launch)).splitlines())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class TestSurroundings(ProcessFixtures):
    async def test_only_a_few_variables_come_from_the_agent(self, driver, task, monkeypatch):
        for name in ("ORLOP_TOKEN", "LC_PAPER", "TZ", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.setenv(name, "agent")
        seen = await environment_of(driver, task("", command=("env",), environment={"TZ": "UTC"}))
        assert "ORLOP_TOKEN" not in seen
        assert (seen["LC_PAPER"], seen["TZ"], seen["CUDA_VISIBLE_DEVICES"]) == ("agent", "UTC", "")

    async def test_allotted_gpus_outrank_the_spec_s(self, driver, task):
        own, allotted = (task("", command=("env",), environment={"CUDA_VISIBLE_DEVICES": "7"}) for _ in "ab")
        assert (await environment_of(driver, own))["CUDA_VISIBLE_DEVICES"] == "7"
        assert (await environment_of(driver, replace(allotted, gpus=("0", "2"))))[
            "CUDA_VISIBLE_DEVICES"
        ] == "0,2"

    async def test_the_working_dir_is_under_the_root_unless_absolute(self, driver, task, tmp_path):
        for working_dir, expected in (
            ("", "$ORLOP_ROOT"),
            ("a/b", "$ORLOP_ROOT/a/b"),
            (str(tmp_path), tmp_path),
        ):
            launch = task(f'test "$(pwd -P)" = "{expected}"', working_dir=working_dir)
            assert await finish(driver, launch) == Exit(0), working_dir

    async def test_a_program_in_a_bind_runs_and_removal_spares_the_bind(self, driver, task, site, tmp_path):
        source = tmp_path / "project"
        source.mkdir()
        (source / "go").write_text('#!/bin/sh\ncd "$ORLOP_ROOT"; mkdir -p a/b; chmod 0 a/b a\n')
        (source / "go").chmod(0o755)
        mounts = (Mount("bind", "/app", str(source), read_only=True),)
        launch = task("", command=("./go",), working_dir="app", mounts=mounts)
        assert await finish(driver, launch) == Exit(0)
        assert "/app is not read-only" in (await driver.start(replace(launch, fresh=True))).warning
        await driver.remove(launch.task_id)
        assert os.listdir(source) == ["go"]
        assert os.listdir(site.directory / "tasks") == []

    async def test_a_restart_does_not_write_through_links_that_the_task_left(self, driver, task, tmp_path):
        (outside := tmp_path / "outside").mkdir()
        (outside / "key").write_text("mine")
        files = (File("key", "/../run/key", "k"),)
        file_link = replace(task(f"ln -sf {outside}/key run/key", files=files), contents={"k": b"secret"})
        folder_link = replace(
            task(f"rm -rf run; ln -s {outside} run", files=files), contents={"k": b"secret"}
        )
        assert await finish(driver, file_link) == await finish(driver, folder_link) == Exit(0)
        await driver.start(file_link)
        with pytest.raises(CouldNotStart, match="'run' is a link"):
            await driver.start(folder_link)
        assert (outside / "key").read_text() == "mine"

    async def test_a_tmpfs_is_emptied_at_each_start(self, driver, task):
        launch = task("test ! -e scratch/old && : > scratch/old", mounts=(Mount("tmpfs", "/scratch"),))
        assert await finish(driver, launch) == await finish(driver, launch) == Exit(0)

    async def test_what_is_wrong_is_named_and_leaves_nothing(self, driver, task, site, tmp_path):
        (tmp_path / "plain").touch()
        bind = Mount("bind", "/app", str(tmp_path))
        cases = {
            "needs a command": {"command": None},
            "plain is not executable": {"command": (f"{tmp_path}/plain",)},
            "no program ./absent": {"command": ("./absent",), "mounts": (bind,), "working_dir": "app"},
            "working_dir /no/where": {"working_dir": "/no/where"},
            "no user nobody-at-all": {"user": "nobody-at-all"},
            "'SIGNOPE' is not a signal": {"stop_signal": "SIGNOPE"},
            "no ulimit cats": {"container": ContainerOptions(ulimits={"cats": (1, 1)})},
            "max-size 'big'": {"container": ContainerOptions(log_options={"max-size": "big"})},
            "/app/key lies within /app": {"mounts": (bind,), "files": (File("key", "/app/key", "k"),)},
            "cannot name a volume": {"mounts": (Mount("volume", "/data", "../up"),)},
            "leads out of": {"mounts": (Mount("volume", "/data", "data", subpath="../up"),)},
            "external volume": {"mounts": (Mount("volume", "/data", "data", external=True),)},
            "need a container engine": {"mounts": (Mount("volume", "/data", "data", driver="nfs"),)},
        }
        for message, changes in cases.items():
            for call in (driver.prepare, driver.start):
                with pytest.raises(CouldNotStart, match=message):
                    await call(task("true", **changes))
        assert os.listdir(site.directory / "tasks") == os.listdir(site.directory / "volumes") == []

    async def test_a_failed_exec_is_explained_each_time(self, driver, task, tmp_path):
        (tmp_path / "junk").write_bytes(b"\0")
        (tmp_path / "junk").chmod(0o755)
        launch = task("", command=(f"{tmp_path}/junk",))
        for _ in range(2):
            with pytest.raises(CouldNotStart, match="junk: Exec format error"):
                await run(driver, launch)


class TestPorts(ProcessFixtures):
    async def test_each_entry_has_its_variable_and_its_endpoint(self, driver, task):
        fixed = free_port()
        ports = (Port(80, 8080), Port(53, protocol="udp"), Port(443, fixed, mode="host"), Port(80, 8081))
        seen = await environment_of(driver, task("", command=("env",), ports=ports))
        [found] = await driver.survey()
        allotted = [str(endpoint.port) for endpoint in found.started.endpoints]
        assert allotted == [seen["PORT"], seen["PORT_53_UDP"], str(fixed), seen["PORT_80"]]
        assert (seen["PORT_443"], seen["ORLOP_BIND_ADDRESS"]) == (str(fixed), "127.0.0.1")
        assert seen["PORT"] != "8080"

    async def test_a_taken_port_is_refused_and_leaves_nothing(self, driver, task, site):
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
            with pytest.raises(CouldNotStart, match=f"port {port}/tcp is taken"):
                await run(driver, task(POLITE, ports=(Port(80, port, mode="host"),)))
        assert os.listdir(site.directory / "tasks") == []

    async def test_two_agents_never_allot_a_port_that_is_not_yet_bound(self, open_driver, new_site, task):
        drivers = [await open_driver(new_site()) for _ in range(2)]
        first = 10_000 + os.getpid() % 2000 * 4  # Another run of these tests may be using its own four.
        ports = (Port(80, first, first + 3),)
        outcomes = await asyncio.gather(
            *(run(driver, task(POLITE, ports=ports)) for driver in drivers * 3), return_exceptions=True
        )
        refused = [outcome for outcome in outcomes if isinstance(outcome, CouldNotStart)]
        allotted = [outcome.endpoints[0].port for outcome in outcomes if outcome not in refused]
        assert allotted and len(set(allotted)) == len(allotted)
        assert first <= min(allotted) and max(allotted) <= first + 3
        assert f"{first}-{first + 3}/tcp are all taken" in str(refused[0])

    async def test_a_restart_keeps_the_port_while_it_is_free(self, driver, task):
        launch = task(POLITE, ports=(Port(80),))
        [first] = (await run(driver, launch)).endpoints
        await driver.stop(launch.task_id, "", 0)
        assert (await driver.start(launch)).endpoints == (first,)
        await driver.stop(launch.task_id, "", 0)
        with socket.create_server(("127.0.0.1", first.port)):
            assert (await driver.start(launch)).endpoints[0].port != first.port


class TestUsers(ProcessFixtures):
    @pytest.fixture
    def open_folder(self):
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o711)
            yield Path(folder)

    @needs_root
    async def test_a_task_has_its_user_and_reaches_only_its_own(self, open_folder, open_driver, site, task):
        driver = await open_driver(replace(site, directory=open_folder / "driver"))
        script = 'cd "$ORLOP_ROOT"; id -u > /dev/stdout; id -G; '
        script += "cat key; : > data/note; test -r ../run || echo closed"
        mounts, files = (Mount("volume", "/data", "data"),), (File("key", "/key", "k", uid=4321, mode=0o400),)
        launch = replace(
            task(script, user="4321:77", mounts=mounts, files=files), contents={"k": b"sesame\n"}
        )
        assert await finish(driver, launch) == Exit(0)
        assert await text_of(driver, launch) == "4321\n77\nsesame\nclosed\n"

    @needs_root
    async def test_a_command_has_the_task_s_user_unless_it_names_one(self, driver, task):
        launch = task(POLITE, user="4321")
        await run(driver, launch)
        assert await execute(driver, launch, "id -u") == (0, "4321\n", "")
        assert await execute(driver, launch, "id -u", user="root") == (0, "0\n", "")

    @needs_root
    async def test_a_user_who_could_not_reach_its_mounts_is_refused(self, driver, task, tmp_path):
        tmp_path.chmod(0o700)
        with pytest.raises(CouldNotStart, match=f"chmod o.x {tmp_path}"):
            await driver.prepare(task("true", user="4321", mounts=(Mount("volume", "/data", "data"),)))

    @pytest.mark.skipif(os.geteuid() == 0, reason="needs a user other than root")
    async def test_only_root_can_change_user(self, driver, task):
        assert await finish(driver, task("true", user=str(os.geteuid()))) == Exit(0)
        with pytest.raises(CouldNotStart, match="the agent is not root"):
            await driver.prepare(task("true", user="root"))
