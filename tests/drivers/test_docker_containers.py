"""What reaches a container, and what is left behind when it fails or goes."""

import asyncio
import os
from dataclasses import replace

import pytest

from orlop.agent.drivers.base import Command, Exit
from orlop.model.container import ContainerOptions, Device
from orlop.model.errors import CouldNotStart
from orlop.model.spec import File, HealthCheck, Limits, Mount, Network
from tests.drivers.contract import (
    POLITE,
    execute,
    exit_of,
    finish,
    log_of,
    outcome,
    printed,
    run,
    surveyed,
    text_of,
    unique,
)
from tests.drivers.docker_fixtures import OnBothEngines, OnDocker, container_of, leftovers

MIB = 2**20


class TestSettings(OnBothEngines):
    async def test_settings_are_seen_from_inside(self, driver, task):
        expected = {
            "id -u": "65534",
            "id -G | tr ' ' '\\n' | grep -x 4242": "4242",
            "pwd": "/www",
            "hostname": "box",
            "ulimit -n; ulimit -Hn": "500\n600",
            "grep -c '^10.1.2.3.*elsewhere' /etc/hosts": "1",
            "grep -E '^(nameserver|search|options)' /etc/resolv.conf | sort": (
                "nameserver 10.9.9.9\noptions rotate\nsearch example.test"
            ),
            "cat /proc/sys/net/core/somaxconn": "777",
            "cat /proc/self/oom_score_adj": "300",
            "grep NoNewPrivs /proc/self/status": "NoNewPrivs:\t1",
            "grep CapBnd /proc/self/status": "CapBnd:\t0000000000001000",
            "df -k /dev/shm /scratch /small | awk 'NR > 1 {print $2}'": "3072\n2048\n1024",
            "stat -c %a /small": "770",
            "touch /x 2>&1 | grep -c Read-only": "1",
            "grep -c init /proc/1/comm": "1",
            "stat -c %t:%T /dev/void": "1:3",
        }
        options = ContainerOptions(
            cap_add=("NET_ADMIN",),
            cap_drop=("ALL",),
            dns=("10.9.9.9",),
            dns_opt=("rotate",),
            dns_search=("example.test",),
            extra_hosts=("elsewhere:10.1.2.3",),
            group_add=("4242",),
            init=True,
            devices=(Device("/dev/null", "/dev/void"),),
            oom_score_adj=300,
            read_only=True,
            security_opt=("no-new-privileges",),
            shm_size=3 * MIB,
            sysctls={"net.core.somaxconn": "777"},
            tmpfs={"/scratch": "size=2m"},
            ulimits={"nofile": (500, 600), "nproc": (1000, 1000)},
        )
        launch = task(
            "; echo ==; ".join(expected),
            user="nobody",
            working_dir="/www",
            hostname="box",
            network_mode="bridge",
            mounts=(Mount("tmpfs", "/small", tmpfs_bytes=MIB, tmpfs_mode=0o770),),
            container=options,
        )
        await finish(driver, launch)
        answers = [answer.strip() for answer in (await text_of(driver, launch)).split("==\n")]
        assert dict(zip(expected, answers, strict=True)) == expected

    async def test_limits_are_set_and_the_engine_neither_probes_nor_restarts(self, driver, task, host):
        launch = task(
            POLITE,
            limits=Limits(cpu=0.5, memory_bytes=64 * MIB, pids=20),
            reservations={"memory": 32 * MIB, "cpu": 0.1},
            labels={"team": "a&b", "orlop.owner": "someone else"},
        )
        await run(driver, launch)
        details = host.inspect(container_of(host, launch))
        config = details["HostConfig"]
        assert (config["NanoCpus"], config["Memory"], config["PidsLimit"]) == (5e8, 64 * MIB, 20)
        assert config["MemoryReservation"] == 32 * MIB
        assert config["RestartPolicy"]["Name"] in ("", "no")
        if host.engine == "docker":  # Podman does not say.
            assert config["LogConfig"]["Config"] == {"max-size": "10m", "max-file": "3"}
        assert details["Config"]["Labels"]["team"] == "a&b"
        assert details["Name"].startswith("/shop-web-1-")
        assert launch.task_id in await surveyed(driver)

    async def test_an_option_is_honoured_or_warned_about(self, driver, task, host):
        options = ContainerOptions(domainname="example.test", ipc="host", cgroup="private")
        launch = task(
            "cat /proc/sys/kernel/domainname; cd /proc/self/ns; readlink ipc; readlink cgroup",
            container=options,
        )
        started = await run(driver, launch)
        domain, ipc, cgroup = (await text_of(driver, launch, follow=True)).split()
        assert domain == "example.test" or "`domainname`" in started.warning
        assert ipc == os.readlink("/proc/self/ns/ipc")
        assert cgroup != os.readlink("/proc/self/ns/cgroup") or "`cgroup`" in started.warning
        assert bool(started.warning) == (host.engine == "podman")

    async def test_the_image_has_its_say_unless_the_spec_empties_it(self, driver, task, lab):
        image = lab.push(f"{unique('talk')}:1", Entrypoint=["echo", "entry"], Cmd=["echo", "command"])
        cases = [
            (None, None, "entry echo command\n"),
            (None, (), "entry\n"),
            ((), ("echo", "own"), "own\n"),
        ]
        for entrypoint, command, expected in cases:
            launch = task("", image=image, entrypoint=entrypoint, command=command)
            await finish(driver, launch)
            assert await text_of(driver, launch) == expected

    async def test_the_images_health_check_and_stop_signal_are_ours_to_use(self, driver, task, lab, host):
        check = {"Test": ["CMD-SHELL", "test -e /ok"], "Interval": 1_500_000_000, "Retries": 2}
        image = lab.push(f"{unique('checked')}:1", Healthcheck=check, StopSignal="SIGUSR1")
        launch = task(f"trap 'exit 9' USR1; {POLITE}", image=image)
        started = await run(driver, launch)
        assert started.image_health == HealthCheck(
            "command", ("/bin/sh", "-c", "test -e /ok"), interval_s=1.5, retries=2
        )
        assert (await surveyed(driver))[launch.task_id].started == started
        assert not (host.inspect(container_of(host, launch))["State"].get("Health") or {}).get("Status")
        await printed(driver, launch)
        await driver.stop(launch.task_id, "", 60)
        assert await exit_of(driver, launch) == Exit(9)

    async def test_files_have_their_owners_under_read_only_and_a_tmpfs(self, driver, task, host, site):
        files = (
            File("key", "/run/secrets/key", "k", secret=True, uid=65534, gid=7, mode=0o400),
            File("conf", "/etc/app/conf", "c", mode=0o666),
        )
        script = "stat -c '%u %g %a' /run/secrets/key; cat /run/secrets/key; (echo x > /etc/app/conf) 2>&-"
        options = ContainerOptions(read_only=True, tmpfs={"/run": ""})
        launch = task(f"{script}; cat /etc/app/conf", user="nobody", files=files, container=options)
        launch = replace(launch, contents={"k": b"sesame\n", "c": b"as given\n"})
        await finish(driver, launch)
        [volume] = host.docker("volume", "ls", "-q", "-f", f"label=orlop.owner={site.owner}").split()
        assert volume not in [report.name for report in await driver.volumes()]

        host.docker("volume", "rm", volume)  # As `docker volume prune` would.
        await finish(driver, launch)
        assert await text_of(driver, launch) == "65534 7 400\nsesame\nas given\n" * 2
        await driver.remove(launch.task_id)
        assert leftovers(host, site) == []

    async def test_a_terminal_gives_lines_with_no_stamp_inside_a_long_one(self, driver, task):
        stamp = "2020-01-01T00:00:00Z "
        script = f"echo 'at {stamp}'; head -c 40000 /dev/zero | tr '\\0' x; echo; printf end"
        launch = task(script, container=ContainerOptions(tty=True))
        await finish(driver, launch)
        lines = await log_of(driver, launch)
        assert lines[0].data == f"at {stamp}\r\n".encode()
        assert b"".join(line.data for line in lines[1:]) == b"x" * 40000 + b"\r\nend"

    async def test_a_command_has_its_user_folder_and_window(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        answer = await execute(driver, launch, "id -u; pwd", user="nobody", working_dir="/www")
        assert answer == (0, "65534\n/www\n", "")
        script = 'until test "$(stty size 2>&1)" = "31 97"; do sleep 0.05; done; read line; exit $line'
        session = await driver.execute(launch.task_id, Command(("sh", "-c", script), tty=True, stdin=True))
        await session.resize(31, 97)
        await session.write(b"5\n")
        assert (await outcome(session))[0] == 5
        await session.write(b"nobody listens")

    async def test_namespaces_and_volumes_are_shared_with_a_service(self, driver, task, new_volume):
        name = unique("db")
        peer = task(f"echo shared > /data/note; {POLITE}", mounts=(Mount("volume", "/data", new_volume()),))
        peer = replace(peer, service=name)
        options = ContainerOptions(pid=f"service:{name}", volumes_from=(f"service:{name}:ro",))
        script = "for n in net pid; do readlink /proc/self/ns/$n; done; cat /data/note"
        launch = task(script, network_mode=f"service:{name}", container=options)
        await run(driver, replace(peer, task_id=unique("task"), cluster_id="cluster-b"))
        with pytest.raises(CouldNotStart, match=f"{name}, which is not running"):
            await run(driver, launch)

        for _ in range(2):  # The second time, the peer is another container.
            await run(driver, peer := replace(peer, task_id=unique("task")))
            await printed(driver, peer)
            await finish(driver, launch)
            assert await text_of(driver, launch) == (await execute(driver, peer, script))[1]
            await driver.stop(peer.task_id, "", 60)
        await driver.remove(launch.task_id)


class TestFailures(OnBothEngines):
    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"command": ("nothing",)}, "the program is not in the image.*nothing.*Check `command`"),
            ({"user": "nemo"}, "no such user.*nemo"),
        ],
    )
    async def test_a_failed_start_says_why_and_leaves_nothing(
        self, driver, task, host, site, changes, message
    ):
        files = (File("key", "/key", "k"),)
        launch = task("true", network_mode="", networks=(Network(unique("net")),), files=files, **changes)
        with pytest.raises(CouldNotStart, match=message):
            await run(driver, replace(launch, contents={"k": b"x"}))
        assert leftovers(host, site) == []

    async def test_a_bind_source_that_has_gone_is_not_made_at_a_restart(self, driver, task, tmp_path):
        (source := tmp_path / "here").mkdir()
        launch = task("true", mounts=(Mount("bind", "/data", str(source), selinux="z"),))
        await finish(driver, launch)
        source.rmdir()
        with pytest.raises(CouldNotStart, match="is not on the node"):
            await driver.start(launch)
        assert not source.exists()

    async def test_a_container_removed_behind_our_back_vanished(self, driver, task, host):
        launch = task(POLITE)
        await run(driver, launch)
        await printed(driver, launch)
        host.docker("rm", "-f", container_of(host, launch))
        assert await exit_of(driver, launch) == Exit(None)
        await driver.start(launch)
        assert (await surveyed(driver))[launch.task_id].exit is None

    async def test_a_removal_after_a_cancelled_start_leaves_nothing(self, driver, task, host, site):
        launch = task(POLITE)
        await driver.prepare(launch)
        starting = asyncio.create_task(driver.start(launch))
        await asyncio.sleep(0)
        starting.cancel()
        await driver.remove(launch.task_id)
        assert leftovers(host, site) == []


class TestOnDocker(OnDocker):
    async def test_running_out_of_memory_is_told(self, driver, task):
        limits, options = Limits(memory_bytes=8 * MIB), ContainerOptions(memswap_limit=8 * MIB)
        launch = task("x=x; while :; do x=$x$x; done", limits=limits, container=options)
        assert await finish(driver, launch) == Exit(137, out_of_memory=True)

    async def test_amounts_that_docker_would_refuse_are_brought_into_range(self, driver, task):
        launch = task("true", limits=Limits(cpu=10_000), reservations={"memory": 1000})
        assert await finish(driver, launch) == Exit(0)

    async def test_a_container_made_from_a_commit_of_ours_is_not_ours(self, driver, task, host):
        launch = task("true")
        await finish(driver, launch)
        copy = host.docker("create", host.docker("commit", container_of(host, launch)))
        await driver.remove(launch.task_id)
        await driver.remove(launch.task_id)
        assert await driver.survey() == []
        assert host.docker("rm", copy) == copy

    async def test_many_followed_logs_hold_up_nothing(self, driver, task):
        launch = task(POLITE)
        await run(driver, launch)
        readers = [driver.logs(launch.task_id, follow=True, tail=None, after_ns=0) for _ in range(110)]
        async with asyncio.timeout(60):
            assert {line.data for line in await asyncio.gather(*map(anext, readers))} == {b"ready\n"}
            assert (await execute(driver, launch, "true"))[0] == 0
        for reader in readers:
            await reader.aclose()
